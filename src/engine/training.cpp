// An engine's backward pass and its step.

#include <numeric>

#include "base/plain_tensors.h"
#include "comm/schedule.h"
#include "dispatch/scope.h"
#include "engine/backward_pass.h"
#include "engine/expert_parallel.h"
#include "engine/state.h"
#include "engine/state_dict.h"
#include "engine/stats.h"
#include "optim/schedule.h"
#include "parameter/full_tensor.h"

namespace zeroshard {

void Engine::State::backward(const at::Tensor& loss, std::optional<double> weight,
                             const BackwardOptions& options) {
  model_.refuse_in_backward("engine.backward");
  if (has_plain_loop()) fail("this engine belongs to an Optimizer. Call loss.backward().");
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
    fail(
        "engine.backward needs a loss with one element that requires grad. Take the mean, and "
        "check that grad mode is on and that some parameter is not frozen.");
  }
  // If the caller has a ZeroInit scope open, the tensors made here must not be deferred.
  const Scope pause(std::nullopt);
  follow_zero_grad();
  model_.refuse_if_model_changed();
  follow_groups();
  gradients_.follow_requires_grad();
  const at::AutoGradMode record(true);
  const double units = accumulation_.add(loss, weight);
  const at::Tensor scaled =
      (loss.scalar_type() == at::kDouble ? loss : loss.to(at::kFloat)) *
      (gradients_.loss_scale().value / static_cast<double>(plan_.accumulation) * units);
  gradients_.set_reduces(accumulation_.at_last_micro_batch());
  gradients_.set_ignores(accumulation_.ignores_gradients());
  try {
    BackwardPass::run_for_engine(gradients_, scaled, options.retain_graph);
  } catch (...) {
    gradients_.clear();
    accumulation_.restart();
    explain_if_out_of_memory(model_);
    throw;
  }
}

void Engine::State::zero_grad() {
  model_.refuse_in_backward("zero_grad");
  gradients_.reset_grads();
  follow_zero_grad();
}

void Engine::State::follow_zero_grad() {
  if (has_plain_loop()) gradients_.follow_requires_grad();
  const GradientSync::Changes changes = gradients_.follow_grads();
  for (const size_t index : changes.dropped) accumulation_.note_dropped(index);
  if (changes.are_all_dropped) accumulation_.forget_losses();
}

// The ranks compare their labels, and so find out if a scheduler has followed one rank's loss.
std::string Engine::State::label_of_step() const {
  std::vector<double> rates;
  for (const GroupSettings& group : updater_.groups()) {
    // An optimizer that runs on one rank may change its rate there.
    const bool runs_alone = group.plugin && group.plugin->traits.reach == Plugin::Reach::kModel;
    if (client_ && !runs_alone) rates.push_back(group.rate);
  }
  return rates.empty() ? "step" : "step at the learning rates " + listing(rates);
}

StepResult Engine::State::step() {
  model_.refuse_if_half_loaded("step");
  model_.refuse_in_backward("step");
  follow_zero_grad();
  if (accumulation_.at_last_micro_batch()) {
    gradients_.flush();
    follow_groups();
    const Together together(model_.groups().all, label_of_step(), /*vote=*/true);
    return update(plan_.accumulation);
  }
  const StepResult result{.learning_rate = learning_rate(0),
                          .loss_scale = gradients_.loss_scale().value};
  accumulation_.end_micro_batch();
  return result;
}

StepResult Engine::State::end_accumulation() {
  model_.refuse_if_half_loaded("engine.end_accumulation");
  model_.refuse_in_backward("engine.end_accumulation");
  follow_zero_grad();
  gradients_.flush();
  follow_groups();
  const Together together(model_.groups().all, label_of_step(), accumulation_.micro_batches() > 0);
  if (together.any()) return update(accumulation_.micro_batches());
  return {.learning_rate = learning_rate(0), .loss_scale = gradients_.loss_scale().value};
}

StepResult Engine::State::update(int64_t micro_batches) {
  // A rank that has run no backward pass may not have seen that a parameter is now trained.
  prepare_optimizer_states();
  Accumulation::Summary summary = accumulation_.summary(micro_batches, gradients_.has_gradients());
  summary.history += gradients_.failures();
  LossScale& loss_scale = gradients_.loss_scale();
  std::vector<double> rates(std::min(groups_in_use_, updater_.groups().size()));
  for (size_t group = 0; group < rates.size(); ++group) rates[group] = learning_rate(group);
  StepResult result{
      .skipped = true, .learning_rate = rates.front(), .loss_scale = loss_scale.value};

  const PlainTensors plain;
  model_.release_weights("step");
  std::optional<Stopwatch::Section> timed(std::in_place, &model_.stopwatch(), &Stopwatch::updating);
  // This is the step's only wait for a GPU. It also ends all copies to and from offloaded state.
  const StepTotals totals =
      has_plain_loop()
          ? gradients_.values().totals()
          : reduce_grad_norm(model_.parameters(), accumulation_.loss(), summary,
                             {.save_failed = has_failed_save(), .stop = stop_requested_},
                             model_.groups());
  // This throws the save's error on every rank.
  if (totals.votes.save_failed) wait_for_checkpoint();
  result.stop_requested = totals.votes.stop;
  stop_requested_ = false;
  result.expert_imbalance = take_expert_imbalance(model_);
  if (!accept(totals)) return result;

  const auto length = static_cast<double>(plan_.accumulation);
  const double scale = gradients_.values().unit() * (has_plain_loop() ? 1 : length / totals.weight);
  if (totals.loss_weight > 0) result.loss = totals.loss * (length / totals.loss_weight);
  result.gradient_norm = totals.norm * scale;
  result.applied = std::isfinite(result.gradient_norm);
  result.skipped = !result.applied;
  const double divisor =
      plan_.clipping > 0 ? std::max(1.0, (result.gradient_norm + 1e-6) / plan_.clipping) : 1;
  result.clipped_norm = result.gradient_norm / divisor;
  bool is_curable = false;
  if (result.applied) {
    totals.check_copies();
    const std::vector<ParameterState*> changed = update_shards(scale / divisor, rates);
    timed.reset();
    model_.after_update(changed);
    loss_scale.succeeded();
    ++counters_.updates;
    counters_.skips_in_a_row = 0;
  } else {
    timed.reset();
    is_curable = loss_scale.overflowed();
  }
  restart_accumulation(result.loss_scale);
  accumulation_.set_unit(std::max(accumulation_.unit(), totals.largest_weight));
  ++counters_.steps;
  monitor_.record(counters_.steps, result, /*knows_loss=*/!has_plain_loop());
  if (result.skipped) skip_step(result.gradient_norm, is_curable);
  return result;
}

