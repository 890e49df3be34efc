// An engine's step.

#include "base/plain_tensors.h"
#include "engine/state.h"
#include "optim/schedule.h"
#include "parameter/unshard.h"

namespace zeroshard {

StepResult Engine::State::step() {
  refuse_if_half_loaded("engine.step");
  refuse_in_backward("engine.step");
  follow_zero_grad();
  if (accumulation_.at_last_micro_batch()) return finish_accumulation(plan_.accumulation);
  const StepResult result{.learning_rate = learning_rate(0), .loss_scale = loss_scale_.value};
  accumulation_.end_micro_batch();
  return result;
}

StepResult Engine::State::end_accumulation() {
  refuse_if_half_loaded("engine.end_accumulation");
  refuse_in_backward("engine.end_accumulation");
  follow_zero_grad();
  if (accumulation_.micro_batches() > 0) return finish_accumulation(accumulation_.micro_batches());
  return {.learning_rate = learning_rate(0), .loss_scale = loss_scale_.value};
}

StepResult Engine::State::finish_accumulation(int64_t micro_batches) {
  std::vector<double> rates;
  while (rates.size() < groups_in_use_) rates.push_back(learning_rate(rates.size()));
  StepResult result{.learning_rate = rates.front(), .loss_scale = loss_scale_.value};

  const PlainTensors plain;
  release_weights("engine.step");
  reducer_.flush();
  std::optional<Stopwatch::Section> timed(std::in_place, &stopwatch(), &Stopwatch::updating);
  // This is the step's only wait for a GPU. It also ends all copies to and from offloaded state.
  const StepTotals totals = reduce_grad_norm(
      parameters_, accumulation_.loss(),
      accumulation_.summary(micro_batches, reducer_.has_gradients()),
      {.save_failed = background_save_ && background_save_->failed(), .stop = stop_requested_},
      groups_);
  if (totals.votes.save_failed)
    wait_for_checkpoint();  // This throws the save's error on every rank.
  result.stop_requested = totals.votes.stop;
  stop_requested_ = false;
  if (totals.odd_rank || totals.weight == 0) {
    const bool expected_gradients = passed_through_ && !reducer_.has_gradients();
    restart_accumulation();
    if (totals.odd_rank) {
      fail("ranks 0 and ", *totals.odd_rank,
           " differ in their calls of zero_grad, or in whether their losses have weights, so this "
           "update was dropped. Make the same calls on every rank. To leave out one rank's "
           "micro-batch, give its loss the weight 0.");
    }
    if (expected_gradients) {
      fail(
          "this engine has no gradients, because another engine's backward pass trains only that "
          "engine's model. Call this engine's backward too, after the other with {.retain_graph = "
          "true}, or train both models with one engine.");
    }
    result.skipped = true;
    return result;
  }
  update(totals, rates, result);
  timed.reset();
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
  restart_accumulation();
  accumulation_.set_unit(std::max(accumulation_.unit(), totals.largest_weight));
  ++counters_.steps;
  monitor_.record(counters_.steps, result);
  if (result.skipped) skip_step(result.gradient_norm);
  return result;
}

void Engine::State::restart_accumulation() {
  reducer_.clear();
  guarded_regions_->clear();
  accumulation_.restart();
  passed_through_ = false;
}

double Engine::State::learning_rate(size_t group) const {
  const double base = updater_.groups()[group].rate;
  const double rate = schedule_ ? base * schedule_(counters_.updates)
                                : scheduled_rate(plan_, counters_.updates, group, base);
  if (!(rate >= 0 && std::isfinite(rate))) {
    fail("the schedule gives the rate ", rate, " after ", counters_.updates,
         " updates. Return a finite factor of 0 or more.");
  }
  return rate;
}

/// If the gradient norm is finite, clips the gradients and updates the shards.
void Engine::State::update(const StepTotals& totals, const std::vector<double>& rates,
                           StepResult& result) {
  const double scale = gradient_scale(totals.weight);
  if (totals.loss_weight > 0)
    result.loss = totals.loss * (static_cast<double>(plan_.accumulation) / totals.loss_weight);
  result.gradient_norm = totals.norm * scale;
  result.applied = std::isfinite(result.gradient_norm);
  result.skipped = !result.applied;
  const double divisor =
      plan_.clipping > 0 ? std::max(1.0, (result.gradient_norm + 1e-6) / plan_.clipping) : 1;
  result.clipped_norm = result.gradient_norm / divisor;
  if (result.skipped) return;
  totals.check_copies();
  std::vector<ParameterUpdate> updates;
  for (ParameterState& state : parameters_) {
    // Like PyTorch's optimizers, leave a parameter alone if no rank had a gradient for it.
    if (!state.gradient.used) continue;
    updates.push_back({state.sharded.get(), &state.optimizer, state.gradient.reduced,
                       scale / divisor, rates[state.optimizer.group]});
    state.bump_version();
    state.sharded->note_change();
  }
  updater_.step(updates);
  // A step has succeeded only once its state is on the disk.
  flush_swap_files();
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
