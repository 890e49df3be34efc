#include "model/model_record.h"

#include "base/fail.h"

namespace zeroshard {
namespace {

[[noreturn]] void refuse_change(const std::string& name, const char* change) {
  fail(name, " was ", change,
       " after its engine was made, and would not be trained or saved. Change the model before you "
       "make the engine, or destroy the engine and make a new one.");
}

NamedTensors floating_among(NamedTensors parameters) {
  refuse_complex_parameters(parameters);
  std::erase_if(parameters, [](const auto& named) { return !named.second.is_floating_point(); });
  return parameters;
}

}  // namespace

void refuse_complex_parameters(const NamedTensors& parameters) {
  for (const auto& [name, tensor] : parameters) {
    if (!tensor.is_complex() || !tensor.requires_grad()) continue;
    fail("the parameter ", name,
         " is complex, and an engine trains only real numbers. Register `view_as_real` of it, and "
         "call `view_as_complex` in forward().");
  }
}

ModelRecord::ModelRecord(const ModelView& model) : parameters_(floating_among(model.parameters())) {
  for (const auto& [name, tensor] : parameters_) {
    places_[name] = sharded_.size();
    sharded_.push_back(ShardedParameter::of(tensor)->share());
  }
  for (const auto& [name, buffer] : list_buffers(model))
    buffer_shapes_[name] = buffer.sizes().vec();
}

void ModelRecord::check(const ModelView& model) const {
  const NamedTensors now = floating_among(model.parameters());
  // The order may change, as when a parametrization is removed from a module.
  for (const auto& [name, tensor] : now) {
    const auto found = places_.find(name);
    if (found == places_.end()) refuse_change(name, "added to the model");
    const size_t i = found->second;
    const ParameterPtr& parameter = sharded_[i];
    if (!tensor.is_same(parameters_[i].second) || ShardedParameter::of(tensor) != parameter.get())
      refuse_change(name, "replaced");
    if (!parameter->storage().is_filled_by(tensor) || tensor.sizes() != parameter->shape())
      refuse_change(name, "reshaped, resized or transposed");
  }
  for (size_t i = 0; i < parameters_.size() && now.size() < parameters_.size(); ++i) {
    const std::string& name = parameters_[i].first;
    if (std::ranges::count(now, name, &NamedTensors::value_type::first) == 0)
      refuse_change(name, "removed from the model");
  }
}

const std::set<std::string>& ModelRecord::resized(const NamedTensors& buffers) {
  for (const auto& [name, buffer] : buffers) {
    const auto recorded = buffer_shapes_.find(name);
    if (recorded == buffer_shapes_.end() || buffer.sizes() != recorded->second)
      resized_.insert(name);
  }
  return resized_;
}

}  // namespace zeroshard
