#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using c10d::ProcessGroupNCCL;
#else  // LibTorch 2.16 has only its successor.
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using c10d::nccl2::ProcessGroupNCCL;
#endif

#include "comm/backends.h"

namespace zeroshard {

BackendPtr connect_nccl(const Rendezvous& rendezvous, c10::Device device) {
  const auto options = ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  // The watchdog enforces the timeout, and has the better message.
  options->timeout = 2 * rendezvous.environment.timeout;
  BackendPtr backend = c10::make_intrusive<ProcessGroupNCCL>(rendezvous.store, rendezvous.rank,
                                                             rendezvous.size(), options);
  backend->setBoundDeviceId(device);
  return backend;
}

}  // namespace zeroshard
