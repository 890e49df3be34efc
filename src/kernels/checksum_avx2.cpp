#include "kernels/checksum.h"

namespace zeroshard {

uint64_t hash_bytes_avx2(const char* bytes, size_t count) { return XXH3_64bits(bytes, count); }

}  // namespace zeroshard