bool Engine::State::accept(const StepTotals& totals) {
  if (totals.are_calls_alike && totals.weight != 0) return true;
  const bool expected_gradients = gradients_.was_passed_through() && !gradients_.has_gradients();
  gradients_.clear();
  restart_accumulation(gradients_.loss_scale().value);
  if (!totals.are_calls_alike) {
    fail(totals.odd_rank ? text("ranks 0 and ", *totals.odd_rank) : "the ranks",
         " differ in their calls of zero_grad, in the backward passes that failed, or in whether "
         "their losses have weights, so this "
         "update was dropped. Make the same calls on every rank. To leave out one rank's "
         "micro-batch, give its loss the weight 0.");
  }
  if (expected_gradients) {
    fail(
        "this engine has no gradients, because another engine's backward pass trains only that "
        "engine's model. Call this engine's backward too, after the other with retain_graph, or "
        "train both models with one engine.");
  }
  return false;
}

std::vector<ParameterState*> Engine::State::update_shards(double scale,
                                                          const std::vector<double>& rates) {
  std::vector<ParameterState*> changed;
  std::vector<ParameterUpdate> updates;
  for (ParameterState& state : model_.parameters()) {
    // Like PyTorch's optimizers, leave a parameter alone if no rank had a gradient for it.
    if (!state.gradient.used || state.is_excluded) continue;
    gradients_.require_values(state);
    updates.push_back({state.sharded.get(), &state.optimizer, state.gradient.reduced,
                       scale * state.gradient.factor, rates[state.optimizer.group]});
    changed.push_back(&state);
    state.bump_version();
    state.sharded->note_change();
  }
  updater_.step(updates);
  // A step has succeeded only once its state is on the disk.
  model_.flush_swap_files();
  return changed;
}

void Engine::State::restart_accumulation(double earlier_scale) {
  gradients_.after_step(earlier_scale);
  accumulation_.restart();
}

double Engine::State::learning_rate(size_t group) const {
  const double base = updater_.groups()[group].rate;
  const double rate = schedule_ ? base * schedule_(counters_.updates)
                                : scheduled_rate(plan_, counters_.updates, group, base);
  if (!(rate >= 0 && std::isfinite(rate))) {
    fail("the schedule gives the rate ", rate, " after ", counters_.updates,
         " updates. Give a finite number of 0 or more.");
  }
  return rate;
}

/// Throws if skipping steps has no prospect of ending.
void Engine::State::skip_step(double norm, bool is_curable) {
  const LossScale& loss_scale = gradients_.loss_scale();
  counters_.skips_in_a_row = is_curable ? 0 : counters_.skips_in_a_row + 1;
  if (loss_scale.dynamic && !is_curable) {
    fail("the gradient norm is ", norm, " even at the lowest loss scale, ", loss_scale.value,
         ". Check the data and the rate, or use bf16.");
  }
  if (counters_.skips_in_a_row >= plan_.most_skips) {
    fail(counters_.skips_in_a_row, " steps in a row were skipped because the gradient norm is ",
         norm,
         ". Check the data, the rate and the loss scale, or raise zeroshard.max_skipped_steps.");
  }
}

at::Tensor Engine::State::gradient(const at::Tensor& parameter) {
  model_.refuse_in_backward("engine.gradient");
  follow_zero_grad();
  const PlainTensors plain;
  const ParameterState& state = trained_state_of(model_, parameter, "engine.gradient");
  Group& all = model_.groups().all;
  gradients_.flush();
  const Together together(all, "engine.gradient");
  at::Tensor whole = gather_full_tensor(state.sharded->layout(), gradients_.values().own(state),
                                        "the gradient of " + state.sharded->label());
  all.confirm("engine.gradient");
  if (!accumulation_.is_weighted()) return whole;
  const std::vector<double> weights =
      all_gather_number(accumulation_.summary(0, true).weight, all, "add up the weights");
  const double weight = std::accumulate(weights.begin(), weights.end(), 0.0) / all.size();
  return weight > 0 ? whole.mul_(static_cast<double>(plan_.accumulation) / weight) : whole;
}

void Engine::State::load_optimizer_state(const at::Tensor& parameter, const NamedTensors& whole) {
  const ShardedParameter* sharded = ShardedParameter::of(parameter);
  if (!model_.index().contains(sharded) || model_.index().at(sharded)->is_excluded) follow_groups();
  if (sharded == nullptr) return;
  ParameterState& state = *model_.index().at(sharded);
  if (!state.optimizer.prepared) {
    if (whole.empty()) return;
    const PlainTensors plain;
    updater_.prepare(*state.sharded, state.optimizer);
  }
  const NamedVectors own = own_part_of_state(state, whole);
  const PlainTensors plain;
  updater_.restore(*state.sharded, state.optimizer, own);
}

}  // namespace zeroshard
