#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <vector>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <zeroshard/error.h>
#include <zeroshard/export.h>

namespace zeroshard {

/// A non-owning reference to a module. It lets a function accept a module as a plain reference, a
/// `std::shared_ptr` or a holder such as `torch::nn::Linear`.
class ModuleRef {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  ModuleRef(torch::nn::Module& module) : module_(module) {}
  template <std::derived_from<torch::nn::Module> M>
  ModuleRef(const std::shared_ptr<M>& module) : module_(checked(module.get())) {}
  template <typename M>
  ModuleRef(const torch::nn::ModuleHolder<M>& module) : module_(*module.ptr()) {}
  // NOLINTEND(google-explicit-constructor)

  torch::nn::Module& get() const { return module_; }

 private:
  static torch::nn::Module& checked(torch::nn::Module* module) {
    if (module == nullptr)
      throw Error("zeroshard was given a null module. Build the module first.");
    return *module;
  }

  torch::nn::Module& module_;
};

/// Internal. A base class through which a linear layer says that its weight is [in, out].
struct ZEROSHARD_API LinearLayout {
  bool is_transposed = false;
};

/// A base class through which a module says that its parameters of three dimensions are stacks of
/// experts, with the expert as the first index. See zeroshard/experts.h.
struct ZEROSHARD_API HasExperts : LinearLayout {};

/// Describes a sharded parameter, and the part of it that this rank stores.
struct ShardInfo {
  /// Identifies the parameter. The ID is the same on all ranks of the mesh.
  int64_t id = 0;
  /// This rank stores `numel` consecutive elements of the flattened (row-major) parameter, starting
  /// at `offset`.
  int64_t offset = 0;
  int64_t numel = 0;
  /// The shape of the parameter before tensor parallelism split it into slices. For a parameter
  /// that is not split, this equals `sizes()`.
  std::vector<int64_t> unsplit_shape;
  /// The size of the stored elements. It is less than `numel` times their width if the parameter
  /// is quantized.
  int64_t bytes = 0;
};

/// Describes a sharded parameter, or returns nullopt for an ordinary tensor.
///
/// The call does not gather the parameter, and is local for a parameter that is already sharded.
/// However, it can be the call that first recognizes a tensor made in a ZeroInit scope as a
/// parameter. It can then allocate shards and communicate, as described at ZeroInit, so all ranks
/// must make such a call alike.
ZEROSHARD_API std::optional<ShardInfo> info(const at::Tensor& tensor);

/// Returns this rank's shard of a parameter as a 1-D tensor. The result must only be read. It
/// shares the shard's memory, unless the shard is on disk or quantized. The call is collective if
/// the shard has not been allocated yet, or if the parameter has been written since it was last
/// used.
ZEROSHARD_API at::Tensor local_shard(const at::Tensor& parameter);

/// Collective. Shards those parameters of the module that are still ordinary tensors, including
/// frozen ones, allocates all the shards immediately, and moves the module's buffers to this rank's
/// device. A model that is passed to an Engine does not need this call.
ZEROSHARD_API void shard(ModuleRef module);

/// A guard that keeps the full values of sharded parameters on every rank for its lifetime.
/// Ordinary tensors among its arguments are ignored. Construction and destruction are collective.
/// In between, each rank may use the guarded parameters differently, even in a forward pass that is
/// later followed by a backward pass.
///
/// Without a `source_rank`, the parameters are read-only. With a `source_rank`, which is a rank
/// within the mesh, they are writable, and every rank receives the source rank's values when the
/// guard ends. If an exception ends the guard on the source rank, the writes are undone and the
/// other ranks throw.
///
/// Under tensor parallelism, the guard gathers only this rank's slice of a split parameter. When a
/// writable guard ends, each slice is taken from the rank that holds that slice in the source
/// rank's tensor-parallel group.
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
  /// Throws if a rank wrote to a parameter in a read-only guard, even through a pointer. The
  /// destructor does not throw while another exception is unwinding the guard's scope.
  ~GatheredParameters() noexcept(false);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Keeps a module's weights whole for code that takes their data pointers, such as a kernel of your
/// own. Make one at the start of that module's `forward`. Backward holds the weights again when it
/// passes through the same code.
///
/// Unlike a GatheredParameters guard, it counts as one use of those weights: other ranks need not
/// make it, the engine gathers ahead for it, and the host does not wait.
class ZEROSHARD_API HoldWeights {
 public:
  explicit HoldWeights(ModuleRef module);
  explicit HoldWeights(const std::vector<at::Tensor>& tensors);
  HoldWeights(const HoldWeights&) = delete;
  HoldWeights& operator=(const HoldWeights&) = delete;
  ~HoldWeights();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// For a loop that runs a model many times, as generation does. While it lives, each weight that
/// this rank uses stays whole, as far as the config's `zeroshard.generation_bytes` allows. Other
/// ranks need not make one. At its end, the rank waits for those that are still in a forward pass.
class ZEROSHARD_API KeepWeights {
 public:
  KeepWeights();
  KeepWeights(const KeepWeights&) = delete;
  KeepWeights& operator=(const KeepWeights&) = delete;
  /// Neither waits nor throws while an exception is unwinding the stack.
  ~KeepWeights() noexcept(false);

 private:
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace zeroshard
