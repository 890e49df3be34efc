#pragma once

#include <deque>

#include "comm/backends.h"
#include "comm/host_backend.h"
#include "comm/job.h"
#include "comm/process_groups.h"
#include "support/common.h"

namespace zeroshard::test {

/// A backend that matches the ranks' collectives by their order alone, as NCCL does. A collective
/// reads its inputs and runs only when the caller waits for it. Until then its output holds
/// garbage, which exposes any code that reads a result too early.
class LateBackend final : public c10d::Backend {
 public:
  explicit LateBackend(BackendPtr inner)
      : Backend(inner->getRank(), inner->getSize()), inner_(std::move(inner)) {}

  WorkPtr _allgather_base(Tensor& all, Tensor& own,
                          const c10d::AllgatherOptions& options) override {
    if (!all.is_alias_of(own)) poison(all);
    return defer([=, this]() mutable { return inner_->_allgather_base(all, own, options); });
  }
  WorkPtr _reduce_scatter_base(Tensor& own, Tensor& all,
                               const c10d::ReduceScatterOptions& options) override {
    poison(own);
    return defer([=, this]() mutable {
      WorkPtr work = inner_->_reduce_scatter_base(own, all, options);
      work->wait();
      poison(all);
      return work;
    });
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& alls, Tensors& owns,
                                          const c10d::AllgatherOptions& options) override {
    WorkPtr last;
    for (size_t i = 0; i < owns.size(); ++i) last = _allgather_base(alls[i], owns[i], options);
    return last;
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& owns, Tensors& alls,
                                          const c10d::ReduceScatterOptions& options) override {
    WorkPtr last;
    for (size_t i = 0; i < owns.size(); ++i) last = _reduce_scatter_base(owns[i], alls[i], options);
    return last;
  }
  WorkPtr allreduce(std::vector<Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    return defer([=, this]() mutable { return inner_->allreduce(tensors, options); });
  }
  WorkPtr broadcast(std::vector<Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    return defer([=, this]() mutable { return inner_->broadcast(tensors, options); });
  }
  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& received,
                        std::vector<int64_t>& sent, const c10d::AllToAllOptions& options) override {
    poison(output);
    return defer([=, this]() mutable {
      return inner_->alltoall_base(output, input, received, sent, options);
    });
  }
  void abort() override { inner_->abort(); }

 private:
  struct Late final : c10d::Work {
    explicit Late(std::function<void()> finish) : finish(std::move(finish)) {}
    bool wait(std::chrono::milliseconds /*timeout*/) override {
      finish();
      return true;
    }
    std::function<void()> finish;
  };

  static void poison(const Tensor& tensor) { tensor.view(torch::kByte).fill_(0xFF); }

  WorkPtr defer(std::function<WorkPtr()> start) {
    // A wait also runs the earlier collectives, each on the stream that began it.
    queue_.emplace_back([start = std::move(start), stream = HomeStream(device())] {
      const auto home = stream.enter();
      start()->wait();
    });
    return c10::make_intrusive<Late>([this, ticket = finished_ + queue_.size()] {
      for (; finished_ < ticket; ++finished_, queue_.pop_front()) queue_.front()();
    });
  }

  BackendPtr inner_;
  std::deque<std::function<void()>> queue_;
  size_t finished_ = 0;
};

inline Mesh late_mesh() {
  static auto* const kMesh = new Mesh::Impl;
  kMesh->members = Mesh().impl().members;
  kMesh->connection =
      &Job::get().new_group("late", kMesh->members, device(), [](const Rendezvous& rendezvous) {
        return c10::make_intrusive<LateBackend>(connect_gloo(rendezvous));
      });
  return Mesh({std::shared_ptr<void>(), kMesh});
}

}  // namespace zeroshard::test
