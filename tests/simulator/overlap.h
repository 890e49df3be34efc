#pragma once

// Counts the transfers that overlap computation. A collective, or a copy between the host and the
// device, overlaps if a matrix product is launched after it that need not wait for it. Other
// kernels are too short to hide a transfer.

#include "simulator/streams.h"

namespace zeroshard::simulator {

// Callers hold the state mutex.

void note_collective(const Launch& launch);
void note_kernel(const Launch& launch);

}  // namespace zeroshard::simulator
