#include "parameter/unrounded.h"

#include <ATen/ATen.h>

#include "base/plain_tensors.h"
#include "device/swap_file.h"

namespace zeroshard {

at::Tensor UnroundedValues::read(const LocalVector& shard, Range part,
                                 const at::Tensor& earlier) const {
  const PlainTensors plain;
  const at::Tensor rounded = shard[part].load().to(earlier.defined() ? earlier.device() : at::kCPU);
  at::Tensor values = rounded.to(at::kFloat);
  for (const at::Tensor& candidate : {earlier, exist() ? values_[part].load() : at::Tensor()}) {
    if (!candidate.defined()) continue;
    const at::Tensor placed = candidate.to(rounded.device());
    values = at::where(placed.to(shard.dtype()) == rounded, placed, values);
  }
  return values;
}

LocalVector UnroundedValues::run(const Recipe& recipe, const ShardStore& store, at::Device device) {
  const Range range = store.layout().range();
  const std::shared_ptr<SwapFile>& swap = store.spec().swap;
  LocalVector values = swap ? swap->allocate(range.size(), at::kFloat, device)
                            : allocate(range.size(), at::kFloat, device);
  values.for_each_piece(Direction::kWrite, [&](const at::Tensor& piece, Range part) {
    if (store.padded().defined() && !recipe.is_one_write()) {
      piece.copy_(read(store.values_in(store.padded()), part));
      recipe.apply(piece, range.begin + part.begin);
    } else {
      recipe.evaluate(piece, range.begin + part.begin);
    }
  });
  values_ = swap ? values : values.tensor().cpu();
  return values;
}

void UnroundedValues::offer(const LocalVector& shard, const at::Tensor& values) {
  const at::Tensor offered = values.cpu();
  const at::Tensor fits = offered.to(shard.dtype()) == shard.load().cpu();
  values_ = at::where(fits, offered, exist() ? values_.load() : at::full({}, NAN));
}

}  // namespace zeroshard
