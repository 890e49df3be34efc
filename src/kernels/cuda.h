#pragma once

#include <chrono>

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <zeroshard/export.h>

#include "base/fail.h"
#include "kernels/encoding_math.h"
#include "kernels/llama_math.h"
#include "kernels/philox.h"
#include "kernels/table.h"
#include "kernels/update_math.h"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

/// Everything that needs the CUDA toolkit. Only a CUDA build defines these functions, so other code
/// calls them through `library()`. Kernels run on the device's current stream.
namespace zeroshard::cuda {

/// Returns the GPU's UUID. Unlike a device index, the UUID does not depend on which GPUs are
/// visible to the process.
std::string uuid(c10::Device device);
/// The newest CUDA version that the installed driver supports, and the version of this build, as
/// in 12080 for 12.8. The first is 0 if there is no driver.
std::pair<int, int> versions();
/// Whether the device's current stream is recording a CUDA graph.
bool is_capturing(c10::Device device);
/// Allocates pinned host memory of exactly this size.
void* allocate_host(int64_t bytes, c10::Device device);
/// Waits for the device, and then frees such memory. Never throws.
void free_host(void* address, c10::Device device);

void fill(const RandomFill& fill, int64_t first, int64_t count, float* out, c10::Device device);

// The multi-tensor kernels behind update.h, squares.h and convert.h. No table may be empty.
/// For 8-bit Adam, `scales` has room for four floats for each `kMomentBlock` elements of each tile.
void update(const Table<UpdateItem>& table, const UpdateForm& form, float* scales,
            c10::Device device);
/// Writes the sum of squares of each tile to `out`.
void squares(const Table<SquaresItem>& table, c10::ScalarType dtype, double* out,
             c10::Device device);
void convert(const Table<ConversionItem>& table, c10::ScalarType from, c10::ScalarType to,
             float scale, c10::Device device);

/// The kernel behind encoding.h.
void decode(const EncodedValues& encoded, void* out, c10::ScalarType dtype, c10::Device device);

// The kernels behind llama.h. No tensor may be empty.
void rope(const RopeBuffers& data, c10::Device device);
void swiglu(const SwigluBuffers& data, c10::Device device);

// These are raw-pointer versions of the declarations in logits.h. They support fp32, fp16 and bf16
// logits.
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

/// The arguments with which one rank joins an NCCL group.
struct NcclMember {
  const c10::intrusive_ptr<c10d::Store>& store;  // No other group uses these keys.
  int rank;
  int size;
  c10::Device device;
  std::chrono::milliseconds timeout;
};
/// Creates the group's NCCL backend. Blocks until every member of the group has made this call.
c10::intrusive_ptr<c10d::Backend> connect_nccl(const NcclMember& member);
/// Whether such a backend runs a coalesced collective as one launch, and not as one for each
/// tensor.
bool nccl_coalesces(const c10d::Backend& backend);

/// Pointers to the functions above, through which other code calls them without linking to CUDA.
struct Library {
  decltype(&cuda::uuid) uuid;
  decltype(&cuda::versions) versions;
  decltype(&cuda::is_capturing) is_capturing;
  decltype(&cuda::allocate_host) allocate_host;
  decltype(&cuda::free_host) free_host;
  decltype(&cuda::fill) fill;
  decltype(&cuda::update) update;
  decltype(&cuda::squares) squares;
  decltype(&cuda::convert) convert;
  decltype(&cuda::decode) decode;
  decltype(&cuda::rope) rope;
  decltype(&cuda::swiglu) swiglu;
  decltype(&cuda::row_log_sum_exp) row_log_sum_exp;
  decltype(&cuda::logit_gradient) logit_gradient;
  decltype(&cuda::connect_nccl) connect_nccl;
  decltype(&cuda::nccl_coalesces) nccl_coalesces;
};

/// Returns null in a build without CUDA: CMake compiles either cuda_library.cpp or no_cuda.cpp. The
/// function is not public API. It is exported so that the dynamic linker can substitute another
/// definition.
extern "C" ZEROSHARD_API const Library* zeroshard_cuda_library();

inline bool built() { return zeroshard_cuda_library() != nullptr; }

inline const Library& library() {
  if (!built()) fail("this build of zeroshard cannot use a GPU. Build it against a CUDA LibTorch.");
  return *zeroshard_cuda_library();
}

}  // namespace zeroshard::cuda
