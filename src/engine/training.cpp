// An engine's backward pass and step.

#include <cstring>

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>

#include "base/plain_tensors.h"
#include "dispatch/scope.h"
#include "engine/state.h"
#include "optim/schedule.h"

namespace zeroshard {
namespace {

// Forward passes with grad mode on and no step between them would otherwise pile these up.
constexpr size_t kMostDivergences = 1 << 16;

/// What a rank reports in a step, before one bit for each parameter that it used.
struct Survey {
  double sliced_squares = 0;
  double copied_squares = 0;
  double loss = 0;
  double background_failures = 0;
};

/// Copies that are given different gradients would drift apart without a sign. The margin is for
/// GPU kernels whose rounding does not repeat.
void check_copies(const std::vector<double>& squares) {
  for (size_t rank = 1; rank < squares.size(); ++rank) {
    if (std::abs(squares[rank] - squares[0]) <= 0.01 * squares[0]) continue;
    fail(
        "tensor-parallel ranks 0 and ", rank,
        " have different gradients for the parameters that are not split. Give them the same batch "
        "and the same seed: choose both by mesh.data_rank(), and not by zs::rank().");
  }
}

/// Autograd would run a GPU's nodes on one thread and the CPU's on another. The order of the nodes,
/// and with it the order of the collectives, would then depend on the speed of the two threads.
void backward_on_this_thread(const at::Tensor& loss) {
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&state, before = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(before);
  });
  state.set_multithreading_enabled(false);
  loss.backward();
}

}  // namespace

void Engine::State::diverged(const std::shared_ptr<GuardedRegion>& divergence) {
  // Whole parameters need no gathers, and the buckets' order is fixed anyway.
  if (settings.stage < 3) return;
  if (divergences.size() >= kMostDivergences) {
    divergences.erase(divergences.begin(), divergences.begin() + kMostDivergences / 2);
  }
  divergences.push_back(divergence);
}

void Engine::State::show_gradients(bool withheld) {
  for (const ParameterState& slot : slots) {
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
  const at::Tensor share = loss.detach().to(at::kDouble) / accumulation;
  loss_sum = reducer.has_gradients() ? loss_sum + share : share;
  const Graph graph({scaled});
  show_gradients(false);
  // Stages 0 and 1 keep whole gradients, and so need to communicate only once for each update.
  reducer.begin(graph, settings.stage >= 2 || counters.micro_steps + 1 >= accumulation ||
                           groups.data.size() == 1);
  try {
    GuardReplay replay(divergences, graph, groups.all, reducer, slot_index);
    for (ParameterState& slot : slots) {
      if (slot.page->guards > 0) reducer.hold(slot);
    }
    in_backward = true;
    prefetcher->begin_backward();
    backward_on_this_thread(scaled);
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

/// The one collective of a step. It finds the loss and the gradient norm, marks the slots that any
/// rank used, and proves that the ranks have agreed so far.
void Engine::State::survey_gradients(StepResult& result) {
  // The gradients of split parameters, and those of which each tensor-parallel rank has a copy.
  std::vector<at::Tensor> sliced;
  std::vector<at::Tensor> copied;
  std::string report(sizeof(Survey) + ceil_div(std::ssize(slots), 8), '\0');
  const auto flag = [](auto& bytes, size_t i) -> auto& { return bytes[sizeof(Survey) + i / 8]; };
  for (size_t i = 0; i < slots.size(); ++i) {
    const Page& page = *slots[i].page;
    if (slots[i].used) flag(report, i) = static_cast<char>(flag(report, i) | 1 << i % 8);
    if (slots[i].has_gradient && !page.range().empty() && groups.replica.rank() == 0) {
      (page.home.split ? sliced : copied)
          .push_back(slots[i].gradient.narrow(0, 0, page.range().size()));
    }
  }
  const auto read = [&](const at::Tensor& value) {
    return groups.all.to_host(value, "engine.step").item<double>();
  };
  const Survey own{read(sum_of_squares(sliced)), read(sum_of_squares(copied)),
                   reducer.has_gradients() ? read(loss_sum) : 0,
                   background && background->failed() ? 1.0 : 0.0};
  std::memcpy(report.data(), &own, sizeof own);

  Survey total;
  std::vector<double> copied_squares(groups.tensor.size());
  for (size_t rank = 0; const std::string& theirs :
                        groups.all.all_gather_object(report, "engine.step", std::ssize(report))) {
    Survey survey;
    std::memcpy(&survey, theirs.data(), sizeof survey);
    total.sliced_squares += survey.sliced_squares;
    total.copied_squares += survey.copied_squares / groups.tensor.size();
    total.loss += survey.loss / groups.all.size();
    total.background_failures += survey.background_failures;
    copied_squares[rank++ % copied_squares.size()] += survey.copied_squares;
    for (size_t i = 0; i < slots.size(); ++i) {
      slots[i].used = slots[i].used || (flag(theirs, i) >> i % 8 & 1) != 0;
    }
  }
  if (total.background_failures > 0) finish_background();
  result.loss = total.loss;
  result.gradient_norm = std::sqrt(total.sliced_squares + total.copied_squares) * gradient_scale();
  if (std::isfinite(result.gradient_norm)) check_copies(copied_squares);
}

void Engine::State::update(StepResult& result, const std::vector<double>& rates) {
  const Stopwatch::Section timed(groups.stopwatch, &Stopwatch::updating);
  survey_gradients(result);
  result.applied = std::isfinite(result.gradient_norm);
  result.skipped = !result.applied;
  const double divisor =
      settings.clipping > 0 ? std::max(1.0, (result.gradient_norm + 1e-6) / settings.clipping) : 1;
  result.clipped_norm = result.gradient_norm / divisor;
  if (result.skipped) return;
  for (ParameterState& slot : slots) {
    if (slot.used) optimizer.update(slot, rates[slot.group], gradient_scale() / divisor);
  }
  optimizer.finish();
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
  refuse_if_half_loaded("engine.step");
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
  update(result, rates);
  if (result.applied) {
    publish(/*trained_only=*/true);
    loss_scale.succeeded();
    ++counters.updates;
    counters.skips_in_a_row = 0;
  }
  reducer.clear();
  divergences.clear();
  counters.micro_steps = 0;
  ++counters.steps;
  monitor.record(counters.steps, result);
  if (result.skipped) skip_step(result.gradient_norm);
  return result;
}

}  // namespace zeroshard
