#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using c10d::ProcessGroupNCCL;
constexpr bool kGroupsLaunches = true;
#else  // LibTorch 2.16 has only the newer nccl2 implementation.
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using c10d::nccl2::ProcessGroupNCCL;
constexpr bool kGroupsLaunches = false;  // Its coalesced collectives are loops.
#endif

#include "kernels/cuda.h"

namespace zeroshard::cuda {

c10::intrusive_ptr<c10d::Backend> connect_nccl(const NcclMember& member) {
  const auto options = ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = member.timeout;
  c10::intrusive_ptr<c10d::Backend> backend =
      c10::make_intrusive<ProcessGroupNCCL>(member.store, member.rank, member.size, options);
  backend->setBoundDeviceId(member.device);
  // Make the communicator now, so that a rank that cannot join fails here. NCCL still connects each
  // algorithm, and allocates its buffers, in the first collective that uses it.
  backend->eagerConnectSingleDevice(member.device);
  return backend;
}

bool nccl_coalesces(const c10d::Backend& backend) {
  return kGroupsLaunches && backend.supportsCoalescing();
}

const Library* zeroshard_cuda_library() {
  static constexpr Library kLibrary{
      uuid,          versions, is_capturing,    allocate_host,  free_host,
      fill,          update,   squares,         convert,        decode,
      rope,          swiglu,   row_log_sum_exp, logit_gradient, connect_nccl,
      nccl_coalesces};
  return &kLibrary;
}

}  // namespace zeroshard::cuda
