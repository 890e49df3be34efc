#pragma once

// Resolves the lists of tensors in EngineOptions against the model's parameters.

#include <zeroshard/engine.h>

#include "engine/client_optimizer.h"
#include "engine/parameter_state.h"

namespace zeroshard {

/// For each parameter, the index of the list that holds it, if any list does. Throws if a list
/// holds another tensor, or if two lists hold the same parameter. `option` names the lists in
/// errors.
std::vector<std::optional<size_t>> find_in_lists(const ParameterStates& parameters,
                                                 const std::vector<std::vector<at::Tensor>>& lists,
                                                 std::string_view option);

/// Puts each parameter in its group, and returns the settings of the groups. The parameters that
/// are in none of the `given` groups form one more group, with the plan's settings. That group
/// exists even if it is empty.
std::vector<GroupSettings> assign_groups(ParameterStates& parameters, const EngineOptions& options,
                                         const TrainingPlan& plan);
/// The same for a client's groups. The parameters that are in none of them are excluded.
std::vector<GroupSettings> assign_groups(ParameterStates& parameters,
                                         const std::vector<ClientOptimizer::Group>& given);

/// Throws unless the schedule's lists of rates suit `count` groups, of which the first `in_use` are
/// trained.
void check_rate_lists(const TrainingPlan& plan, size_t in_use, size_t count);

}  // namespace zeroshard
