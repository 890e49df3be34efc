#pragma once

#include <c10/core/Device.h>

#include "kernels/philox.h"
#include "kernels/update_math.h"

/// Kernels on a device's current stream. CMake picks cuda.cu or no_cuda.cpp.
namespace zeroshard::cuda {

bool built();
/// Unlike an index, it does not depend on which GPUs a process may see.
std::string uuid(c10::Device device);
void fill(const RandomFill& fill, int64_t first, int64_t count, float* out, c10::Device device);
void update(const UpdateRule& rule, const UpdateBuffers& data, c10::Device device);

}  // namespace zeroshard::cuda
