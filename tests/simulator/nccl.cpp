#include "simulator/nccl.h"

#include "base/process.h"
#include "simulator/allocators.h"
#include "simulator/devices.h"
#include "simulator/shadows.h"

namespace zeroshard::simulator {
namespace {

/// Keeps the tensors alive until someone waits, which orders the current stream and not the host.
class NcclWork final : public c10d::Work {
 public:
  NcclWork(Launch launch, std::vector<Collective> group)
      : launch_(std::move(launch)), group_(std::move(group)) {}
  // ProcessGroupNCCL keeps the tensors of a dropped collective until the collective has finished.
  ~NcclWork() override {
    for (const Collective& collective : group_) {
      for (const at::Tensor& tensor : {collective.input, collective.output})
        record_stream(tensor.const_data_ptr(), launch_.stream);
    }
  }

  bool isCompleted() override { return collectives_have_ended(launch_.clock); }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    block_stream(current_stream(launch_.stream.device()), launch_.clock);
    group_.clear();
    return true;
  }

 private:
  Launch launch_;
  std::vector<Collective> group_;
};

struct WorkList final : c10d::Work {
  bool isCompleted() override { return works.back()->isCompleted(); }
  bool wait(std::chrono::milliseconds timeout) override {
    for (const auto& work : works) work->wait(timeout);
    return true;
  }

  std::vector<Nccl::WorkPtr> works;
};

void require_sum(const c10d::ReduceOp& operation) {
  TORCH_CHECK(operation.op_ == c10d::ReduceOp::SUM, "the simulator's NCCL reduces by sum only");
}

}  // namespace

void Nccl::eagerConnectSingleDevice(at::Device device) {
  if (communicator_ != nullptr) return;
  stream_ = pooled_stream(device, nccl_options_->is_high_priority_stream);
  communicator_ = new Communicator(*store_, rank_, size_, device);
}

Nccl::WorkPtr Nccl::start(Collective collective) {
  TORCH_CHECK_WITH(DistBackendError, !aborted_, "NCCL communicator was aborted on rank ", rank_);
  eagerConnectSingleDevice(getBoundDeviceId().value_or(collective.input.device()));
  // These are the checks that ProcessGroupNCCL makes. None of them looks at another rank.
  for (const at::Tensor& tensor : {collective.input, collective.output}) {
    require_device("a collective", *stream_, tensor);
    TORCH_CHECK(tensor.is_contiguous(), "Tensors must be contiguous");
  }
  TORCH_CHECK(collective.input.dtype() == collective.output.dtype(),
              "output tensor must have the same type as input tensor");
  const bool alone = !coalesced_;
  if (alone) startCoalescing();
  coalesced_->push_back(std::move(collective));
  return alone ? endCoalescing() : nullptr;
}

bool Nccl::supportsCoalescing() const { return variable("ZEROSHARD_SIMULATOR_NCCL") != "nccl2"; }

Nccl::WorkPtr Nccl::for_each_tensor(size_t count, const std::function<WorkPtr(size_t)>& call) {
  if (supportsCoalescing()) {
    startCoalescing();
    for (size_t i = 0; i < count; ++i) call(i);
    return endCoalescing();
  }
  const auto all = c10::make_intrusive<WorkList>();
  for (size_t i = 0; i < count; ++i) all->works.push_back(call(i));
  return all;
}

void Nccl::startCoalescing() {
  TORCH_CHECK(!coalesced_, "collectives are being coalesced already");
  coalesced_.emplace();
}

Nccl::WorkPtr Nccl::endCoalescing() {
  std::vector<Collective> group = std::exchange(coalesced_, {}).value();
  if (group.empty()) return nullptr;
  block_stream(*stream_, clock_of(current_stream(stream_->device())));
  Launch launch = communicator_.load()->launch(group, *stream_);
  return c10::make_intrusive<NcclWork>(std::move(launch), std::move(group));
}

Nccl::WorkPtr Nccl::_allgather_base(at::Tensor& whole, at::Tensor& own,
                                    const c10d::AllgatherOptions& /*options*/) {
  TORCH_CHECK(whole.numel() == own.numel() * size_,
              "output tensor size must be equal to world_size times input tensor size");
  return start({Collective::Kind::kAllGather, whole, own});
}

Nccl::WorkPtr Nccl::_reduce_scatter_base(at::Tensor& own, at::Tensor& whole,
                                         const c10d::ReduceScatterOptions& options) {
  require_sum(options.reduceOp);
  TORCH_CHECK(whole.numel() == own.numel() * size_,
              "input tensor must be the same size as output size times world size");
  return start({Collective::Kind::kReduceScatter, own, whole});
}

Nccl::WorkPtr Nccl::allreduce(std::vector<at::Tensor>& tensors,
                              const c10d::AllreduceOptions& options) {
  require_sum(options.reduceOp);
  return start({Collective::Kind::kAllReduce, tensors.at(0), tensors.at(0)});
}

Nccl::WorkPtr Nccl::broadcast(std::vector<at::Tensor>& tensors,
                              const c10d::BroadcastOptions& options) {
  return start({Collective::Kind::kBroadcast, tensors.at(0), tensors.at(0), options.rootRank});
}

Nccl::WorkPtr Nccl::alltoall_base(at::Tensor& output, at::Tensor& input,
                                  std::vector<int64_t>& received, std::vector<int64_t>& sent,
                                  const c10d::AllToAllOptions& /*options*/) {
  return start({Collective::Kind::kAllToAll, output, input, 0, received, sent});
}

Nccl::WorkPtr Nccl::allgather_into_tensor_coalesced(std::vector<at::Tensor>& wholes,
                                                    std::vector<at::Tensor>& owns,
                                                    const c10d::AllgatherOptions& options) {
  return for_each_tensor(owns.size(),
                         [&](size_t i) { return _allgather_base(wholes.at(i), owns[i], options); });
}

Nccl::WorkPtr Nccl::reduce_scatter_tensor_coalesced(std::vector<at::Tensor>& owns,
                                                    std::vector<at::Tensor>& wholes,
                                                    const c10d::ReduceScatterOptions& options) {
  return for_each_tensor(
      owns.size(), [&](size_t i) { return _reduce_scatter_base(owns[i], wholes.at(i), options); });
}

// The simulator assumes that these two call CUDA on the thread's own device, as older releases of
// ProcessGroupNCCL do.
void Nccl::abort() {
  use_context(current_device(), "aborting NCCL");
  aborted_ = true;
  if (communicator_ != nullptr) communicator_.load()->abort();
}

void Nccl::shutdown() {
  use_context(current_device(), "shutting NCCL down");
  if (communicator_ != nullptr) await_collectives(clock_of(*stream_));
}

}  // namespace zeroshard::simulator
