#pragma once

#include <cstdint>

namespace zeroshard::test {

enum class Fault : uint8_t { kKill, kDiskFull };

/// Makes the `call`-th next write, sync, rename, or creation or removal of a file or folder in this
/// process go wrong. A full disk stays full. Zero disarms it.
void arm_fault(Fault fault, int64_t call);

}  // namespace zeroshard::test
