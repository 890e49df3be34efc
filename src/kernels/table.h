#pragma once

// A multi-tensor kernel works on any number of vectors in one launch. It finds them in a table in
// device memory. Each vector is cut into tiles, and each thread block takes one tile.

#include <cstdint>

namespace zeroshard {

inline constexpr int64_t kTableTile = 1 << 14;

/// `Item` describes one vector, and has the vector's length in its member `count`.
template <typename Item>
struct Table {
  struct Row {
    int64_t first_tile;  // The number of tiles in all earlier rows.
    Item item;
  };

  const Row* rows = nullptr;
  int64_t row_count = 0;
  int64_t tiles = 0;
};

/// A vector whose squares are to be added up.
struct SquaresItem {
  int64_t count;
  const void* values;
};

/// The raw form of a `Conversion`.
struct ConversionItem {
  int64_t count;
  int64_t given;  // The length of `from`.
  const void* from;
  void* to;
  bool adds;
};

}  // namespace zeroshard
