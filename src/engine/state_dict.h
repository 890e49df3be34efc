#pragma once

// Copies of an engine's tensors, in full or by shard, and loading such copies back.
// zeroshard/engine.h documents the functions that the engine has under the same names.

#include <zeroshard/engine.h>

#include "engine/owned_model.h"

namespace zeroshard {

StateDict state_dict(const OwnedModel& model, const StateDictOptions& options);
void load_state_dict(OwnedModel& model, const StateDict& given,
                     const LoadStateDictOptions& options);
StateDict local_state_dict(const OwnedModel& model, const LocalStateDictOptions& options);
void load_local_state_dict(OwnedModel& model, const StateDict& given);
StateDict optimizer_state(const OwnedModel& model, const at::Tensor& parameter);

/// Copies of what this rank keeps of an optimizer's `whole` state for the parameter.
NamedVectors own_part_of_state(const ParameterState& state, const NamedTensors& whole);

/// Throws, naming the call `use`, unless the model has and trains the parameter.
ParameterState& trained_state_of(const OwnedModel& model, const at::Tensor& parameter,
                                 std::string_view use);

}  // namespace zeroshard
