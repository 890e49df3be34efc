#include "base/fail.h"
#include "comm/backends.h"

namespace zeroshard {

BackendPtr connect_nccl(const Rendezvous& /*rendezvous*/, c10::Device /*device*/) {
  fail(
      "this build of zeroshard has no NCCL. Build it against a CUDA LibTorch, or set "
      "ZEROSHARD_BACKEND=gloo.");
}

}  // namespace zeroshard
