#include "parameter/shard_store.h"

#include <ATen/ATen.h>

#include "base/plain_tensors.h"
#include "device/swap_file.h"
#include "kernels/encoding.h"
#include "kernels/pinned.h"
#include "parameter/encoded_vector.h"

namespace zeroshard {
namespace {

/// The checksum of `values`, which are the elements `part` of this rank's shard.
uint64_t checksum_of_part(const ShardLayout& layout, at::ScalarType dtype, const at::Tensor& values,
                          Range part) {
  // An fp16 parameter has the same checksum whether or not its values have been rounded yet.
  const at::Tensor floats =
      values.to(at::kCPU, dtype == at::kHalf ? dtype : at::kFloat).to(at::kFloat);
  const int64_t first = layout.range().begin + part.begin;
  uint64_t sum = 0;
  int64_t done = 0;
  layout.slice().for_each_run({first, first + part.size()}, [&](Range run) {
    sum += additive_checksum(floats.narrow(0, done, run.size()), run.begin);
    done += run.size();
  });
  return sum;
}

}  // namespace

ShardStore::ShardStore(ShardingSpec spec, Shape shape, at::ScalarType dtype)
    : spec_(std::move(spec)), layout_(ShardLayout::of(spec_, std::move(shape))), dtype_(dtype) {}

bool ShardStore::try_spec(const ShardingSpec& spec) {
  const bool fits = spec.groups == spec_.groups && spec.dtype.value_or(dtype_) == dtype_ &&
                    spec.offloaded == spec_.offloaded && spec.swap == spec_.swap &&
                    spec.encoding == spec_.encoding && spec.split == spec_.split;
  ShardLayout layout = ShardLayout::of(spec, layout_.shape);
  if (!fits || layout.common_chunk() != layout_.common_chunk()) return false;
  spec_ = spec;
  layout_ = std::move(layout);
  return true;
}

int64_t ShardStore::bytes() const {
  const int64_t chunk = layout_.partition.chunk;
  return spec_.encoding ? spec_.encoding->bytes_for(chunk)
                        : chunk * static_cast<int64_t>(at::elementSize(dtype_));
}

LocalVector ShardStore::allocate() const {
  const auto& encoding = spec_.encoding;
  const int64_t count = encoding ? bytes() : layout_.partition.chunk;
  const at::ScalarType stored = encoding ? at::kByte : dtype_;
  if (spec_.swap) return spec_.swap->allocate(count, stored, spec_.groups->device());
  at::Tensor padded = (spec_.offloaded ? allocate_lasting_pinned : zeroshard::allocate)(
      count, stored, spec_.groups->device());
  slice(padded,
        {encoding ? encoding->bytes_for(layout_.range().size()) : layout_.range().size(), count})
      .zero_();
  return padded;
}

LocalVector ShardStore::values_in(const LocalVector& padded) const {
  if (!spec_.encoding) return padded[{0, layout_.range().size()}];
  // The values before their encoding can be seen only while they are being written. Every write
  // covers the whole shard, from its start.
  return decoded_view(
      *spec_.encoding, padded, layout_.range().size(),
      [sum = checksum_, layout = layout_, dtype = dtype_](const at::Tensor& values, Range part) {
        *sum = (part.begin == 0 ? 0 : *sum) + checksum_of_part(layout, dtype, values, part);
      });
}

void ShardStore::forget_checksum() {
  if (!spec_.encoding) checksum_.reset();
}

uint64_t ShardStore::checksum_of(const LocalVector& vector) const {
  const PlainTensors plain;
  constexpr int64_t kMostConverted = int64_t{1} << 21;
  uint64_t sum = 0;
  vector.for_each_piece(Direction::kRead, [&](const at::Tensor& piece, Range part) {
    for (const at::Tensor& values : piece.split(kMostConverted)) {
      sum += checksum_of_part(layout_, dtype_, values, {part.begin, part.begin + values.numel()});
      part.begin += values.numel();
    }
  });
  return sum;
}

}  // namespace zeroshard
