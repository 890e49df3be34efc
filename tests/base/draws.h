#pragma once

#include <random>

#include "base/ranges.h"
#include "support/common.h"

namespace zeroshard::test {

struct Draws {
  int64_t operator()(int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(random);
  }
  Shape shape(int64_t smallest) {
    Shape sizes((*this)(0, 4));
    for (int64_t& size : sizes) size = (*this)(smallest, 7);
    return sizes;
  }
  std::mt19937 random{7};
};

}  // namespace zeroshard::test
