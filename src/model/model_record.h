#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "model/model_parameter.h"

namespace zeroshard {

/// What a model consisted of when an engine took it over, by which later changes are found.
class ModelRecord {
 public:
  ModelRecord() = default;
  /// All floating-point parameters of `model` must be sharded.
  explicit ModelRecord(const ModelView& model);

  /// Throws, naming the parameter, if one has been added, removed, replaced or reshaped since.
  void check(const ModelView& model) const;

  /// The buffers whose shape is not the recorded one, or was not at an earlier call, and those that
  /// were passed to `note_resized`.
  const std::set<std::string>& resized(const NamedTensors& buffers);
  void note_resized(const std::string& buffer) { resized_.insert(buffer); }

 private:
  NamedTensors parameters_;  // Those that are floating point. The others count as buffers.
  std::vector<ParameterPtr> sharded_;
  std::unordered_map<std::string, size_t> places_;  // In those two.
  std::map<std::string, Shape> buffer_shapes_;
  std::set<std::string> resized_;
};

/// Throws if a complex parameter requires grad, because an engine would never update it.
void refuse_complex_parameters(const NamedTensors& parameters);

}  // namespace zeroshard
