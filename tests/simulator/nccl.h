#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "simulator/communicator.h"

namespace zeroshard::simulator {

/// Stands in for c10d::ProcessGroupNCCL. docs/simulator.md lists what it copies from the real one.
class Nccl final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  struct Options : c10::intrusive_ptr_target {
    static c10::intrusive_ptr<Options> create(bool is_high_priority_stream) {
      auto options = c10::make_intrusive<Options>();
      options->is_high_priority_stream = is_high_priority_stream;
      return options;
    }

    bool is_high_priority_stream = false;
    std::chrono::milliseconds timeout{};
  };

  Nccl(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
       c10::intrusive_ptr<Options> options)
      : Backend(rank, size), store_(std::move(store)), nccl_options_(std::move(options)) {}

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  const std::string getBackendName() const override { return "nccl"; }
  /// Without this call, the first collective connects.
  void eagerConnectSingleDevice(at::Device device) override;

  WorkPtr _allgather_base(at::Tensor& whole, at::Tensor& own,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& own, at::Tensor& whole,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr allreduce(std::vector<at::Tensor>& tensors,
                    const c10d::AllreduceOptions& options) override;
  WorkPtr broadcast(std::vector<at::Tensor>& tensors,
                    const c10d::BroadcastOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& received,
                        std::vector<int64_t>& sent, const c10d::AllToAllOptions& options) override;

  /// With ZEROSHARD_SIMULATOR_NCCL=nccl2, each tensor gets its own launch, as in PyTorch 2.16.
  bool supportsCoalescing() const override;
  void startCoalescing() override;
  WorkPtr endCoalescing() override;
  WorkPtr allgather_into_tensor_coalesced(std::vector<at::Tensor>& wholes,
                                          std::vector<at::Tensor>& owns,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(std::vector<at::Tensor>& owns,
                                          std::vector<at::Tensor>& wholes,
                                          const c10d::ReduceScatterOptions& options) override;

  void abort() override;
  /// Waits for the collectives in flight.
  void shutdown() override;

 private:
  WorkPtr start(Collective collective);
  WorkPtr for_each_tensor(size_t count, const std::function<WorkPtr(size_t)>& call);

  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<Options> nccl_options_;
  std::atomic<Communicator*> communicator_ = nullptr;
  std::optional<c10::Stream> stream_;
  std::optional<std::vector<Collective>> coalesced_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace zeroshard::simulator
