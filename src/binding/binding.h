#pragma once

// What a binding to another language needs beside the public headers and the functions that take a
// ModelView. The shared library exports all this, but none of it is installed or promised to stay.

#include <filesystem>
#include <memory>
#include <vector>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <zeroshard/parameters.h>

#include "model/model_view.h"

namespace zeroshard::binding {

/// Whether a tensor that this thread makes now would be deferred.
ZEROSHARD_API bool in_scope();

/// Says that `tensor` has been registered as a parameter. In a scope, a floating-point parameter is
/// then sharded at once, whether it is frozen or not, and wherever its values come from.
ZEROSHARD_API void declare_parameter(const at::Tensor& tensor);

/// In a scope, returns a deferred tensor that reads its values from `mapped`, which must be equal
/// on all ranks and must not change. A rank touches only its own range of a mapped file, and
/// nothing is broadcast. Returns `mapped` itself if it is not a contiguous floating-point tensor on
/// the host.
ZEROSHARD_API at::Tensor read_later(const at::Tensor& mapped);

/// In a scope, returns the tensors of a folder that bitsandbytes has quantized. The matrices are
/// decoded as they are read, and are deferred tensors of `dtype`.
ZEROSHARD_API NamedTensors read_quantized_later(const std::filesystem::path& folder,
                                                at::ScalarType dtype);

/// Collective. Ends a load by `read_later`, from the files in `folder` if that is not empty. The
/// shards are allocated now, except those that may yet be quantized.
ZEROSHARD_API void finish_loading(const ModelView& model, const std::filesystem::path& folder);

/// What the public `shard` does, for any model.
ZEROSHARD_API void shard(const ModelView& model);

/// How a tensor's memory can be reached without the dispatcher.
enum class Access : uint8_t {
  kOrdinary,  // As that of any tensor.
  kGathered,  // For now. The memory is freed when the guard or the engine ends.
  kSharded,   // Not at all.
  kGradient,  // Not at all, because the tensor is a gradient marker.
};
/// Gives a deferred tensor that is no parameter its data. Does not communicate, except as `info`
/// does.
ZEROSHARD_API Access prepare_access(const at::Tensor& tensor);

/// Keeps parameters unsharded for code that reads their memory directly, as a compiled block does,
/// and again when backward runs through that code. All ranks must run the code, so unlike a
/// GatheredParameters guard this class prefetches, and never makes the host wait for a GPU.
class ZEROSHARD_API DirectUse {
 public:
  explicit DirectUse(const std::vector<at::Tensor>& tensors);
  DirectUse(const DirectUse&) = delete;
  DirectUse& operator=(const DirectUse&) = delete;
  ~DirectUse();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Rewrites a config as people write it, with comments for example, as strict JSON.
ZEROSHARD_API std::string strict_json(const std::string& text);

/// See Job::take_part_in.
ZEROSHARD_API void take_part_in(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size);

/// See Interrupt::note.
ZEROSHARD_API void note_interrupt();

}  // namespace zeroshard::binding
