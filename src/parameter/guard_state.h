#pragma once

#include <cmath>

#include <ATen/ops/full.h>

#include "base/plain_tensors.h"

namespace zeroshard {

/// The GatheredParameters guards that hold one parameter, and the writes made under them. The
/// guards call `begin` and `end`, and the fallback notes the writes.
class GuardState {
 public:
  void begin(bool writable) {
    ++guards_;
    if (!writable) return;
    ++writable_;
    ++writable_begun_;
  }
  void end(bool writable) {
    --guards_;
    if (writable && --writable_ == 0) copies_.reset();
  }
  bool any() const { return guards_ > 0; }
  bool any_writable() const { return writable_ > 0; }
  int64_t writable_begun() const { return writable_begun_; }

  /// The label of the latest guard that began with this parameter and that backward has passed.
  std::string trained_guard;

  /// Notes an attempt to write under a read-only guard, so that the guard can tell the other ranks.
  void note_refused_write() { write_refused_ = true; }
  bool has_refused_write() const { return write_refused_; }
  /// Whether such an attempt has been made since the last call.
  bool take_refused_write() { return std::exchange(write_refused_, false); }

  /// Notes that `source` is being copied into `view` of a parameter with `numel` elements.
  void note_copy(const at::Tensor& view, const at::Tensor& source, int64_t numel) {
    if (!source.is_floating_point() || source.element_size() <= view.element_size()) return;
    const PlainTensors plain;
    if (!copies_.defined()) copies_ = at::full({numel}, NAN, at::kFloat);
    copies_.as_strided(view.sizes(), view.strides(), view.storage_offset()).copy_(source);
  }
  /// What those copies would have written without rounding, as an fp32 vector of all elements with
  /// NaN for the others. Undefined if no copy was rounded. The end of the last writable guard
  /// clears it.
  const at::Tensor& copies() const { return copies_; }
  /// Returns and clears them, after a write that no guard has held.
  at::Tensor take_copies() { return std::exchange(copies_, {}); }

 private:
  int guards_ = 0;
  int writable_ = 0;
  int64_t writable_begun_ = 0;
  bool write_refused_ = false;
  at::Tensor copies_;
};

}  // namespace zeroshard
