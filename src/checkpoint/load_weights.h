#pragma once

#include "checkpoint/load_failures.h"
#include "checkpoint/source.h"
#include "model/buffers.h"
#include "model/model_parameter.h"

namespace zeroshard {

/// Loads a model's weights and buffers in two phases. `prepare` finds every error that can be found
/// beforehand, and changes nothing. Only `commit` overwrites the model.
class WeightLoad {
 public:
  /// `group` holds all the model's ranks, and every parameter must be sharded. If `group` is null,
  /// the parameters must be ordinary tensors, and nothing is collective.
  WeightLoad(std::vector<ModelParameter> parameters, NamedTensors buffers, Group* group)
      : parameters_(std::move(parameters)), buffers_(std::move(buffers)), group_(group) {}

  /// Lets the buffers whose shapes vary take the source's shapes. `shapes` has an element for each
  /// buffer.
  void allow_resizing(std::vector<BufferShape> shapes) { buffer_shapes_ = std::move(shapes); }
  /// For resuming. The model must hold the checkpoint's base already, which is then only checked.
  void keep_base() { keeps_base_ = true; }
  /// Not collective. Matches the names, and checks every byte that `commit` will read.
  void prepare(const fs::path& path, const LoadWeightsOptions& options);
  /// Collective. Checks that all ranks have found the same source, which ranks that each have their
  /// own disk might not.
  void compare_sources() const;
  /// Collective. Read errors go to `failures`, and `progress` must not throw.
  void commit(const LoadFailures& failures, const Progress& progress);

  const WeightSource& source() const { return source_; }
  const LoadReport& report() const { return report_; }
  /// The buffers that the source marks as resizable.
  std::vector<std::string> resizable_buffers() const;

 private:
  /// Whether this rank reads the tensors that are not sharded.
  bool reads_whole() const { return group_ == nullptr || group_->rank() == 0; }
  /// Adds a checkpoint's base to its tensors, and merges its adapters if the model has none.
  void complete_source();
  /// Whether the parameter's values stay in their file until the parameter is first used.
  bool is_read_later(const ModelParameter& parameter) const;
  void record_reads(const LoadFailures& failures) const;
  std::optional<ShardedParameter::Origin> origin_of(const StoredTensor& match) const;
  void commit_parameter(const ModelParameter& parameter, const StoredTensor* match) const;
  void commit_buffers() const;

  std::vector<ModelParameter> parameters_;
  NamedTensors buffers_;
  std::vector<BufferShape> buffer_shapes_;
  Group* group_;
  bool keeps_base_ = false;
  bool is_lazy_ = false;
  bool is_merged_ = false;
  WeightSource source_;
  LoadReport report_;
  // For each parameter, and then for each buffer: the source's tensor, or null if it is not loaded.
  std::vector<const StoredTensor*> matches_;
};

/// What the public `load_weights` does, for any model.
ZEROSHARD_API LoadReport load_weights(const ModelView& model, const fs::path& source,
                                      const LoadWeightsOptions& options);

}  // namespace zeroshard
