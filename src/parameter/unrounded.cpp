// The methods of ShardedParameter that carry fp32 values past a 16-bit shard to the master weights.

#include <ATen/ATen.h>

#include "base/plain_tensors.h"
#include "device/swap_file.h"
#include "parameter/sharded_parameter.h"

namespace zeroshard {

bool ShardedParameter::keeps_unrounded() const {
  // A frozen parameter usually gets no master weights, and the extra copy would triple its memory.
  const at::Tensor tensor = storage_.main_tensor();
  return at::isReducedFloatingType(dtype()) && spec_.expects_masters && !spec_.encoding &&
         (spec_.has_frozen_master || (tensor.defined() && tensor.requires_grad()));
}

LocalVector ShardedParameter::run_unrounded(at::Device device) {
  LocalVector values = spec_.swap ? spec_.swap->allocate(range().size(), at::kFloat, device)
                                  : allocate(range().size(), at::kFloat, device);
  values.for_each_piece(Direction::kWrite, [&](const at::Tensor& piece, Range part) {
    if (shard_.defined() && !recipe_.is_one_write()) {
      recipe_.apply(piece.copy_(unrounded(part)), range().begin + part.begin);
    } else {
      recipe_.evaluate(piece, range().begin + part.begin);
    }
  });
  unrounded_ = spec_.swap ? values : values.tensor().cpu();
  return values;
}

at::Tensor ShardedParameter::unrounded(Range part, const at::Tensor& earlier) const {
  const PlainTensors plain;
  const at::Tensor rounded =
      shard()[part].load().to(earlier.defined() ? earlier.device() : at::kCPU);
  at::Tensor values = rounded.to(at::kFloat);
  for (const at::Tensor& candidate :
       {earlier, unrounded_.defined() ? unrounded_[part].load() : at::Tensor()}) {
    if (!candidate.defined()) continue;
    const at::Tensor placed = candidate.to(rounded.device());
    values = at::where(placed.to(dtype()) == rounded, placed, values);
  }
  return values;
}

void ShardedParameter::offer_unrounded(const at::Tensor& values) {
  const at::Tensor offered = values.cpu();
  const at::Tensor fits = offered.to(dtype()) == shard().load().cpu();
  unrounded_ =
      at::where(fits, offered, unrounded_.defined() ? unrounded_.load() : at::full({}, NAN));
}

void ShardedParameter::note_guarded_copy(const at::Tensor& view, const at::Tensor& source) {
  if (!keeps_unrounded() || !source.is_floating_point() ||
      source.element_size() <= view.element_size())
    return;
  const PlainTensors plain;
  if (!guarded_copies_.defined()) guarded_copies_ = at::full({numel()}, NAN, at::kFloat);
  guarded_copies_.as_strided(view.sizes(), view.strides(), view.storage_offset()).copy_(source);
}

}  // namespace zeroshard
