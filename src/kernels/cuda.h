#pragma once

#include <chrono>

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <zeroshard/export.h>

#include "base/fail.h"
#include "kernels/philox.h"
#include "kernels/update_math.h"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

/// Everything that needs the CUDA toolkit. Only a CUDA build defines these functions, so other code
/// calls them through `library()`. Kernels run on the device's current stream.
namespace zeroshard::cuda {

/// Unlike an index, the UUID does not depend on which GPUs a process may see.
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

struct NcclMember {
  const c10::intrusive_ptr<c10d::Store>& store;  // Private to the group.
  int rank;
  int size;
  c10::Device device;
  std::chrono::milliseconds timeout;
};
/// Blocks until every member of the group has called it.
c10::intrusive_ptr<c10d::Backend> connect_nccl(const NcclMember& member);

struct Library {
  decltype(&cuda::uuid) uuid;
  decltype(&cuda::fill) fill;
  decltype(&cuda::update) update;
  decltype(&cuda::row_log_sum_exp) row_log_sum_exp;
  decltype(&cuda::logit_gradient) logit_gradient;
  decltype(&cuda::connect_nccl) connect_nccl;
};

/// Null in a build without CUDA: CMake picks cuda_library.cpp or no_cuda.cpp. The function is not
/// public. It is exported so that the dynamic linker can put another definition in its place.
extern "C" ZEROSHARD_API const Library* zeroshard_cuda_library();

inline bool built() { return zeroshard_cuda_library() != nullptr; }

inline const Library& library() {
  if (!built()) fail("this build of zeroshard cannot use a GPU. Build it against a CUDA LibTorch.");
  return *zeroshard_cuda_library();
}

}  // namespace zeroshard::cuda
