#include "engine/training_state.h"

#include <set>

#include "base/notice.h"
#include "formats/safetensors.h"

namespace zeroshard {
namespace {

/// The last group is for the parameters that are in no other, and may be of no use.
std::string kinds_of(const std::vector<GroupSettings>& groups) {
  std::set<std::string> kinds;
  for (size_t g = 0; g == 0 || g + 1 < groups.size(); ++g) kinds.insert(groups[g].kind());
  return listing(kinds);
}

/// For each of the engine's groups, whether the checkpoint has that group. Parameters that only one
/// of the two runs trains may be in any group.
std::vector<bool> match_groups(const json::array& saved, const std::string& origin, size_t count,
                               const ParameterStates& parameters) {
  std::map<std::string, size_t> group_of;
  for (size_t g = 0; g < saved.size(); ++g) {
    for (const json::value& name : saved[g].at("parameters").as_array())
      group_of.emplace(name.as_string(), g);
  }
  std::vector<bool> matched(count);
  for (const ParameterState& state : parameters) {
    const auto found = group_of.find(state.names.front());
    if (found == group_of.end()) continue;
    if (found->second == state.optimizer.group) {
      matched[found->second] = true;
    } else if (state.wants_training()) {
      fail(origin, " has other parameter groups than this engine: ", found->first, " is in group ",
           found->second, " there, and in group ", state.optimizer.group,
           " here. Use the same groups, or load with weights_only.");
    }
  }
  return matched;
}

void restore_groups(const json::array& saved, const std::string& origin,
                    const ParameterStates& parameters, bool keep_group_settings,
                    std::vector<GroupSettings>& groups) {
  using Source = GroupSettings::Source;
  const std::vector<bool> matched = match_groups(saved, origin, groups.size(), parameters);
  for (size_t g = 0; g < groups.size(); ++g) {
    const auto restore = [&](const char* key, Source from, double& value) {
      if (from == Source::kConfig || (from == Source::kGroup && keep_group_settings)) return;
      const auto earlier = saved[g].at(key).to_number<double>();
      if (from == Source::kGroup && earlier != value && rank() == 0) {
        print_notice("parameter group ", g, " takes ", key, " ", earlier, " from ", origin,
                     ", and not its own ", value,
                     ". To keep its own, set the option keep_group_settings.");
      }
      value = earlier;
    };
    if (!matched[g]) continue;
    const json::value* name = saved[g].as_object().if_contains("class");
    if (name != nullptr && groups[g].plugin && name->as_string() != groups[g].plugin->traits.name) {
      fail(origin, " holds the state of another optimizer: ", *name, ", and not ",
           groups[g].plugin->traits.name, ". Use the same optimizer, or load with weights_only.");
    }
    restore("lr", groups[g].rate_source, groups[g].rate);
    restore("weight_decay", groups[g].decay_source, groups[g].weight_decay);
  }
}

}  // namespace

json::object describe_training(const TrainingState& training, const TrainingPlan& plan,
                               const ParameterStates& parameters) {
  json::array groups;
  for (size_t g = 0; g < training.groups.size(); ++g) {
    json::array names;
    for (const ParameterState& state : parameters) {
      if (state.optimizer.prepared && state.optimizer.group == g)
        names.emplace_back(state.names.front());
    }
    // The last group holds the parameters that are in no other, and may have none.
    if (names.empty() && g > 0 && g + 1 == training.groups.size()) break;
    groups.push_back({{"lr", training.groups[g].rate},
                      {"weight_decay", training.groups[g].weight_decay},
                      {"parameters", names}});
    if (const auto& plugin = training.groups[g].plugin)
      groups.back().as_object()["class"] = plugin->traits.name;
  }
  json::object described{{"steps", training.counters.steps},
                         {"updates", training.counters.updates},
                         {"skips_in_a_row", training.counters.skips_in_a_row},
                         {"stage", plan.stage},
                         {"precision", dtype_name(plan.compute_dtype, "")},
                         {"optimizer", kinds_of(training.groups)},
                         {"groups", groups}};
  if (training.weight_unit > 0) described["weight_unit"] = training.weight_unit;
  if (const LossScale& scale = training.loss_scale; scale.dynamic) {
    described["loss_scale"] = {{"value", scale.value},
                               {"hysteresis", scale.tolerated},
                               {"clean_steps", scale.clean_steps}};
  }
  return described;
}

TrainingState parse_training(const json::object& saved, const std::string& origin,
                             const TrainingState& present, const ParameterStates& parameters,
                             bool keep_group_settings) {
  // A checkpoint that was saved without an engine starts training from the first step.
  if (saved.empty()) return {Counters(), present.loss_scale, present.groups};
  try {
    const std::string optimizer_kind = kinds_of(present.groups);
    if (const json::string& kind = saved.at("optimizer").as_string(); kind != optimizer_kind) {
      fail(origin, " holds the state of the optimizer ", kind, ", but this engine's is ",
           optimizer_kind, ". Use the same optimizer, or load with weights_only.");
    }
    TrainingState training{.counters = {.steps = saved.at("steps").as_int64(),
                                        .updates = saved.at("updates").as_int64(),
                                        .skips_in_a_row = saved.at("skips_in_a_row").as_int64()},
                           .loss_scale = LossScale(present.loss_scale.settings),
                           .groups = present.groups};
    restore_groups(saved.at("groups").as_array(), origin, parameters, keep_group_settings,
                   training.groups);
    if (const json::value* unit = saved.if_contains("weight_unit"))
      training.weight_unit = unit->to_number<double>();
    LossScale& scale = training.loss_scale;
    if (const json::value* found = saved.if_contains("loss_scale");
        found != nullptr && scale.dynamic) {
      scale.value = found->at("value").to_number<double>();
      scale.tolerated = found->at("hysteresis").as_int64();
      scale.clean_steps = found->at("clean_steps").as_int64();
    }
    return training;
  } catch (const boost::system::system_error& error) {
    fail(origin, " has a malformed \"training\" entry (", error.code().message(),
         "). Load with weights_only.");
  }
}

}  // namespace zeroshard
