#pragma once

#include <cstdint>
#include <string_view>

namespace zeroshard {

/// Continues the CRC-32 of a zip record over `bytes`. The CRC of no bytes is 0.
uint32_t extend_crc32(uint32_t earlier, std::string_view bytes);

}  // namespace zeroshard
