#include "parameter/encoded_vector.h"

#include <ATen/ATen.h>

#include "device/memory.h"
#include "kernels/encoding.h"

namespace zeroshard {
namespace {

class Decoded final : public LocalVector::Backing {
 public:
  Decoded(const Encoding& encoding, LocalVector bytes, LocalVector::Visit before_write)
      : encoding_(encoding), bytes_(std::move(bytes)), before_write_(std::move(before_write)) {}

  Transfer read(const at::Tensor& out, int64_t first) override {
    const int64_t skipped = first % granule();
    const at::Tensor values = skipped == 0 ? out : staging(skipped + out.numel(), at::kFloat);
    decode(encoding_, units_of(values, first - skipped).load().cpu(), values);
    if (skipped > 0) out.copy_(values.narrow(0, skipped, out.numel()));
    return {};
  }

  Transfer write(const at::Tensor& values, int64_t first) override {
    if (before_write_) before_write_(values, {first, first + values.numel()});
    const LocalVector units = units_of(values, first);
    const bool is_in_place = units.tensor().defined() && units.tensor().is_cpu();
    const at::Tensor encoded = is_in_place ? units.tensor() : staging(units.numel(), at::kByte);
    encode(encoding_, values, encoded);
    units.copy_from(encoded);
    return {};
  }

  int64_t granule() const override { return encoding_.unit(); }
  bool is_on_disk() const override { return bytes_.is_on_disk(); }

 private:
  LocalVector units_of(const at::Tensor& values, int64_t first) const {
    return bytes_[{encoding_.bytes_for(first), encoding_.bytes_for(first + values.numel())}];
  }

  Encoding encoding_;
  LocalVector bytes_;
  LocalVector::Visit before_write_;
};

}  // namespace

LocalVector decoded_view(const Encoding& encoding, LocalVector bytes, int64_t numel,
                         LocalVector::Visit before_write) {
  return {std::make_shared<Decoded>(encoding, std::move(bytes), std::move(before_write)), numel,
          at::kFloat};
}

}  // namespace zeroshard
