#pragma once

#include <deque>
#include <span>

#include <c10/util/SmallVector.h>

#include "device/local_vector.h"

namespace zeroshard {

/// Runs element-wise work on vectors that need not fit in memory. The stream cuts the vectors into
/// pieces. While it works on one piece, the next pieces are being read, even if they belong to the
/// next call of `add`, and the earlier ones are being written.
class PieceStream {
 public:
  struct Operand {
    LocalVector vector;  // May be undefined, and its pieces are then undefined too.
    Direction direction;
    // The vector has `entries` elements for each `per` elements of the work, as encoded values do.
    int64_t entries = 1;
    int64_t per = 1;
  };
  using Operands = c10::SmallVector<Operand, 5>;
  using Pieces = std::span<const at::Tensor>;
  /// Receives one piece of each operand, and the elements of the work that those pieces hold.
  using Work = std::function<void(Pieces pieces, Range range)>;

  /// How many pieces of each vector are being read while the stream works on one.
  static constexpr size_t kAhead = 3;

  /// Adds work on `numel` elements. If all operands are tensors, and no longer than `longest`,
  /// `work` runs at once, on the whole tensors. Otherwise the last pieces wait for a later `add`,
  /// or for `finish`.
  void add(const Operands& operands, int64_t numel, const Work& work, int64_t longest = INT64_MAX);
  /// Does the work that is left. Writes may still be under way afterwards.
  void finish();

 private:
  struct Step {
    Operands operands;
    Range range;
    Work work;
    c10::SmallVector<at::Tensor, 5> pieces;
    c10::SmallVector<Transfer, 5> reads;
  };

  void begin_step(const Operands& operands, Range range, const Work& work);
  void end_step();

  std::deque<Step> steps_;
};

}  // namespace zeroshard
