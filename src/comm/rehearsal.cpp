#include <iostream>
#include <mutex>

#include <ATen/ATen.h>

#include "comm/backends.h"

namespace zeroshard {
namespace {

class RehearsalBackend final : public c10d::Backend {
 public:
  RehearsalBackend(int rank, int size) : Backend(rank, size) {}

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  const std::string getBackendName() const override { return "rehearsal"; }

  WorkPtr _allgather_base(at::Tensor& whole, at::Tensor& own,
                          const c10d::AllgatherOptions& /*options*/) override {
    whole.view({size_, -1}).copy_(own.is_alias_of(whole) ? own.clone() : own);
    return finished();
  }
  WorkPtr _reduce_scatter_base(at::Tensor& own, at::Tensor& whole,
                               const c10d::ReduceScatterOptions& /*options*/) override {
    own.copy_(whole.view({size_, -1})[rank_]).mul_(size_);
    return finished();
  }
  WorkPtr allreduce(std::vector<at::Tensor>& tensors,
                    const c10d::AllreduceOptions& /*options*/) override {
    tensors.front().mul_(size_);
    return finished();
  }
  WorkPtr broadcast(std::vector<at::Tensor>& /*tensors*/,
                    const c10d::BroadcastOptions& /*options*/) override {
    return finished();
  }

 private:
  struct Finished final : c10d::Work {
    bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
  };

  static WorkPtr finished() {
    static std::once_flag warned;
    std::call_once(warned, [] {
      std::cerr
          << "zeroshard: this is a rehearsal with no peers. Memory is real, but results are not.\n";
    });
    return c10::make_intrusive<Finished>();
  }
};

}  // namespace

BackendPtr rehearsal_backend(int rank, int size) {
  return c10::make_intrusive<RehearsalBackend>(rank, size);
}

}  // namespace zeroshard
