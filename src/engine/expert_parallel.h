// What an engine does for expert parallelism, beside reducing the gradients.
#pragma once

#include "engine/owned_model.h"

namespace zeroshard {

/// The expert-parallel degree of the scope in which the model was built, or 1.
int expert_size_of(const std::vector<ModelParameter>& parameters);

/// Throws if the plan divides experts, and the model has none.
void require_experts(const ModelView& model, const std::vector<ModelParameter>& parameters,
                     const TrainingPlan& plan);

/// Collective. Connects the groups, and says if a stack's shards do not make up whole experts.
void start_expert_parallelism(const OwnedModel& model);

/// Collective. Returns `StepResult::expert_imbalance`, and starts counting tokens again.
std::optional<double> take_expert_imbalance(OwnedModel& model);

}  // namespace zeroshard
