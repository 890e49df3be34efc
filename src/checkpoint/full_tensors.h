#pragma once

#include <zeroshard/weights.h>

#include "checkpoint/model_tensors.h"

namespace zeroshard {

/// Divides a list of tensors into *buckets*, and gathers what one bucket is made from at a time.
class ExportBuckets {
 public:
  /// `model` must outlive this object.
  ExportBuckets(ModelTensors& model, DerivedTensors tensors, DerivedTensor::Call call,
                int64_t bucket_bytes);

  const DerivedTensors& tensors() const { return tensors_; }
  /// Returns the values of a tensor, which can be read until another bucket is needed. Collective
  /// if the tensor is not in the present bucket.
  Elements reach(size_t index);

 private:
  ModelTensors& model_;
  DerivedTensors tensors_;
  DerivedTensor::Call call_;
  std::vector<ModelTensors::Wanted> buckets_;
  std::vector<size_t> bucket_of_;  // For each tensor.
  std::optional<size_t> present_;
};

/// Orders tensors as their sources are ordered in `model`, so that each source is gathered once.
void sort_by_source(DerivedTensors& tensors, const DerivedTensors& model);

/// Converts the floating-point tensors to `dtype`, except those that are made from one of `kept`.
void convert_to(DerivedTensors& tensors, at::ScalarType dtype, const std::set<std::string>& kept);

struct FullTensors::State {
  /// Collective. There are no tensors until `start` has chosen them.
  State(const ModelView& view, const std::string& use) : model(view, use) {}
  void start(DerivedTensors tensors, DerivedTensor::Call call, const FullTensorOptions& given);
  std::optional<FullTensor> next();

  ModelTensors model;

 private:
  at::Tensor make_whole(size_t index);

  FullTensorOptions options_;
  std::optional<ExportBuckets> buckets_;
  size_t next_ = 0;
  std::vector<FullTensor> aliases_;  // The other names of the latest tensor, in reverse.
};

/// What the public `full_tensors` does, for any model. `scratch` is for the model's library.
ZEROSHARD_API FullTensors full_tensors(const ModelView& model, const FullTensorOptions& options,
                                       const std::filesystem::path& scratch);

}  // namespace zeroshard
