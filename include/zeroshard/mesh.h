#pragma once

#include <memory>

#include <ATen/core/Tensor.h>

#include <zeroshard/export.h>

namespace zeroshard {

/// This process's rank in the launcher's job, or 0 with no launcher.
ZEROSHARD_API int rank();
/// The number of ranks in the job, or 1 with no launcher.
ZEROSHARD_API int world_size();
/// Where this rank computes: its GPU if it has one, unless ZEROSHARD_DEVICE is `cpu`.
ZEROSHARD_API at::Device device();

struct MeshOptions {
  /// The tensor-parallel degree: so many neighbouring ranks split layers and take the same batch.
  int tensor_size = 1;
};

/// The ranks that share a model. A cheap handle. A collective call is one that all of them must
/// make, in the same order.
class ZEROSHARD_API Mesh {
 public:
  /// All ranks of the job.
  Mesh();
  explicit Mesh(const MeshOptions& options);
  /// This rank alone, whatever the job.
  static Mesh solo();

  /// This rank's index among those that train on different data, and their number.
  int data_rank() const;
  int data_size() const;
  /// Its index among those that take the same data, and their number.
  int tensor_rank() const;
  int tensor_size() const;

  /// Collective. The mean of `value` over the ranks, detached, on the device of `value`.
  at::Tensor mean(const at::Tensor& value) const;
  /// Collective. Whether any rank passed true. Also serves as a barrier.
  bool any(bool value) const;

  /// Internal.
  struct Impl;
  explicit Mesh(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}
  Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace zeroshard
