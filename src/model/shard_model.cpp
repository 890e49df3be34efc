#include "model/shard_model.h"

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "dispatch/adopt.h"
#include "dispatch/scope.h"
#include "model/placement.h"
#include "parameter/materialize.h"
#include "parameter/owner.h"

namespace zeroshard {
namespace {

void compare_models(const std::vector<ModelParameter>& parameters, const NamedTensors& buffers,
                    Group& group) {
  std::vector<std::string> lines;
  for (const ModelParameter& parameter : parameters) {
    const Split slice = parameter.slice();
    lines.push_back(text(parameter.requires_grad() ? "the parameter " : "the frozen parameter ",
                         listing(parameter.names), " ", parameter.leaves.front().scalar_type(), " ",
                         at::IntArrayRef(slice.shape),
                         slice.ranks > 1 ? text(" split among ", slice.ranks, " ranks") : ""));
  }
  for (const auto& [name, buffer] : buffers) {
    lines.push_back(
        text("the buffer ", name, " ", buffer.scalar_type(), " of ", buffer.dim(), " dimensions"));
  }
  group.agree(lines, "compare models", "Build the same model on every rank.");
}

/// The storage of an ordinary, trained parameter, if views of the parameter exist. Views and
/// detached aliases share the parameter's version counter. A tensor that only shares its memory, as
/// after `set_data` or `from_blob`, belongs to someone else.
std::optional<WeakStorage> storage_with_views(const at::Tensor& leaf) {
  const bool has_views = !leaf.unsafeGetTensorImpl()->version_counter().unique();
  if (!has_views || !leaf.requires_grad() || ManagedStorage::of(leaf) != nullptr ||
      !leaf.storage().resizable())
    return std::nullopt;
  return leaf.storage().getWeakStorageImpl();
}

}  // namespace

ProcessGroups& groups_of_model(const std::vector<ModelParameter>& parameters) {
  for (const ModelParameter& parameter : parameters) {
    if (const ManagedStorage* storage = ManagedStorage::of(parameter.leaves.front())) {
      const ProcessGroups& own = *storage->spec().groups;
      return own.mesh.groups(own.device());
    }
  }
  const ShardingSpec* scope = Scope::enclosing();
  return scope != nullptr ? *scope->groups : Mesh().impl().groups(device());
}

ShardingSpec present_spec(const ModelParameter& parameter, ProcessGroups& fallback) {
  const ManagedStorage* storage = ManagedStorage::of(parameter.leaves.front());
  const ShardingSpec* scope = Scope::enclosing();
  ShardingSpec spec{.groups = &fallback};
  if (storage != nullptr && (storage->parameter() != nullptr || storage->may_become_parameter())) {
    spec = storage->spec();
  } else if (scope != nullptr && &scope->groups->data == &fallback.data) {
    spec = *scope;
  }
  return place(spec, {}, {.parameter = &parameter});
}

void adopt_parameters(std::vector<ModelParameter>& parameters, const NamedTensors& buffers,
                      Group& group, const std::function<ShardingSpec(size_t index)>& choose_spec) {
  check_buffers(buffers);
  compare_models(parameters, buffers, group);
  for (size_t i = 0; i < parameters.size(); ++i) {
    ParameterPtr& sharded = parameters[i].sharded;
    const std::vector<at::Tensor>& leaves = parameters[i].leaves;
    const std::string& name = parameters[i].names.front();
    if (sharded && sharded->owner() != nullptr) continue;
    const auto viewed = storage_with_views(leaves.front());
    ShardingSpec spec = choose_spec(i);
    spec.encoding = encoding_for(parameters[i], spec);
    // Name the parameter before `adopt` too, because `adopt` may gather it or report an error.
    if (sharded) sharded->set_name(name);
    sharded = adopt(leaves.front(), spec);
    sharded->set_name(name);
    if (viewed) sharded->provenance().former_storage = viewed;
    change_spec(*sharded, spec);
    sharded->storage().refresh(leaves.front());
    const PlainTensors plain;
    for (const at::Tensor& tied : std::span(leaves).subspan(1)) tied.set_data(leaves.front());
  }
}

ProcessGroups& adopt_parameters(std::vector<ModelParameter>& parameters,
                                const NamedTensors& buffers) {
  ProcessGroups& groups = groups_of_model(parameters);
  adopt_parameters(parameters, buffers, groups.all,
                   [&](size_t index) { return present_spec(parameters[index], groups); });
  return groups;
}

ProcessGroups& prepare_to_read(const ModelView& model, std::vector<ModelParameter>& parameters,
                               std::string_view use) {
  for (const ParameterOwner* owner : owners_of(parameters)) {
    owner->refuse_if_model_changed();
    owner->refuse_if_half_loaded(use);
  }
  ProcessGroups& groups = adopt_parameters(parameters, list_buffers(model));
  agree_on_recipes(sharded_parameters(parameters));
  // A quantized parameter is read as it will be after its rounding.
  for (const ModelParameter& parameter : parameters) {
    if (parameter.sharded->store().padded().defined() || parameter.sharded->spec().encoding)
      materialize(std::array{parameter.sharded});
  }
  place_buffers(list_all_buffers(model), groups.device(), std::nullopt);
  return groups;
}

std::vector<ModelParameter> shard_model(const ModelView& model) {
  std::vector<ModelParameter> parameters = list_parameters(model);
  const NamedTensors buffers = list_buffers(model);
  const ProcessGroups& groups = adopt_parameters(parameters, buffers);
  materialize(sharded_parameters(parameters));
  place_buffers(list_all_buffers(model), groups.device(), std::nullopt);
  return parameters;
}

}  // namespace zeroshard
