#include <immintrin.h>

#include "kernels/fill_tiles.h"

namespace zeroshard {
namespace {

struct Avx512Lanes {
  using Bits = uint32_t __attribute__((vector_size(64)));
  using Real = float __attribute__((vector_size(64)));

  static void multiply(Bits x, uint32_t factor, Bits& high, Bits& low) {
    const __m512i wide = _mm512_set1_epi64(factor);
    const __m512i even = _mm512_mul_epu32(__m512i(x), wide);
    const __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64(__m512i(x), 32), wide);
    high = Bits(_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_CDAB));
    low = Bits(_mm512_mask_shuffle_epi32(even, 0xAAAA, odd, _MM_PERM_CDAB));
  }
  static Real to_real(Bits x) { return _mm512_cvtepi32_ps(__m512i(x)); }
  static Real as_real(Bits x) { return Real(x); }
  static Bits as_bits(Real x) { return Bits(x); }
  static Real sqrt(Real x) { return _mm512_sqrt_ps(x); }
};

}  // namespace

void fill_tiles_avx512(const RandomFill& fill, int64_t first_tile, int64_t tiles, float* out) {
  fill_tiles<Avx512Lanes>(fill, first_tile, tiles, out);
}

}  // namespace zeroshard
