#include "engine/training_state.h"

#include "base/fail.h"
#include "formats/safetensors.h"

namespace zeroshard {

json::object describe_training(const TrainingState& training, const TrainingPlan& plan,
                               const std::string& optimizer_kind,
                               const ParameterStates& parameters) {
  json::array groups;
  for (size_t g = 0; g < training.groups.size(); ++g) {
    json::array names;
    for (const ParameterState& state : parameters) {
      if (state.trainable && state.optimizer.group == g) names.emplace_back(state.names.front());
    }
    groups.push_back({{"lr", training.groups[g].rate},
                      {"weight_decay", training.groups[g].weight_decay},
                      {"parameters", names}});
  }
  json::object described{{"steps", training.counters.steps},
                         {"updates", training.counters.updates},
                         {"skips_in_a_row", training.counters.skips_in_a_row},
                         {"stage", plan.stage},
                         {"precision", dtype_name(plan.compute_dtype, "")},
                         {"optimizer", optimizer_kind},
                         {"groups", groups}};
  if (const LossScale& scale = training.loss_scale; scale.dynamic) {
    described["loss_scale"] = {{"value", scale.value},
                               {"hysteresis", scale.tolerated},
                               {"clean_steps", scale.clean_steps}};
  }
  return described;
}

TrainingState parse_training(const json::object& saved, const std::string& origin,
                             const TrainingState& present, const std::string& optimizer_kind,
                             const ParameterStates& parameters) {
  // A checkpoint that was saved without an engine starts training from the first step.
  if (saved.empty()) return {Counters(), present.loss_scale, present.groups};
  try {
    if (const json::string& kind = saved.at("optimizer").as_string(); kind != optimizer_kind) {
      fail(origin, " holds the state of the optimizer ", kind, ", but this engine's is ",
           optimizer_kind, ". Use the same optimizer, or load with weights_only.");
    }
    TrainingState training{.counters = {.steps = saved.at("steps").as_int64(),
                                        .updates = saved.at("updates").as_int64(),
                                        .skips_in_a_row = saved.at("skips_in_a_row").as_int64()},
                           .loss_scale = LossScale(present.loss_scale.settings)};
    LossScale& scale = training.loss_scale;
    if (const json::value* found = saved.if_contains("loss_scale");
        found != nullptr && scale.dynamic) {
      scale.value = found->at("value").to_number<double>();
      scale.tolerated = found->at("hysteresis").as_int64();
      scale.clean_steps = found->at("clean_steps").as_int64();
    }
    std::map<std::string, size_t> group_of;
    for (const json::value& group : saved.at("groups").as_array()) {
      for (const json::value& name : group.at("parameters").as_array()) {
        group_of.emplace(name.as_string(), training.groups.size());
      }
      training.groups.push_back(
          {group.at("lr").to_number<double>(), group.at("weight_decay").to_number<double>()});
    }
    const auto in_same_group = [&](const ParameterState& state) {
      const auto found = group_of.find(state.names.front());
      return !state.trainable || found == group_of.end() || found->second == state.optimizer.group;
    };
    if (training.groups.size() != present.groups.size() ||
        !std::ranges::all_of(parameters, in_same_group)) {
      fail(origin,
           " has other parameter groups than this engine. Use the same groups, or load with "
           "weights_only.");
    }
    return training;
  } catch (const boost::system::system_error& error) {
    fail(origin, " has a malformed \"training\" entry (", error.code().message(),
         "). Load with weights_only.");
  }
}

}  // namespace zeroshard
