#pragma once

// This header is compiled once for each instruction set. Every function defined here is a template
// on the including file's own Lanes type, so the linker cannot substitute a copy compiled for AVX
// into portable code.

#include <cstring>

#include "kernels/philox.h"

namespace zeroshard {

/// Writes `tiles` whole tiles of the fill's sequence to `out`. philox.h defines the tile layout.
using FillTiles = void (*)(const RandomFill& fill, int64_t first_tile, int64_t tiles, float* out);

void fill_tiles_portable(const RandomFill& fill, int64_t first_tile, int64_t tiles, float* out);
void fill_tiles_avx2(const RandomFill& fill, int64_t first_tile, int64_t tiles, float* out);
void fill_tiles_avx512(const RandomFill& fill, int64_t first_tile, int64_t tiles, float* out);

template <typename Lanes>
void fill_tiles(const RandomFill fill, int64_t first_tile, int64_t tiles, float* out) {
  using Generator = Philox<Lanes>;
  using Bits = typename Lanes::Bits;
  using Words = typename Generator::template Four<Bits>;
  constexpr int kWidth = sizeof(Bits) / sizeof(float);
  // As many vectors of counters as fit in the registers, of which AVX-512 has twice as many.
  constexpr int kTogether = kWidth == 16 ? 4 : 2;
  // Generate the random words for a batch of tiles in one loop, and convert them to floats in a
  // second. The processor overlaps the iterations of two short loops better than those of one long
  // dependency chain.
  constexpr int64_t kBatchTiles = 8;
  constexpr uint32_t kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Bits lane;
  std::memcpy(&lane, kLaneNumbers, sizeof lane);

  Words words[kBatchTiles * kTileCounters / kWidth];
  for (int64_t tile = 0; tile < tiles; tile += kBatchTiles) {
    const int64_t counters =
        (tiles - tile < kBatchTiles ? tiles - tile : kBatchTiles) * kTileCounters;
    for (int64_t c = 0; c < counters; c += int64_t{kTogether} * kWidth) {
      Words together[kTogether];
      for (int64_t i = 0; i < kTogether; ++i)
        together[i] =
            Generator::counter_at((first_tile + tile) * kTileCounters + c + i * kWidth, lane);
      Generator::template scramble<kTogether>(together, fill.key);
      for (int i = 0; i < kTogether; ++i) words[c / kWidth + i] = together[i];
    }
    for (int64_t c = 0; c < counters; c += kWidth) {
      const auto values = Generator::values(fill, words[c / kWidth]);
      float* target = out + (tile + c / kTileCounters) * kTileElements + c % kTileCounters;
      std::memcpy(target, &values.a, sizeof(Bits));
      std::memcpy(target + kTileCounters, &values.b, sizeof(Bits));
      std::memcpy(target + kTileElements / 2, &values.c, sizeof(Bits));
      std::memcpy(target + kTileElements - kTileCounters, &values.d, sizeof(Bits));
    }
  }
}

}  // namespace zeroshard
