#include "kernels/fill_tiles.h"
#include "kernels/scalar_lanes.h"

namespace zeroshard {

void fill_tiles_portable(const RandomFill& fill, int64_t first_tile, int64_t tiles, float* out) {
  fill_tiles<ScalarLanes>(fill, first_tile, tiles, out);
}

}  // namespace zeroshard
