#include "optim/plugin_step.h"

#include <ATen/ATen.h>

#include "optim/turns.h"
#include "parameter/relay.h"

namespace zeroshard {
namespace {

/// The parameters that a plug-in updates in one call.
class PluginTurn {
 public:
  PluginTurn(std::vector<ParameterUpdate> updates, std::span<const GroupSettings> groups,
             bool is_first)
      : updates_(std::move(updates)), groups_(groups), is_first_(is_first) {
    for (const ParameterUpdate& update : updates_) {
      const at::Tensor& weight =
          weights_.emplace_back(update.state->weight(*update.parameter).tensor());
      gradients_.push_back(update.own_gradient().tensor().to(weight.scalar_type()) * update.scale);
    }
  }

  void run_on_shards() const { step(weights_); }

  void run_on_owners() {
    std::vector<Relayed> relayed;
    relayed.reserve(updates_.size());
    for (size_t i = 0; i < updates_.size(); ++i) {
      relayed.push_back(
          {&updates_[i].parameter->layout(), weights_[i].scalar_type(), *updates_[i].state->owner});
    }
    std::vector<at::Tensor> wholes = send_to_owners(relayed, weights_, "collect whole weights");
    gradients_ = send_to_owners(relayed, gradients_, "collect whole gradients");
    // An offloaded optimizer keeps its state on the host.
    for (size_t i = 0; i < wholes.size(); ++i) {
      if (!wholes[i].defined()) continue;
      wholes[i] = wholes[i].to(weights_[i].device());
      gradients_[i] = gradients_[i].to(weights_[i].device());
    }
    updates_.front().parameter->groups().all.run_or_fail_all("the optimizer's step",
                                                             [&] { step(wholes); });
    gradients_.clear();
    for (size_t i = 0;
         const at::Tensor& own : return_from_owners(relayed, wholes, "hand back weights"))
      weights_[i++].copy_(own);
  }

 private:
  void step(const std::vector<at::Tensor>& weights) const {
    std::vector<Plugin::Item> items;
    for (size_t i = 0; i < updates_.size(); ++i) {
      OptimizerState& state = *updates_[i].state;
      if (!weights[i].defined()) continue;
      items.push_back({state.listed, weights[i], gradients_[i], updates_[i].rate,
                       groups_[state.group].weight_decay, std::exchange(state.loaded, {})});
    }
    updates_.front().state->plugin->step(items, is_first_);
  }

  std::vector<ParameterUpdate> updates_;
  std::span<const GroupSettings> groups_;
  bool is_first_;
  std::vector<at::Tensor> weights_;  // This rank's ranges.
  std::vector<at::Tensor> gradients_;
};

}  // namespace

void plugin_step(std::span<const ParameterUpdate> updates, std::span<const GroupSettings> groups,
                 WeightWriter& writer) {
  const Plugin::Traits& traits = updates.front().state->plugin->traits;
  const bool on_shards = traits.reach == Plugin::Reach::kElement;
  const bool takes_turns = traits.takes_turns && traits.reach != Plugin::Reach::kModel;
  Turns turns(updates.front().parameter->groups().all.size(),
              takes_turns ? Turns::kUsualElements : INT64_MAX);
  for (size_t i = 0; i < updates.size(); ++i) {
    const ShardLayout& layout = updates[i].parameter->layout();
    turns.add(i, updates[i].state->owner.value_or(0),
              on_shards ? layout.common_chunk() : element_count(layout.slice().shape));
  }
  for (const std::vector<size_t>& indices : turns.all()) {
    std::vector<ParameterUpdate> own;
    own.reserve(indices.size());
    for (const size_t i : indices) own.push_back(updates[i]);
    PluginTurn turn(own, groups, &indices == &turns.all().front());
    on_shards ? turn.run_on_shards() : turn.run_on_owners();
    for (const ParameterUpdate& update : own) writer.publish(*update.parameter, *update.state);
  }
}

}  // namespace zeroshard
