#pragma once

// Sharding a whole model, which an engine, a save and a load all begin with.

#include "model/buffers.h"
#include "model/model_backup.h"

namespace zeroshard {

/// The groups for collectives over the whole model. They are those of the first parameter that was
/// made in a scope, or else those of the open scope, or else those of the whole job.
ProcessGroups& groups_of_model(const std::vector<ModelParameter>& parameters);

/// The spec that the parameter has or that its scope gave it. A tensor from outside any scope gets
/// the open scope's spec if that scope is on the ranks of `fallback`, and otherwise just
/// `fallback`.
ShardingSpec present_spec(const ModelParameter& parameter, ProcessGroups& fallback);

/// Collective. Checks that all ranks of `group` have the same model, and then shards each parameter
/// by the spec that `choose_spec` returns for the parameter's index. A parameter that an engine
/// owns is left alone. Parameters stay unmaterialized where possible, so that a load can replace
/// them.
void adopt_parameters(std::vector<ModelParameter>& parameters, const NamedTensors& buffers,
                      Group& group, const std::function<ShardingSpec(size_t index)>& choose_spec);

/// Collective. Calls `adopt_parameters` with each parameter's present spec, and returns the model's
/// groups.
ProcessGroups& adopt_parameters(std::vector<ModelParameter>& parameters,
                                const NamedTensors& buffers);

/// Collective. Makes every shard of a model that is not plain ready to be read, and returns the
/// model's groups. A shard that does not exist yet is not allocated, but computed as it is read, so
/// the model need not fit in memory. `use` names the user's call in errors.
ProcessGroups& prepare_to_read(const ModelView& model, std::vector<ModelParameter>& parameters,
                               std::string_view use);

/// Collective. Shards and materializes all parameters, and places the buffers, as `zs::shard` does.
std::vector<ModelParameter> shard_model(const ModelView& model);

}  // namespace zeroshard
