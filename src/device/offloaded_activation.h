#pragma once

#include <vector>

#include <zeroshard/export.h>

#include "device/streams.h"

namespace zeroshard {

/// A tensor that waits for backward in pinned host memory. The host never waits for its copies.
///
/// Backward needs such tensors in the reverse of their order. So a tensor leaves the GPU when the
/// next one starts, by when its copy has had a block's time, and returns when the next is fetched.
class ZEROSHARD_API OffloadedActivation {
 public:
  /// False for a tensor that is on the host already, or is too small to be worth a copy.
  static bool suits(const at::Tensor& tensor);
  static std::shared_ptr<OffloadedActivation> start(const at::Tensor& tensor);

  /// Returns the values on their device. May be called again.
  at::Tensor fetch();

 private:
  /// Copies between `on_device_` and `pieces_`, on a side stream.
  void start_copy(bool downloads);
  void leave_device();
  void start_return();

  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
  at::TensorOptions options_;
  std::vector<at::Tensor> pieces_;
  at::Tensor on_device_;            // Undefined while the values are only on the host.
  std::optional<int64_t> version_;  // Set while `on_device_` is the program's own tensor.
  bool was_overwritten_ = false;
  std::weak_ptr<OffloadedActivation> earlier_;
  HomeStream home_;
  std::optional<SideWork> copy_;  // It comes last, and so ends before the memory is freed.
};

}  // namespace zeroshard
