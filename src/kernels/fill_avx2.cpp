#include <immintrin.h>

#include "kernels/fill_tiles.h"

namespace zeroshard {
namespace {

struct Avx2Lanes {
  using Bits = uint32_t __attribute__((vector_size(32)));
  using Real = float __attribute__((vector_size(32)));

  static void multiply(Bits x, uint32_t factor, Bits& high, Bits& low) {
    const __m256i wide = _mm256_set1_epi64x(factor);
    const __m256i even = _mm256_mul_epu32(__m256i(x), wide);
    const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(__m256i(x), 32), wide);
    high = Bits(_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xAA));
    low = Bits(_mm256_blend_epi32(even, _mm256_slli_epi64(odd, 32), 0xAA));
  }
  static Real to_real(Bits x) { return _mm256_cvtepi32_ps(__m256i(x)); }
  static Real as_real(Bits x) { return Real(x); }
  static Bits as_bits(Real x) { return Bits(x); }
  static Real sqrt(Real x) { return _mm256_sqrt_ps(x); }
};

}  // namespace

void fill_tiles_avx2(const RandomFill& fill, int64_t first_tile, int64_t tiles, float* out) {
  fill_tiles<Avx2Lanes>(fill, first_tile, tiles, out);
}

}  // namespace zeroshard
