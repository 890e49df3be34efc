#include "engine/gradient_tasks.h"

#include "comm/schedule.h"
#include "parameter/held_weights.h"

namespace zeroshard {

GradientTasks::GradientTasks(OwnedModel& model, Reducer& reducer, std::function<void()> begin,
                             std::function<void()> end)
    : model_(model),
      reducer_(reducer),
      begin_pass_(std::move(begin)),
      end_pass_(std::move(end)),
      dropped_since_(model.parameters().size()),
      end_(
          Task::Kind::kEndBackward, model.groups().mesh.handle(), model.id(),
          [this](const TaskContext& context) { run_end(context); }, [] { return "end backward"; }) {
  for (size_t i = 0; i < model.parameters().size(); ++i) {
    const ShardedParameter& parameter = *model.parameters()[i].sharded;
    const auto add = [&](Extent extent, Task::Kind kind) {
      reductions_.try_emplace(
          {i, extent}, kind, model.groups().mesh.handle(), parameter.id(),
          [this, i, extent](const TaskContext& context) { run_reduction(i, extent, context); },
          [&parameter] { return "reduce the gradient of " + parameter.label(); });
    };
    add(Extent::kWhole, Task::Kind::kReduce);
    if (model.parameters()[i].is_expert_stack) add(Extent::kOwnExperts, Task::Kind::kReduceExperts);
  }
}

void GradientTasks::reduce_remaining() {
  for (auto& [key, task] : reductions_ | std::views::reverse) {
    if (model_.parameters()[key.first].gradient.unreduced_of(key.second).defined()) task.request();
  }
}

void GradientTasks::flush() {
  const auto has_own = [](const ParameterState& state) {
    return state.gradient.unreduced.defined() || state.gradient.unreduced_experts.defined();
  };
  if (std::ranges::none_of(model_.parameters(), has_own)) return;
  const Schedule::Backward pass(~static_cast<uint64_t>(model_.id()), /*update_follows=*/true);
  reduce_remaining();
  end_pass();
}

void GradientTasks::note_left(bool has_failed) {
  left_pass_ = Schedule::get().pass();
  has_failed_ = has_failed;
  dropped_since_.assign(dropped_since_.size(), false);
  has_begun_ = has_begun_ && !has_failed;
  const std::scoped_lock lock(Schedule::get().mutex());
  HeldWeights::get().release_latest();
}

void GradientTasks::run_reduction(size_t parameter, Extent extent, const TaskContext& context) {
  ParameterState& state = model_.parameters()[parameter];
  const bool is_late = context.pass >= 0 && context.pass == left_pass_;
  if (is_late && has_failed_) return reducer_.add_for_others(state, extent);
  if (!std::exchange(has_begun_, true)) begin_pass_();
  is_late&& dropped_since_[parameter] ? reducer_.add_for_others(state, extent)
                                      : reducer_.add_to_bucket(state, extent);
}

void GradientTasks::run_end(const TaskContext& context) {
  reducer_.end_pass();
  model_.end_backward(context.update_follows);
  if (std::exchange(has_begun_, false)) end_pass_();
}

}  // namespace zeroshard
