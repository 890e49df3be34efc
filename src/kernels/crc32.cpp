// LibTorch installs its fast CRC as a header with definitions and macros, and does not export it.
// This file keeps them away from other code.

#include "kernels/crc32.h"

#include <caffe2/serialize/crc_alt.h>

namespace zeroshard {

uint32_t extend_crc32(uint32_t earlier, std::string_view bytes) {
  return ::crc32_fast(bytes.data(), bytes.size(), earlier);
}

}  // namespace zeroshard
