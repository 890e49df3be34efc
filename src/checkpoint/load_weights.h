#pragma once

#include "checkpoint/load_failures.h"
#include "checkpoint/source.h"
#include "formats/derived_tensor.h"
#include "model/buffers.h"
#include "model/model_parameter.h"

namespace zeroshard {

/// Loads a model's weights and buffers in two phases. `prepare` finds every error that can be found
/// beforehand, and changes nothing. Only `commit` overwrites the model.
class WeightLoad {
 public:
  /// `group` holds all the model's ranks, and every parameter must be sharded. If `group` is null,
  /// the parameters must be ordinary tensors, and nothing is collective.
  WeightLoad(const ModelView& model, std::vector<ModelParameter> parameters, Group* group)
      : model_(model),
        parameters_(std::move(parameters)),
        buffers_(list_buffers(model)),
        group_(group) {}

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
  /// Makes the source's tensors those that the model would have: with a checkpoint's base, with
  /// adapters merged if the model has none, and converted as the model's library converts them.
  void complete_source(const LoadWeightsOptions& options);
  void convert_source(const DerivedTensors& conversions);
  void convert_as_library();
  size_t count_known(const DerivedTensors& tensors, const LoadWeightsOptions& options) const;
  void read_extra_state();
  /// Whether the parameter's values stay in their file until the parameter is first used.
  bool is_read_later(const ModelParameter& parameter) const;
  void record_reads(const LoadFailures& failures) const;
  json::value formula_of(const StoredTensor& match) const;
  std::optional<Origin> origin_of(const StoredTensor& match) const;
  /// Collective. Runs the recipes that `record_reads` has made.
  void read_unowned(const Progress& progress) const;
  void commit_parameter(const ModelParameter& parameter, const StoredTensor* match) const;
  void commit_buffers() const;

  const ModelView& model_;
  std::vector<ModelParameter> parameters_;
  NamedTensors buffers_;
  std::vector<BufferShape> buffer_shapes_;
  Group* group_;
  bool keeps_base_ = false;
  bool is_lazy_ = false;
  bool is_lasting_ = false;
  WeightSource source_;
  std::map<std::string, json::value> formulas_;  // Of the tensors that have been converted.
  NamedTensors extra_state_;
  LoadReport report_;
  // For each parameter, and then for each buffer: the source's tensor, or null if it is not loaded.
  std::vector<const StoredTensor*> matches_;
};

/// What the public `load_weights` does, for any model.
ZEROSHARD_API LoadReport load_weights(const ModelView& model, const fs::path& source,
                                      const LoadWeightsOptions& options);

}  // namespace zeroshard
