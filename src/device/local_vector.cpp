#include "device/local_vector.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "device/memory.h"
#include "device/piece_stream.h"

namespace zeroshard {
namespace {

class Computed final : public LocalVector::Backing {
 public:
  explicit Computed(LocalVector::Read read) : read_(std::move(read)) {}

  Transfer read(const at::Tensor& out, int64_t first) override {
    read_(out, first);
    return {};
  }

 private:
  LocalVector::Read read_;
};

}  // namespace

Transfer LocalVector::Backing::write(const at::Tensor& /*values*/, int64_t /*first*/) {
  fail("a computed vector cannot be written. This is a bug in zeroshard: please report it.");
}

at::Tensor LocalVector::Backing::staging(int64_t numel, at::ScalarType dtype) const {
  return scratch_vector(numel, dtype, at::kCPU);
}

LocalVector LocalVector::computed(int64_t numel, at::ScalarType dtype, Read read) {
  return {std::make_shared<Computed>(std::move(read)), numel, dtype};
}

LocalVector LocalVector::operator[](Range part) const {
  if (!backing_) return slice(tensor_, part);
  LocalVector narrowed = *this;
  narrowed.range_ = {range_.begin + part.begin, range_.begin + part.end};
  return narrowed;
}

at::Tensor LocalVector::load() const {
  if (!backing_) return tensor_;
  const PlainTensors plain;
  at::Tensor values = allocate(numel(), dtype_, at::kCPU);
  PieceStream stream;
  stream.add({{*this, Direction::kRead}}, numel(), [&](PieceStream::Pieces pieces, Range range) {
    slice(values, range).copy_(pieces[0]);
  });
  stream.finish();
  return values;
}

void LocalVector::copy_from(const LocalVector& values) const {
  if (backing_ && backing_ == values.backing_ && range_ == values.range_) return;
  PieceStream stream;
  stream.add({{*this, Direction::kWrite}, {values, Direction::kRead}}, numel(),
             [](PieceStream::Pieces pieces, Range /*range*/) {
               if (pieces[0].data_ptr() != pieces[1].data_ptr()) pieces[0].copy_(pieces[1]);
             });
  stream.finish();
}

void LocalVector::for_each_piece(Direction direction, const Visit& visit) const {
  PieceStream stream;
  stream.add({{*this, direction}}, numel(),
             [&](PieceStream::Pieces pieces, Range range) { visit(pieces[0], range); });
  stream.finish();
}

void LocalVector::zero() const {
  for_each_piece(Direction::kWrite,
                 [](const at::Tensor& piece, Range /*range*/) { piece.zero_(); });
}

}  // namespace zeroshard
