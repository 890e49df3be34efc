#include "engine/gradient_store.h"

#include "kernels/convert.h"
#include "kernels/pinned.h"
#include "kernels/squares.h"

namespace zeroshard {

void accumulate(at::Tensor& sum, at::ScalarType dtype, const at::Tensor& term) {
  sum = sum.to(dtype);
  sum = sum.storage().use_count() == 1 ? sum.add_(term) : sum + term.to(dtype);
}

at::ScalarType GradientStore::first_dtype(const ParameterState& state, at::ScalarType dtype) const {
  // Without accumulation, a 16-bit sum stays in 16 bits. An fp32 sum for host memory is rounded to
  // 16 bits too, which halves the copy, unless the config has asked for the wider reduction.
  const at::ScalarType own = state.sharded->dtype();
  const bool narrow = dtype == own || (offloaded() && !swap_ && !plan_.communication.reduce_dtype);
  return plan_.accumulation == 1 && narrow ? own : plan_.master_dtype(own);
}

void GradientStore::provide_buffer(ParameterState& state, at::ScalarType dtype,
                                   bool lasting) const {
  LocalVector& reduced = state.gradient.reduced;
  // If the program adds up several passes unannounced, an offloaded buffer widens once and stays
  // so.
  const bool has_widened = offloaded() && reduced.defined() && at::isReducedFloatingType(dtype);
  if (has_widened || (reduced.defined() && reduced.dtype() == dtype)) return;
  const int64_t chunk = state.sharded->layout().partition.chunk;
  const at::Device device = state.sharded->device();
  // A buffer that does not last comes from malloc, which can reuse the memory of the activations.
  reduced = swap_         ? swap_->allocate(chunk, dtype, device)
            : offloaded() ? allocate_lasting_pinned(chunk, dtype, device)
            : lasting     ? allocate(chunk, dtype, device)
                          : at::empty({chunk}, at::TensorOptions(dtype).device(device));
}

at::Tensor GradientStore::claim(ParameterState& state, at::ScalarType dtype, bool lasting) const {
  GradientState& gradient = state.gradient;
  if (gradient.has_reduced || offloaded() || dtype != first_dtype(state, dtype)) return {};
  provide_buffer(state, dtype, lasting);
  gradient.has_reduced = true;
  return gradient.reduced.tensor();
}

std::optional<GradientStore::Arrival> GradientStore::expect(ParameterState& state,
                                                            const at::Tensor& piece,
                                                            bool lasting) const {
  GradientState& gradient = state.gradient;
  if (std::exchange(gradient.has_reduced, true)) {
    Arrival arrival{&state, piece, gradient.reduced.tensor()};
    if (const LocalVector& sum = gradient.reduced; sum.is_on_disk()) {
      arrival.earlier = sum.backing()->staging(sum.numel(), sum.dtype());
      arrival.reading = sum.start_read(arrival.earlier);
    }
    provide_buffer(state, plan_.master_dtype(state.sharded->dtype()), lasting);
    return arrival;
  }
  const at::ScalarType dtype = first_dtype(state, piece.scalar_type());
  // An unsharded sum is the full gradient, and a copy in any dtype would double that memory.
  const bool is_whole = state.sharded->groups().shard.size() == 1;
  if (!offloaded() && (is_whole || dtype == piece.scalar_type())) {
    gradient.reduced = piece;
    return std::nullopt;
  }
  provide_buffer(state, dtype, lasting);
  return Arrival{&state, piece};
}

// An offloaded gradient is added up on the device: its earlier sum is uploaded, and the new sum is
// downloaded. Adding on the host would make the host wait for the GPU in the middle of backward.
void GradientStore::store(const std::vector<Arrival>& arrivals) const {
  std::vector<at::Tensor> sums;
  std::vector<Conversion> conversions;
  for (const auto& [state, piece, earlier, reading] : arrivals) {
    at::Tensor& sum = sums.emplace_back(state->gradient.reduced.tensor());
    if (const at::ScalarType dtype = state->gradient.reduced.dtype(); offloaded()) {
      const bool is_ready = !earlier.defined() && piece.scalar_type() == dtype;
      sum = is_ready ? piece : state->sharded->groups().pool->take(piece.numel(), dtype);
    }
    reading.wait();
    if (earlier.defined() && !earlier.is_same(sum)) sum.copy_(earlier, /*non_blocking=*/true);
    if (!piece.is_same(sum)) conversions.push_back({sum, piece, /*adds=*/earlier.defined()});
  }
  convert_all(conversions);
  if (!offloaded() || arrivals.empty()) return;
  const std::vector<at::Tensor> squares = partial_squares(sums);
  for (size_t i = 0; i < arrivals.size(); ++i) {
    GradientState& gradient = arrivals[i].state->gradient;
    gradient.squares = squares[i];
    if (swap_) {
      gradient.reduced.start_write(sums[i]);
    } else {
      gradient.reduced.tensor().copy_(sums[i], /*non_blocking=*/true);
    }
  }
}

void GradientStore::add_unreduced(ParameterState& state) const {
  GradientState& gradient = state.gradient;
  const at::Tensor piece = std::exchange(gradient.unreduced, {});
  if (!piece.defined()) return;
  if (std::exchange(gradient.has_reduced, true)) {
    at::Tensor sum = std::exchange(gradient.reduced, {}).tensor();
    accumulate(sum, plan_.master_dtype(state.sharded->dtype()), piece);
    gradient.reduced = sum;
  } else {
    gradient.reduced = piece;
  }
}

}  // namespace zeroshard
