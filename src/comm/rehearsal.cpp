#include <mutex>

#include <ATen/ATen.h>

#include "base/failure_of.h"
#include "base/notice.h"
#include "comm/backends.h"
#include "device/streams.h"

namespace zeroshard {
namespace {

/// Imitates the collectives of a larger job in one process. On a GPU they run on a stream of their
/// own, as NCCL's do, so that a rehearsal has the same stream waits and overlap as a real rank.
class RehearsalBackend final : public c10d::Backend {
 public:
  RehearsalBackend(int rank, int size, at::Device device) : Backend(rank, size), stream_(device) {}

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  const std::string getBackendName() const override { return "rehearsal"; }

  WorkPtr _allgather_base(at::Tensor& whole, at::Tensor& own,
                          const c10d::AllgatherOptions& /*options*/) override {
    return start([=, this] { gather(whole, own); });
  }
  WorkPtr _reduce_scatter_base(at::Tensor& own, at::Tensor& whole,
                               const c10d::ReduceScatterOptions& /*options*/) override {
    return start([=, this] { scatter(own, whole); });
  }
  WorkPtr allgather_into_tensor_coalesced(std::vector<at::Tensor>& wholes,
                                          std::vector<at::Tensor>& owns,
                                          const c10d::AllgatherOptions& /*options*/) override {
    return start([=, this] {
      for (size_t i = 0; i < owns.size(); ++i) gather(wholes[i], owns[i]);
    });
  }
  WorkPtr reduce_scatter_tensor_coalesced(std::vector<at::Tensor>& owns,
                                          std::vector<at::Tensor>& wholes,
                                          const c10d::ReduceScatterOptions& /*options*/) override {
    return start([=, this] {
      for (size_t i = 0; i < owns.size(); ++i) scatter(owns[i], wholes[i]);
    });
  }
  WorkPtr allreduce(std::vector<at::Tensor>& tensors,
                    const c10d::AllreduceOptions& options) override {
    const int factor = options.reduceOp.op_ == c10d::ReduceOp::SUM ? size_ : 1;
    return start([=] { tensors.front().mul_(factor); });
  }
  WorkPtr broadcast(std::vector<at::Tensor>& /*tensors*/,
                    const c10d::BroadcastOptions& /*options*/) override {
    return start([] {});
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& received,
                        std::vector<int64_t>& sent,
                        const c10d::AllToAllOptions& /*options*/) override {
    const at::Tensor own = input.split_with_sizes(sent)[rank_];
    const bool are_alike = std::ranges::count(received, own.numel()) == size_;
    return start(
        [=, this] { are_alike ? output.view({size_, own.numel()}).copy_(own) : output.zero_(); });
  }

 private:
  struct Queued final : c10d::Work {
    Queued(std::function<void()> work, const SideStream& stream)
        : work(std::move(work)), end(stream.run(this->work)) {}
    // If nobody waited for the collective, wait here, so that it ends before its tensors are freed.
    ~Queued() override {
      std::ignore = failure_of([&] { end.block_host(); });
    }
    bool wait(std::chrono::milliseconds /*timeout*/) override {
      std::exchange(end, {}).block_stream();
      return true;
    }

    std::function<void()> work;  // It keeps the tensors alive.
    Fence end;
  };

  void gather(const at::Tensor& whole, const at::Tensor& own) const {
    whole.view({size_, -1}).copy_(own.is_alias_of(whole) ? own.clone() : own);
  }
  void scatter(const at::Tensor& own, const at::Tensor& whole) const {
    own.copy_(whole.view({size_, -1})[rank_]).mul_(size_);
  }

  WorkPtr start(std::function<void()> work) const {
    static std::once_flag warned;
    std::call_once(warned, [] {
      print_notice("this is a rehearsal with no peers. Memory is real, but results are not.");
    });
    return c10::make_intrusive<Queued>(std::move(work), stream_);
  }

  SideStream stream_;
};

}  // namespace

BackendPtr rehearsal_backend(int rank, int size, at::Device device) {
  return c10::make_intrusive<RehearsalBackend>(rank, size, device);
}

}  // namespace zeroshard
