#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <vector>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <zeroshard/export.h>

namespace zeroshard {

/// A module, however the caller holds it.
class ModuleRef {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  ModuleRef(torch::nn::Module& module) : module_(module) {}
  template <std::derived_from<torch::nn::Module> M>
  ModuleRef(const std::shared_ptr<M>& module) : module_(*module) {}
  template <typename M>
  ModuleRef(const torch::nn::ModuleHolder<M>& module) : module_(*module.ptr()) {}
  // NOLINTEND(google-explicit-constructor)

  torch::nn::Module& get() const { return module_; }

 private:
  torch::nn::Module& module_;
};

struct ShardInfo {
  int64_t id = 0;  ///< The same on all ranks of the mesh.
  /// This rank's range of the parameter's elements, in row-major order.
  int64_t offset = 0;
  int64_t numel = 0;
  /// The parameter's own shape, unless it is a slice under tensor parallelism.
  std::vector<int64_t> unsplit_shape;
};

/// Empty for an ordinary tensor. Allocates nothing.
ZEROSHARD_API std::optional<ShardInfo> info(const at::Tensor& tensor);

/// This rank's elements of a parameter, as a vector that shares their memory and is for reading.
/// Collective if the parameter has not been allocated, or has been written since its last use.
ZEROSHARD_API at::Tensor local_shard(const at::Tensor& parameter);

/// Collective. Allocates the module's shards now, adopts its frozen and plain parameters, and moves
/// its buffers to the rank's device. An engine does all this itself.
ZEROSHARD_API void shard(ModuleRef module);

/// Makes parameters whole while it lives. Construction and destruction are collective; in between,
/// ranks may use these parameters differently, also in a forward pass that will be trained.
///
/// It is read-only unless it has a `source_rank`, counted in the mesh. Then it is writable, and all
/// ranks take that rank's values at the end. If an exception ends the guard on that rank, its
/// writes are undone, and the other ranks throw. Ordinary tensors are passed over.
///
/// Under tensor parallelism it holds the rank's slice of a split parameter. Each slice comes from
/// the rank that has it among those that take the same batch as the source.
class ZEROSHARD_API GatheredParameters {
 public:
  explicit GatheredParameters(ModuleRef module, std::optional<int> source_rank = std::nullopt);
  explicit GatheredParameters(const std::vector<at::Tensor>& tensors,
                              std::optional<int> source_rank = std::nullopt);
  GatheredParameters(std::initializer_list<at::Tensor> tensors,
                     std::optional<int> source_rank = std::nullopt)
      : GatheredParameters(std::vector(tensors), source_rank) {}
  explicit GatheredParameters(const at::Tensor& tensor,
                              std::optional<int> source_rank = std::nullopt)
      : GatheredParameters(std::vector{tensor}, source_rank) {}
  GatheredParameters(const GatheredParameters&) = delete;
  GatheredParameters& operator=(const GatheredParameters&) = delete;
  /// Throws if another rank wrote in a read-only guard, unless an exception is already under way.
  ~GatheredParameters() noexcept(false);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace zeroshard
