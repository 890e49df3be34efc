// An engine's backward pass and step.

#include <cstring>

#include "base/dispatch.h"
#include "engine/schedule.h"
#include "engine/state.h"
#include "paging/scope.h"

namespace zeroshard {
namespace {

// Forward passes with grad mode on and no step between them would otherwise pile these up.
constexpr size_t kMostDivergences = 1 << 16;

}  // namespace

void Engine::State::diverged(const std::shared_ptr<Divergence>& divergence) {
  // Whole parameters need no gathers, and the buckets' order is fixed anyway.
  if (settings.stage < 3) return;
  if (divergences.size() >= kMostDivergences) {
    divergences.erase(divergences.begin(), divergences.begin() + kMostDivergences / 2);
  }
  divergences.push_back(divergence);
}

void Engine::State::show_gradients(bool withheld) {
  for (const Slot& slot : slots) {
    if (!slot.trainable && slot.requires_grad()) {
      fail(slot.page->label(),
           " was frozen when its engine was made, and has no optimizer state. "
           "Make a new engine to train it.");
    }
    for (const at::Tensor& leaf : slot.leaves)
      leaf.mutable_grad() = withheld ? slot.withheld : at::Tensor();
  }
}

void Engine::State::backward(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
    fail(
        "engine.backward needs a loss with one element that requires grad. Take the mean, and "
        "check that grad mode is on and that some parameter is not frozen.");
  }
  const Scope pause(std::nullopt);
  const at::AutoGradMode record(true);
  const int64_t accumulation = settings.accumulation.value_or(1);
  const at::Tensor scaled = (loss.scalar_type() == at::kDouble ? loss : loss.to(at::kFloat)) *
                            (loss_scale.value / static_cast<double>(accumulation));
  const Graph graph({scaled});
  show_gradients(false);
  // Stages 0 and 1 keep whole gradients, and so need to communicate only once for each update.
  reducer.begin(graph, settings.stage >= 2 || counters.micro_steps + 1 >= accumulation ||
                           topology.all.size() == 1);
  try {
    DivergenceReplay replay(divergences, graph, topology.all, reducer, slot_index);
    for (Slot& slot : slots) {
      if (slot.page->guards > 0) reducer.hold(slot);
    }
    in_backward = true;
    prefetcher->begin_backward();
    scaled.backward();
    replay.finish();
    reducer.end();
  } catch (...) {
    // Half a gradient is of no use.
    in_backward = false;
    reducer.clear();
    counters.micro_steps = 0;
    prefetcher->end_backward();
    throw;
  }
  in_backward = false;
  prefetcher->end_backward();
  show_gradients(true);
}

/// The one collective of a step. It returns the norm of the gradient sums, marks the slots that any
/// rank used, and proves that the ranks have agreed so far.
double Engine::State::survey_gradients() {
  std::vector<at::Tensor> gradients;
  std::string report(sizeof(double) + 1 + ceil_div(std::ssize(slots), 8), '\0');
  const auto flag = [](auto& bytes, size_t i) -> auto& {
    return bytes[sizeof(double) + 1 + i / 8];
  };
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i].used) flag(report, i) = static_cast<char>(flag(report, i) | 1 << i % 8);
    if (slots[i].has_gradient && !slots[i].page->range().empty()) {
      gradients.push_back(slots[i].gradient.narrow(0, 0, slots[i].page->range().size()));
    }
  }
  const bool counts = topology.replica.rank() == 0;
  const double own = counts ? topology.all.to_host(sum_of_squares(gradients)).item<double>() : 0;
  std::memcpy(report.data(), &own, sizeof own);
  report[sizeof own] = static_cast<char>(background && background->failed());

  double total = 0;
  bool background_failed = false;
  for (const std::string& theirs :
       topology.all.exchange(report, "engine.step", std::ssize(report))) {
    double squares = 0;
    std::memcpy(&squares, theirs.data(), sizeof squares);
    total += squares;
    background_failed = background_failed || theirs[sizeof own] != 0;
    for (size_t i = 0; i < slots.size(); ++i) {
      slots[i].used = slots[i].used || (flag(theirs, i) >> i % 8 & 1) != 0;
    }
  }
  if (background_failed) finish_background();
  return std::sqrt(total);
}

void Engine::State::skip_step(double norm) {
  const bool curable = loss_scale.overflowed();
  counters.skips_in_a_row = curable ? 0 : counters.skips_in_a_row + 1;
  if (loss_scale.dynamic && !curable) {
    fail("the gradient norm is ", norm, " even at the lowest loss scale, ", loss_scale.value,
         ". Check the data and the rate, or use bf16.");
  }
  if (counters.skips_in_a_row >= settings.most_skips) {
    fail(counters.skips_in_a_row, " steps in a row were skipped because the gradient norm is ",
         norm,
         ". Check the data, the rate and the loss scale, or raise zeroshard.max_skipped_steps.");
  }
}

StepResult Engine::State::step() {
  const auto rate_of = [&](size_t group) {
    const double base = optimizer.groups[group].rate;
    const double rate = schedule ? base * schedule(counters.updates)
                                 : scheduled_rate(settings.schedule, counters.updates, group, base);
    if (!(rate >= 0 && std::isfinite(rate))) {
      fail("the schedule gives the rate ", rate, " after ", counters.updates,
           " updates. Return a finite factor of 0 or more.");
    }
    return rate;
  };
  StepResult result{.learning_rate = rate_of(0), .loss_scale = loss_scale.value};
  if (counters.micro_steps + 1 < settings.accumulation.value_or(1)) {
    ++counters.micro_steps;
    return result;
  }
  std::vector<double> rates{result.learning_rate};
  while (rates.size() < optimizer.groups.size()) rates.push_back(rate_of(rates.size()));

  const PlainTensors plain;
  prepare_to_write("engine.step");
  reducer.flush();
  result.gradient_norm = survey_gradients() * gradient_scale();
  result.applied = std::isfinite(result.gradient_norm);
  result.skipped = !result.applied;
  const double divisor =
      settings.clipping > 0 ? std::max(1.0, (result.gradient_norm + 1e-6) / settings.clipping) : 1;
  result.clipped_norm = result.gradient_norm / divisor;
  if (result.applied) {
    for (Slot& slot : slots) {
      if (slot.used) optimizer.update(slot, rates[slot.group], gradient_scale() / divisor);
    }
    optimizer.finish();
    publish(/*trained_only=*/true);
    loss_scale.succeeded();
    ++counters.updates;
    counters.skips_in_a_row = 0;
  }
  reducer.clear();
  divergences.clear();
  counters.micro_steps = 0;
  ++counters.steps;
  if (result.skipped) skip_step(result.gradient_norm);
  return result;
}

}  // namespace zeroshard
