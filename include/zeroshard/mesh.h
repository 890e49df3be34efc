#pragma once

#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include <zeroshard/export.h>

namespace zeroshard {

/// Returns this process's rank in the job, or 0 if no launcher started the process.
ZEROSHARD_API int rank();
/// Returns the number of ranks in the job, or 1 if no launcher started the process.
ZEROSHARD_API int world_size();
/// Returns this rank's default device. That is the rank's GPU, or the CPU if the rank has no GPU or
/// the environment variable ZEROSHARD_DEVICE is `cpu`.
ZEROSHARD_API at::Device device();

struct MeshOptions {
  /// The tensor-parallel degree. Each run of this many consecutive ranks forms a tensor-parallel
  /// group, whose ranks split layers among themselves and must be given the same batch.
  int tensor_size = 1;
  /// The sequence-parallel degree, which a config's "sequence_parallel_size" sets as well. So many
  /// ranks, or tensor-parallel groups, take the same batch and divide its sequences.
  int sequence_size = 1;
};

/// The set of ranks that share a model. A Mesh is a handle that is cheap to copy. A call is
/// "collective" if every rank of the mesh must make it, in the same order relative to the other
/// collective calls.
class ZEROSHARD_API Mesh {
 public:
  /// Creates a mesh of all the ranks in the job, without tensor parallelism.
  Mesh();
  explicit Mesh(const MeshOptions& options);
  /// A move copies the handle, so a Mesh stays usable after it has been moved from.
  Mesh(const Mesh&) = default;
  Mesh& operator=(const Mesh&) = default;
  /// Returns a mesh that contains only this rank, however many ranks the job has.
  static Mesh solo();

  /// Return this rank's index among the data-parallel ranks, which train on different data, and the
  /// number of those ranks.
  int data_rank() const;
  int data_size() const;
  /// Return this rank's index in its tensor-parallel group, whose ranks take the same data, and the
  /// size of that group.
  int tensor_rank() const;
  int tensor_size() const;
  /// The same for its sequence-parallel group, whose ranks take the same data too.
  int sequence_rank() const;
  int sequence_size() const { return sequence_size_; }

  /// Collective. Returns the mean of `value` over the ranks. The result is detached and is on the
  /// same device as `value`.
  at::Tensor mean(const at::Tensor& value) const;
  /// Collective. Returns the `value` of every data-parallel rank, in rank order. The tensors may
  /// have different shapes, and may be empty, but must have the same dtype. The results are
  /// detached and are on the same device as `value`.
  std::vector<at::Tensor> all_gather(const at::Tensor& value) const;
  /// Collective. Returns true if any rank passed true. The call also serves as a barrier.
  bool any(bool value) const;

  /// Internal.
  struct Impl;
  explicit Mesh(std::shared_ptr<Impl> impl, int sequence_size = 1)
      : impl_(std::move(impl)), sequence_size_(sequence_size) {}
  Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<Impl> impl_;
  int sequence_size_ = 1;
};

}  // namespace zeroshard
