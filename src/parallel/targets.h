#pragma once

#include <ATen/ATen.h>

#include "base/fail.h"
#include "device/upload.h"

namespace zeroshard {

/// The target of a position that has no loss.
inline constexpr int64_t kSkipped = -100;

/// Returns the targets as a vector on the device of `rows`, which must have one row for each
/// target.
inline at::Tensor checked_targets(const at::Tensor& targets, const at::Tensor& rows,
                                  int64_t vocabulary) {
  if (targets.numel() != rows.size(0) || targets.is_floating_point()) {
    fail("the cross-entropy has ", rows.size(0), " positions, but ", targets.scalar_type(),
         " targets of shape ", targets.sizes(), ". Give one integer for each position.");
  }
  at::Tensor flat = upload(targets, rows.device(), at::kLong).reshape(-1);
  at::_assert_async((flat >= 0).logical_and_(flat < vocabulary).logical_or_(flat == kSkipped).all(),
                    "a target is outside the vocabulary, and is not -100");
  return flat;
}

}  // namespace zeroshard
