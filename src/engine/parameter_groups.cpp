#include "engine/parameter_groups.h"

#include "base/fail.h"

namespace zeroshard {

std::vector<std::optional<size_t>> find_in_lists(const ParameterStates& parameters,
                                                 const std::vector<std::vector<at::Tensor>>& lists,
                                                 std::string_view option) {
  std::unordered_map<const void*, size_t> index;
  for (size_t i = 0; i < parameters.size(); ++i) {
    for (const at::Tensor& leaf : parameters[i].leaves) index[leaf.unsafeGetTensorImpl()] = i;
  }
  std::vector<std::optional<size_t>> found(parameters.size());
  for (size_t list = 0; list < lists.size(); ++list) {
    for (const at::Tensor& tensor : lists[list]) {
      if (!tensor.defined() || !tensor.is_floating_point()) continue;
      const auto entry = index.find(tensor.unsafeGetTensorImpl());
      if (entry == index.end()) {
        fail("there is a tensor in ", option, " of shape ", tensor.sizes(),
             " that is not a parameter of the model. List only its parameters.");
      }
      if (std::exchange(found[entry->second], list).value_or(list) != list) {
        fail(parameters[entry->second].names.front(),
             " is in two parameter groups. Keep it in one.");
      }
    }
  }
  return found;
}

std::vector<GroupSettings> assign_groups(ParameterStates& parameters, const EngineOptions& options,
                                         const TrainingPlan& plan) {
  const std::vector<ParameterGroup>& given = options.groups;
  using Source = GroupSettings::Source;
  const GroupSettings standard{
      .rate = plan.learning_rate,
      .weight_decay = plan.optimizer.weight_decay,
      .rule = plan.optimizer,
      .rate_source = plan.states_rate ? Source::kConfig : Source::kDefault,
      .decay_source = plan.optimizer.states_decay ? Source::kConfig : Source::kDefault};
  std::vector<GroupSettings> groups;
  std::vector<std::vector<at::Tensor>> lists;
  for (const ParameterGroup& group : given) {
    lists.push_back(group.parameters);
    GroupSettings& own = groups.emplace_back(standard);
    own.rate = group.learning_rate.value_or(own.rate);
    own.weight_decay = group.weight_decay.value_or(own.weight_decay);
    if (group.learning_rate) own.rate_source = Source::kGroup;
    if (group.weight_decay) own.decay_source = Source::kGroup;
    if (!(groups.back().rate >= 0 && groups.back().weight_decay >= 0)) {
      fail("parameter group ", groups.size() - 1, " has a negative rate or decay. Give 0 or more.");
    }
  }
  const auto found = find_in_lists(parameters, lists, "groups");
  const auto excluded =
      find_in_lists(parameters, {options.excluded_parameters}, "excluded_parameters");
  bool needs_standard = given.empty();
  for (size_t i = 0; i < parameters.size(); ++i) {
    parameters[i].optimizer.group = found[i].value_or(given.size());
    parameters[i].is_excluded = excluded[i].has_value();
    needs_standard = needs_standard || (parameters[i].wants_training() && !found[i]);
  }
  groups.push_back(standard);
  check_rate_lists(plan, needs_standard ? groups.size() : given.size(), groups.size());
  return groups;
}

std::vector<GroupSettings> assign_groups(ParameterStates& parameters,
                                         const std::vector<ClientOptimizer::Group>& given) {
  std::vector<GroupSettings> groups;
  std::vector<std::vector<at::Tensor>> lists;
  for (const auto& [members, settings] : given) {
    if (members.empty()) continue;
    lists.push_back(members);
    groups.push_back(settings);
    // The client restores its own settings from a checkpoint.
    groups.back().rate_source = groups.back().decay_source = GroupSettings::Source::kConfig;
  }
  const auto found = find_in_lists(parameters, lists, "the optimizer's groups");
  for (size_t i = 0; i < parameters.size(); ++i) {
    ParameterState& state = parameters[i];
    state.optimizer.group = found[i].value_or(groups.size());
    state.is_excluded = !found[i];
    if (!found[i] || state.leaves.size() == 1) continue;
    const auto is_listed = [&](const at::Tensor& leaf) {
      return std::ranges::any_of(lists[*found[i]],
                                 [&](const auto& each) { return each.is_same(leaf); });
    };
    state.optimizer.listed = *std::ranges::find_if(state.leaves, is_listed);
  }
  groups.emplace_back();
  return groups;
}

void check_rate_lists(const TrainingPlan& plan, size_t in_use, size_t count) {
  for (const auto* rates : {&plan.schedule.min_rates, &plan.schedule.max_rates}) {
    if (rates->size() > 1 && (rates->size() < in_use || rates->size() > count)) {
      fail(plan.origin, ": warmup_min_lr or warmup_max_lr lists ", rates->size(), " rates for ",
           in_use, " parameter groups. Give one rate, or one for each.");
    }
  }
}

}  // namespace zeroshard
