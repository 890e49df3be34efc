#pragma once

#include <c10/core/Device.h>

#include "kernels/philox.h"
#include "kernels/update_math.h"

/// Kernels on a device's current stream. CMake picks the .cu files or no_cuda.cpp.
namespace zeroshard::cuda {

bool built();
/// Unlike an index, it does not depend on which GPUs a process may see.
std::string uuid(c10::Device device);
void fill(const RandomFill& fill, int64_t first, int64_t count, float* out, c10::Device device);
void update(const UpdateRule& rule, const UpdateBuffers& data, c10::Device device);

// The raw forms of what logits.h declares, for fp32 and 16 bits.
struct Logits {
  const void* data;
  c10::ScalarType dtype;
  int64_t rows;
  int64_t columns;
  c10::Device device;
};
struct LogitTerms {
  const float* total;
  const float* to_total;
  const int64_t* target;
  const float* to_target;
};
void row_log_sum_exp(const Logits& logits, float* out);
void logit_gradient(const Logits& logits, const LogitTerms& terms, void* out);

}  // namespace zeroshard::cuda
