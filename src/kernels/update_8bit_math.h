#pragma once

// The CPU and CUDA share this code, which is Adam with moments of 8 bits. The weight is updated
// from moments in fp32, which are encoded only afterwards. Encoding needs the new scales of the
// whole block, so the update has two passes: `next_moments`, and then `finish_element`.

#include "kernels/encoding_math.h"
#include "kernels/mix.h"
#include "kernels/update_math.h"

namespace zeroshard {

/// The two moments of an element, or the two scales of a block.
struct MomentPair {
  float first;
  float second;
};

/// One block of `kMomentBlock` elements of an update.
struct MomentBlock {
  ZEROSHARD_INLINE MomentBlock(const UpdateItem& data, int64_t index)
      : start(index * kMomentBlock),
        first(static_cast<uint8_t*>(data.first) + index * kMomentUnitBytes + 4),
        second(static_cast<uint8_t*>(data.second) + index * kMomentUnitBytes + 4) {}

  ZEROSHARD_INLINE MomentPair scales() const { return {scale_of(first), scale_of(second)}; }
  ZEROSHARD_INLINE void set_scales(MomentPair given) const {
    scale_of(first) = given.first;
    scale_of(second) = given.second;
  }
  static ZEROSHARD_INLINE float& scale_of(uint8_t* codes) {
    return *reinterpret_cast<float*>(codes - 4);
  }

  int64_t start;   // The index of the block's first element.
  uint8_t* first;  // The codes of the first moment.
  uint8_t* second;
};

/// The new moments of element `j` of a block whose old scales are `scales`.
template <typename Weight, typename Gradient>
ZEROSHARD_INLINE MomentPair next_moments(const UpdateItem& data, const MomentBlock& block, int j,
                                         MomentPair scales) {
  using Kind = Encoding::Kind;
  const int64_t i = block.start + j;
  const auto gradient = static_cast<float>(
      gradient_at<Gradient>(data, i, widen(static_cast<const Weight*>(data.weight)[i])));
  return {next_first(data.rule, decode_value<Kind::kFirstMoment>(block.first[j], scales.first),
                     gradient),
          next_second(data.rule, decode_value<Kind::kSecondMoment>(block.second[j], scales.second),
                      gradient)};
}

/// Updates the weight, and encodes the moments for the block's new `scales`.
template <typename Weight, typename Rounded>
ZEROSHARD_INLINE void finish_element(const UpdateItem& data, const MomentBlock& block, int j,
                                     MomentPair moments, MomentPair scales) {
  using Kind = Encoding::Kind;
  const int64_t i = block.start + j;
  const float change = adam_change(data.rule, moments.first, moments.second);
  store_weight<Weight, Rounded, RealOf<Weight>>(
      data, i, widen(static_cast<const Weight*>(data.weight)[i]), change);
  // A step changes the second moment by far less than the distance between two codes. Rounding to
  // the nearest code would undo every such change, so the rounding is random.
  const uint32_t noise = mix_bits(data.rule.noise + static_cast<uint32_t>(i));
  block.second[j] = encode_value<Kind::kSecondMoment>(
      moments.second, scales.second, static_cast<float>(static_cast<int>(noise & 0xFFFFU)) / 65536);
  // The codes are coarse for an element that is much smaller than the others of its block, and two
  // moments that were rounded apart would make its next steps huge. So the first moment is scaled
  // to give the same step beside the rounded second one, and is not rounded up past a full step.
  const float root = std::sqrt(decode_value<Kind::kSecondMoment>(block.second[j], scales.second));
  const float divisor = root * static_cast<float>(data.rule.second_correction) +
                        static_cast<float>(data.rule.epsilon);
  // The block's largest must get the top code, so that the moments survive a checkpoint unchanged.
  const float first = std::fabs(moments.first) == scales.first ? moments.first : change * divisor;
  const uint8_t code = encode_value<Kind::kFirstMoment>(
      first, scales.first, static_cast<float>(static_cast<int>(noise >> 16)) / 65536);
  const float kept = std::fabs(decode_value<Kind::kFirstMoment>(code, scales.first));
  const int excess = kept > std::fabs(first) && kept > data.rule.full_step * divisor ? 1 : 0;
  block.first[j] = static_cast<uint8_t>(first < 0 ? code + excess : code - excess);
}

}  // namespace zeroshard
