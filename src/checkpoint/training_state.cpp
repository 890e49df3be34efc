#include "checkpoint/training_state.h"

#include "formats/safetensors.h"

namespace zeroshard {

json::object describe_training(const Engine::State& state) {
  json::array groups;
  for (size_t g = 0; g < state.optimizer.groups.size(); ++g) {
    json::array names;
    for (const ParameterState& slot : state.slots) {
      if (slot.trainable && slot.group == g) names.emplace_back(slot.names.front());
    }
    groups.push_back({{"lr", state.optimizer.groups[g].rate},
                      {"weight_decay", state.optimizer.groups[g].weight_decay},
                      {"parameters", names}});
  }
  json::object training{
      {"steps", state.counters.steps},
      {"updates", state.counters.updates},
      {"skips_in_a_row", state.counters.skips_in_a_row},
      {"stage", state.settings.stage},
      {"precision", dtype_name(state.settings.precision().value_or(at::kFloat), "")},
      {"optimizer", state.optimizer.kind()},
      {"groups", groups}};
  if (const LossScale& scale = state.loss_scale; scale.dynamic) {
    training["loss_scale"] = {{"value", scale.value},
                              {"hysteresis", scale.tolerated},
                              {"clean_steps", scale.clean_steps}};
  }
  return training;
}

std::function<void()> prepare_training(Engine::State& state, const json::object& saved,
                                       const std::string& origin) {
  if (saved.empty()) return [&state] { state.counters = {}; };
  try {
    if (const json::string& kind = saved.at("optimizer").as_string();
        kind != state.optimizer.kind()) {
      fail(origin, " holds the state of the optimizer ", kind, ", but this engine's is ",
           state.optimizer.kind(), ". Use the same optimizer, or load with weights_only.");
    }
    const Engine::State::Counters counters{.steps = saved.at("steps").as_int64(),
                                           .updates = saved.at("updates").as_int64(),
                                           .skips_in_a_row = saved.at("skips_in_a_row").as_int64()};
    LossScale scale(state.settings.loss_scale, state.settings.fp16 == true);
    if (const json::value* found = saved.if_contains("loss_scale");
        found != nullptr && scale.dynamic) {
      scale.value = found->at("value").to_number<double>();
      scale.tolerated = found->at("hysteresis").as_int64();
      scale.clean_steps = found->at("clean_steps").as_int64();
    }
    std::vector<Optimizer::Group> groups;
    std::map<std::string, size_t> group_of;
    for (const json::value& group : saved.at("groups").as_array()) {
      for (const json::value& name : group.at("parameters").as_array()) {
        group_of.emplace(name.as_string(), groups.size());
      }
      groups.push_back(
          {group.at("lr").to_number<double>(), group.at("weight_decay").to_number<double>()});
    }
    const auto in_same_group = [&](const ParameterState& slot) {
      const auto found = group_of.find(slot.names.front());
      return !slot.trainable || found == group_of.end() || found->second == slot.group;
    };
    if (groups.size() != state.optimizer.groups.size() ||
        !std::ranges::all_of(state.slots, in_same_group)) {
      fail(origin,
           " has other parameter groups than this engine. Use the same groups, or load with "
           "weights_only.");
    }
    return [&state, counters, scale, groups] {
      state.counters = counters;
      state.loss_scale = scale;
      state.optimizer.groups = groups;
    };
  } catch (const boost::system::system_error& error) {
    fail(origin, " has a malformed \"training\" entry (", error.code().message(),
         "). Load with weights_only.");
  }
}

}  // namespace zeroshard
