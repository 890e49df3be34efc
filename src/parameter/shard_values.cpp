// The methods of ShardedParameter that know where a shard is kept, and in which format.

#include <ATen/ATen.h>

#include "base/plain_tensors.h"
#include "device/swap_file.h"
#include "kernels/encoding.h"
#include "kernels/pinned.h"
#include "parameter/encoded_vector.h"
#include "parameter/sharded_parameter.h"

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

int64_t ShardedParameter::shard_bytes() const {
  const int64_t chunk = layout_.partition.chunk;
  return spec_.encoding ? spec_.encoding->bytes_for(chunk)
                        : chunk * static_cast<int64_t>(at::elementSize(dtype()));
}

LocalVector ShardedParameter::allocate_shard() const {
  const auto& encoding = spec_.encoding;
  const int64_t count = encoding ? shard_bytes() : layout_.partition.chunk;
  const at::ScalarType stored = encoding ? at::kByte : dtype();
  if (spec_.swap) return spec_.swap->allocate(count, stored, device());
  at::Tensor padded =
      (spec_.offloaded ? allocate_lasting_pinned : allocate_promptly)(count, stored, device());
  slice(padded, {encoding ? encoding->bytes_for(range().size()) : range().size(), count}).zero_();
  return padded;
}

LocalVector ShardedParameter::values_in(const LocalVector& padded) const {
  if (!spec_.encoding) return padded[{0, range().size()}];
  // The values before their encoding can be seen only while they are being written. Every write
  // covers the whole shard, from its start.
  return decoded_view(
      *spec_.encoding, padded, range().size(),
      [sum = checksum_, layout = layout_, dtype = dtype()](const at::Tensor& values, Range part) {
        *sum = (part.begin == 0 ? 0 : *sum) + checksum_of_part(layout, dtype, values, part);
      });
}

LocalVector ShardedParameter::shard() const {
  if (shard_.defined()) return values_in(shard_);
  require("read", agreed_, "not yet compared between the ranks");
  return LocalVector::computed(
      range().size(), dtype(),
      [recipe = recipe_, begin = range().begin](const at::Tensor& out, int64_t first) {
        recipe.evaluate(out, begin + first);
      });
}

uint64_t ShardedParameter::checksum() {
  if (!checksum_) set_checksum(checksum_of(shard()));
  return *checksum_;
}

uint64_t ShardedParameter::checksum_of(const LocalVector& vector) const {
  const PlainTensors plain;
  constexpr int64_t kMostConverted = int64_t{1} << 21;
  uint64_t sum = 0;
  vector.for_each_piece(Direction::kRead, [&](const at::Tensor& piece, Range part) {
    for (const at::Tensor& values : piece.split(kMostConverted)) {
      sum += checksum_of_part(layout_, dtype(), values, {part.begin, part.begin + values.numel()});
      part.begin += values.numel();
    }
  });
  return sum;
}

}  // namespace zeroshard
