#pragma once

// For code that reaches a tensor's memory without the dispatcher.

#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include <zeroshard/export.h>

namespace zeroshard {

enum class DataAccess : uint8_t {
  kOrdinary,  // As that of any tensor.
  kGathered,  // For now. The memory is freed when the guard or the engine ends.
  kSharded,   // Not at all.
  kGradient,  // Not at all, because the tensor is a gradient marker.
};

/// Says how a tensor's memory can be reached, and gives a deferred tensor that is no parameter its
/// data. Does not communicate, except as `info` does.
ZEROSHARD_API DataAccess prepare_access(const at::Tensor& tensor);

/// Keeps the parameters among some tensors open, as the fallback does for one operation. Unlike
/// HoldWeights, it does nothing for backward.
class ZEROSHARD_API OneOperation {
 public:
  explicit OneOperation(const std::vector<at::Tensor>& tensors);
  OneOperation(const OneOperation&) = delete;
  OneOperation& operator=(const OneOperation&) = delete;
  ~OneOperation();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace zeroshard
