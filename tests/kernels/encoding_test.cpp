#include "kernels/encoding.h"

#include "support/common.h"

namespace zeroshard::test {
namespace {

using EncodingKind = Encoding::Kind;

Tensor encoded(const Encoding& encoding, const Tensor& values) {
  Tensor bytes = torch::empty({encoding.bytes_for(values.numel())}, torch::kByte);
  encode(encoding, values, bytes);
  return bytes;
}

Tensor decoded(const Encoding& encoding, const Tensor& bytes, int64_t count,
               torch::ScalarType dtype = torch::kFloat) {
  const Tensor values = torch::empty({count}, bytes.options().dtype(dtype));
  decode(encoding, bytes, values);
  return values.cpu();
}

RANKS_TEST(Encoding, ProductsOfPublishedCodesAndAnyScaleAreKeptExactly, 1) {
  torch::manual_seed(0);
  const Tensor fp8 =
      torch::arange(127).to(torch::kByte).view(torch::kFloat8_e4m3fn).to(torch::kFloat);
  const Tensor fp4 = torch::tensor({0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F});
  for (const Encoding encoding :
       {Encoding{EncodingKind::kFp8, 128}, Encoding{EncodingKind::kFp8, 8},
        Encoding{EncodingKind::kFp4, 16}, Encoding{EncodingKind::kFp4, 32, 3}}) {
    const Tensor& levels = encoding.kind == EncodingKind::kFp8 ? fp8 : fp4;
    const Shape blocks{300, 1, encoding.stride};
    const Shape shape{300, encoding.block, encoding.stride};
    // Each block has its own highest code.
    const Tensor codes =
        (torch::rand(shape) * torch::rand(blocks) * levels.numel()).to(torch::kLong);
    const Tensor values =
        (levels.index({codes}) * torch::randn(shape).sign() * (torch::randn(blocks) * 5).exp())
            .flatten();
    EXPECT_TRUE(
        same(decoded(encoding, encoded(encoding, values).to(device()), values.numel()), values));
  }
}

RANKS_TEST(Encoding, DecodedValuesAreCloseAndEncodeToThemselves, 1) {
  const std::vector<std::pair<Encoding, double>> errors{
      {{EncodingKind::kNf4, 64}, 0.16},
      {{EncodingKind::kNf4, 64, 5}, 0.16},
      {{EncodingKind::kInt8, 37}, 0.004},
      {{EncodingKind::kFirstMoment, 256}, 0.008},
      {{EncodingKind::kSecondMoment, 256}, 0.008}};
  for (const auto& [encoding, error] : errors) {
    for (const int64_t count : {1, 63, 640, 70001}) {
      SCOPED_TRACE(text(static_cast<int>(encoding.kind), " ", count));
      Tensor values = data({count}, count).cpu().pow(3);
      if (encoding.kind == EncodingKind::kSecondMoment) values = values.square();
      values.slice(0, 256, 600).zero_();
      const Tensor bytes = encoded(encoding, values);
      const Tensor back = decoded(encoding, bytes, count);
      EXPECT_LE(((back - values).abs().max() / values.abs().max()).item<double>(), error);
      EXPECT_TRUE(same(decoded(encoding, encoded(encoding, back), count), back));
      if (encoding.kind == EncodingKind::kSecondMoment) {
        EXPECT_TRUE(same(back > 0, values > 0));
      } else if (encoding.kind != EncodingKind::kFirstMoment) {
        EXPECT_TRUE(same(decoded(encoding, bytes.to(device()), count, torch::kBFloat16),
                         back.to(torch::kBFloat16)));
      }
    }
  }
}

RANKS_TEST(Encoding, ANanIsNotHidden, 1) {
  for (const EncodingKind kind : {EncodingKind::kNf4, EncodingKind::kInt8}) {
    const Tensor values = torch::tensor({1.0F, NAN, 2.0F});
    EXPECT_TRUE(decoded({kind, 64}, encoded({kind, 64}, values), 3)[1].isnan().item<bool>());
  }
}

RANKS_TEST(Encoding, ChecksumsOfPartsAddUp, 1) {
  const Tensor values = data({1001}, 1).cpu();
  const uint64_t all = additive_checksum(values, 0);
  EXPECT_EQ(
      additive_checksum(values.slice(0, 0, 77), 0) + additive_checksum(values.slice(0, 77), 77),
      all);
  EXPECT_EQ(additive_checksum(values.to(torch::kBFloat16).to(torch::kFloat), 0), all);
  EXPECT_NE(additive_checksum(values.flip(0), 0), all);
}

}  // namespace
}  // namespace zeroshard::test
