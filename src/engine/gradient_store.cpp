#include "engine/gradient_store.h"

namespace zeroshard {

void accumulate(at::Tensor& sum, at::ScalarType dtype, const at::Tensor& term) {
  sum = sum.to(dtype);
  sum = sum.storage().use_count() == 1 ? sum.add_(term) : sum + term.to(dtype);
}

void GradientStore::allocate_if_missing(ParameterState& state, at::ScalarType dtype) const {
  if (state.gradient.reduced.defined()) return;
  state.gradient.reduced = (offloaded() ? allocate_pinned : allocate)(
      state.sharded->layout().partition.chunk, dtype, state.sharded->device());
}

at::Tensor GradientStore::claim(ParameterState& state, at::ScalarType dtype) {
  GradientState& gradient = state.gradient;
  if (gradient.has_reduced || offloaded() || dtype != plan_.master_dtype(state.sharded->dtype()))
    return {};
  allocate_if_missing(state, dtype);
  gradient.has_reduced = true;
  return gradient.reduced;
}

void GradientStore::add(ParameterState& state, const at::Tensor& piece, bool disposable) {
  GradientState& gradient = state.gradient;
  if (piece.is_same(gradient.reduced)) return;  // The reduction wrote into a claimed buffer.
  const at::ScalarType master_dtype = plan_.master_dtype(state.sharded->dtype());
  if (offloaded()) {
    download(state, piece);
  } else if (gradient.has_reduced) {
    accumulate(gradient.reduced, master_dtype, piece);
  } else if (disposable) {
    gradient.reduced = piece;
  } else {
    allocate_if_missing(state, master_dtype);
    gradient.reduced.copy_(piece);
  }
  gradient.has_reduced = true;
}

void GradientStore::download(ParameterState& state, const at::Tensor& piece) {
  GradientState& gradient = state.gradient;
  const at::ScalarType dtype = state.sharded->dtype();
  const at::ScalarType master_dtype = plan_.master_dtype(dtype);
  // Without accumulation, the gradient is kept in the parameter's own dtype, which halves the copy
  // for 16 bits and rounds only once. If the config asks for a wider reduction, the wider sum is
  // kept.
  const bool narrow = plan_.accumulation == 1 &&
                      (piece.scalar_type() == dtype || !plan_.communication.reduce_dtype);
  allocate_if_missing(state, narrow ? dtype : master_dtype);
  // A second piece has come after all, as after two backward passes. Widen the first before adding.
  if (gradient.has_reduced && gradient.reduced.scalar_type() != master_dtype) {
    finish();
    const at::Tensor earlier = std::exchange(gradient.reduced, {});
    allocate_if_missing(state, master_dtype);
    gradient.reduced.copy_(earlier);
  }
  Download next{.source = piece.to(gradient.reduced.scalar_type()), .gradient = &gradient};
  if (gradient.has_reduced)
    next.staging = allocate_pinned(piece.numel(), master_dtype, state.sharded->device());
  next.fence = state.sharded->groups().copies.run([&] {
    (gradient.has_reduced ? next.staging : gradient.reduced)
        .copy_(next.source, /*non_blocking=*/true);
  });
  downloads_.push_back(std::move(next));
  // This many copies in flight keep the link busy, and hold few gradients on the device.
  finish_downloads(8);
}

void GradientStore::finish_downloads(size_t left) {
  for (; downloads_.size() > left; downloads_.pop_front()) {
    const Download& oldest = downloads_.front();
    oldest.fence.block_host();
    if (oldest.staging.defined()) oldest.gradient->reduced.add_(oldest.staging);
  }
}

}  // namespace zeroshard
