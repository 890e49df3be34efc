// An engine's backward pass and step.

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>

#include "base/plain_tensors.h"
#include "dispatch/scope.h"
#include "engine/grad_norm.h"
#include "engine/guard_replay.h"
#include "engine/state.h"
#include "optim/schedule.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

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

void refuse_unfrozen(const ParameterStates& parameters) {
  for (const ParameterState& state : parameters) {
    if (state.trainable || !state.requires_grad()) continue;
    fail(state.sharded->label(),
         " was frozen when its engine was made, and has no optimizer state. "
         "Make a new engine to train it.");
  }
}

}  // namespace

void Engine::State::backward(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
    fail(
        "engine.backward needs a loss with one element that requires grad. Take the mean, and "
        "check that grad mode is on and that some parameter is not frozen.");
  }
  refuse_unfrozen(parameters_);
  // If the caller has a ZeroInit scope open, backward's tensors must not be deferred.
  const Scope pause(std::nullopt);
  const at::AutoGradMode record(true);
  const at::Tensor scaled = (loss.scalar_type() == at::kDouble ? loss : loss.to(at::kFloat)) *
                            (loss_scale_.value / static_cast<double>(plan_.accumulation));
  const at::Tensor share = loss.detach().to(at::kDouble) / plan_.accumulation;
  loss_sum_ = reducer_.has_gradients() ? loss_sum_ + share : share;
  const Graph graph({scaled});
  // Between backward passes, `grad()` shows a marker, to which autograd must not add.
  for (const GradientHook& hook : hooks_) hook.hide_marker();
  reducer_.begin_backward(graph, /*last_micro_batch=*/micro_steps_ + 1 >= plan_.accumulation);
  try {
    GuardReplay replay(guarded_regions_, graph, groups_.all, reducer_, index_);
    // Ranks may use a parameter differently under a guard that is still open, so its reduction must
    // wait until backward has ended.
    for (ParameterState& state : parameters_) {
      if (state.sharded->is_guarded()) reducer_.hold(state);
    }
    in_backward_ = true;
    prefetcher_.begin_backward();
    backward_on_this_thread(scaled);
    replay.finish();
    reducer_.end_backward();
  } catch (...) {
    // Only some parameters have this micro-batch's gradient, so start the accumulation again.
    in_backward_ = false;
    reducer_.clear();
    micro_steps_ = 0;
    prefetcher_.end_backward();
    throw;
  }
  in_backward_ = false;
  prefetcher_.end_backward();
  for (const GradientHook& hook : hooks_) hook.show_marker();
}

void Engine::State::post_backward(ParameterState& state, at::Tensor gradient) {
  if (!in_backward_) {
    fail(state.sharded->label(),
         " got a gradient outside its engine's backward pass. Call "
         "engine.backward(loss) in place of loss.backward(), and freeze or detach the models of "
         "other engines.");
  }
  if (gradient.defined()) reducer_.post_backward(state, std::move(gradient));
}

StepResult Engine::State::step() {
  refuse_if_half_loaded("engine.step");
  StepResult result{.learning_rate = learning_rate(0), .loss_scale = loss_scale_.value};
  if (micro_steps_ + 1 < plan_.accumulation) {
    ++micro_steps_;
    return result;
  }
  std::vector<double> rates{result.learning_rate};
  while (rates.size() < optimizer_.groups().size()) rates.push_back(learning_rate(rates.size()));

  const PlainTensors plain;
  before_write("engine.step");
  reducer_.flush();
  update(result, rates);
  if (result.applied) {
    std::vector<ParameterPtr> changed;
    for (const ParameterPtr& parameter : persistent_) {
      if (index_.at(parameter.get())->gradient.used) changed.push_back(parameter);
    }
    all_gather_weights(changed);
    loss_scale_.succeeded();
    ++counters_.updates;
    counters_.skips_in_a_row = 0;
  }
  reducer_.clear();
  guarded_regions_.clear();
  micro_steps_ = 0;
  ++counters_.steps;
  monitor_.record(counters_.steps, result);
  if (result.skipped) skip_step(result.gradient_norm);
  return result;
}

double Engine::State::learning_rate(size_t group) const {
  const double base = optimizer_.groups()[group].rate;
  const double rate = schedule_ ? base * schedule_(counters_.updates)
                                : scheduled_rate(plan_, counters_.updates, group, base);
  if (!(rate >= 0 && std::isfinite(rate))) {
    fail("the schedule gives the rate ", rate, " after ", counters_.updates,
         " updates. Return a finite factor of 0 or more.");
  }
  return rate;
}

/// Finds the gradient norm and, if the norm is finite, clips the gradients and updates the shards.
void Engine::State::update(StepResult& result, const std::vector<double>& rates) {
  const Stopwatch::Section timed(&stopwatch(), &Stopwatch::updating);
  const StepTotals totals =
      reduce_grad_norm(parameters_, reducer_.has_gradients() ? loss_sum_ : at::Tensor(),
                       background_save_ && background_save_->failed(), groups_);
  if (totals.save_failed) wait_for_checkpoint();  // This throws the save's error on every rank.
  result.loss = totals.mean_loss;
  result.gradient_norm = totals.norm * gradient_scale();
  result.applied = std::isfinite(result.gradient_norm);
  result.skipped = !result.applied;
  const double divisor =
      plan_.clipping > 0 ? std::max(1.0, (result.gradient_norm + 1e-6) / plan_.clipping) : 1;
  result.clipped_norm = result.gradient_norm / divisor;
  if (result.skipped) return;
  totals.check_copies();
  for (ParameterState& state : parameters_) {
    // Like PyTorch's optimizers, leave a parameter alone if no rank had a gradient for it.
    if (!state.gradient.used) continue;
    optimizer_.update(*state.sharded, state.optimizer, state.gradient.reduced,
                      rates[state.optimizer.group], gradient_scale() / divisor);
    state.bump_version();
  }
  optimizer_.wait_for_uploads();
}

/// Collective. Each rank has changed only its own shard of these persistent parameters.
void Engine::State::all_gather_weights(Parameters parameters) {
  const Stopwatch::Section timed(&stopwatch(), &Stopwatch::gathering);
  refresh_unsharded(parameters);
}

/// Lowers a dynamic loss scale, and throws if skipping steps has no prospect of ending.
void Engine::State::skip_step(double norm) {
  const bool curable = loss_scale_.overflowed();
  counters_.skips_in_a_row = curable ? 0 : counters_.skips_in_a_row + 1;
  if (loss_scale_.dynamic && !curable) {
    fail("the gradient norm is ", norm, " even at the lowest loss scale, ", loss_scale_.value,
         ". Check the data and the rate, or use bf16.");
  }
  if (counters_.skips_in_a_row >= plan_.most_skips) {
    fail(counters_.skips_in_a_row, " steps in a row were skipped because the gradient norm is ",
         norm,
         ". Check the data, the rate and the loss scale, or raise zeroshard.max_skipped_steps.");
  }
}

}  // namespace zeroshard
