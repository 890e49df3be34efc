#pragma once

#include "model/model_parameter.h"

namespace zeroshard {

/// Keeps a model's tensors as they were before they were sharded, converted or moved, so that a
/// call that fails can leave the model unchanged. The backup holds the old memory, and copies
/// almost nothing.
class ModelBackup {
 public:
  /// Collective. `spec` is the spec that the parameter has, or that its scope gave it.
  void add(const ModelParameter& parameter, const ShardingSpec& spec);
  void add(const NamedTensors& buffers);
  /// Not collective. The parameters must have no owner.
  void restore() const;

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>>
      tensors_;  // A tensor of the model, and its old data.
  std::vector<std::pair<ParameterPtr, ShardedParameter::Backup>> sharded_;
};

}  // namespace zeroshard
