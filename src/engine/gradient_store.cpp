#include "engine/gradient_store.h"

namespace zeroshard {

void accumulate(at::Tensor& sum, at::ScalarType dtype, const at::Tensor& term) {
  sum = sum.to(dtype);
  sum = sum.storage().use_count() == 1 ? sum.add_(term) : sum + term.to(dtype);
}

void GradientStore::provide(ParameterState& slot, at::ScalarType dtype) const {
  if (slot.gradient.defined()) return;
  slot.gradient = (offloaded_ ? allocate_pinned : allocate)(slot.page->partition.chunk, dtype,
                                                            groups_.device());
}

at::Tensor GradientStore::claim(ParameterState& slot, at::ScalarType dtype) {
  if (slot.has_gradient || offloaded_ || dtype != slot.master_dtype) return {};
  provide(slot, dtype);
  slot.has_gradient = true;
  return slot.gradient;
}

void GradientStore::add(ParameterState& slot, const at::Tensor& piece, bool disposable) {
  if (piece.is_same(slot.gradient)) return;
  if (offloaded_) {
    download(slot, piece);
  } else if (slot.has_gradient) {
    accumulate(slot.gradient, slot.master_dtype, piece);
  } else if (disposable) {
    slot.gradient = piece;
  } else {
    provide(slot, slot.master_dtype);
    slot.gradient.copy_(piece);
  }
  slot.has_gradient = true;
}

void GradientStore::download(ParameterState& slot, const at::Tensor& piece) {
  // With nothing to add to it, a 16-bit gradient is rounded only once by staying so. A config that
  // asks for a wider reduction keeps the wider sum.
  const at::ScalarType dtype = slot.page->dtype();
  const bool narrow = !accumulates_ && (piece.scalar_type() == dtype || !reduce_dtype_);
  provide(slot, narrow ? dtype : slot.master_dtype);
  if (slot.has_gradient && slot.gradient.scalar_type() != slot.master_dtype) {
    finish();
    const at::Tensor earlier = std::exchange(slot.gradient, {});
    provide(slot, slot.master_dtype);
    slot.gradient.copy_(earlier);
  }
  Download next{.source = piece.to(slot.gradient.scalar_type()), .slot = &slot};
  if (slot.has_gradient) {
    next.staging = allocate_pinned(piece.numel(), slot.master_dtype, groups_.device());
  }
  next.fence = groups_.copies.run([&] {
    (slot.has_gradient ? next.staging : slot.gradient).copy_(next.source, /*non_blocking=*/true);
  });
  downloads_.push_back(std::move(next));
  // Enough to keep the link busy, without holding many gradients on the device.
  finish_downloads(8);
}

void GradientStore::finish_downloads(size_t left) {
  for (; downloads_.size() > left; downloads_.pop_front()) {
    const Download& oldest = downloads_.front();
    oldest.fence.block_host();
    if (oldest.staging.defined()) oldest.slot->gradient.add_(oldest.staging);
  }
}

}  // namespace zeroshard
