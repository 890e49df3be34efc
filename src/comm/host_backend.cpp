#include "comm/host_backend.h"

#include <condition_variable>
#include <deque>
#include <thread>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "comm/packing.h"
#include "device/memory.h"

namespace zeroshard {
namespace {

at::Tensor as_vector(const at::Tensor& tensor) {
  return tensor.dim() == 1 ? tensor : tensor.view(-1);
}

at::Tensor host_input(const at::Tensor& tensor) {
  return tensor.is_cpu() ? as_vector(tensor) : as_vector(tensor).cpu();
}

at::Tensor host_output(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return as_vector(tensor);
  return allocate_pinned(tensor.numel(), tensor.scalar_type(), tensor.device());
}

void require_sum(const c10d::ReduceOp& operation) {
  if (operation.op_ != c10d::ReduceOp::SUM) fail("zeroshard's host backend reduces by sum only.");
}

}  // namespace

void HostTransport::sum(at::Tensor out, const std::vector<at::Tensor>& terms) {
  if (terms.size() == 1) {
    out.copy_(terms[0]);
  } else if (terms.size() == 2) {
    at::add_out(out, terms[0], terms[1]);
  } else {
    // Accumulate 16-bit terms in fp32, so that the sum is rounded to 16 bits only once.
    const at::Tensor total =
        terms[0].to(at::isReducedFloatingType(out.scalar_type()) ? at::kFloat : out.scalar_type(),
                    /*non_blocking=*/false, /*copy=*/true);
    for (size_t i = 1; i < terms.size(); ++i) total.add_(terms[i]);
    out.copy_(total);
  }
}

// The state that the backend shares with its worker thread. The thread is detached and never
// joined, because a dead peer can leave it blocked forever.
struct HostBackend::Queue {
  std::shared_ptr<HostTransport> transport;
  std::mutex mutex;
  std::condition_variable submitted;
  std::condition_variable finished;
  std::deque<std::function<void()>> tasks;
  int64_t submitted_count = 0;
  int64_t finished_count = 0;
  std::exception_ptr failure;

  void stop(const std::exception_ptr& reason) {
    const std::scoped_lock lock(mutex);
    if (!failure) failure = reason;
    submitted.notify_all();
    finished.notify_all();
  }

  void serve() {
    const PlainTensors plain;
    std::unique_lock lock(mutex);
    while (true) {
      submitted.wait(lock, [&] { return failure || !tasks.empty(); });
      if (failure) return;
      std::function<void()> task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      try {
        // Destroy the task as soon as it has run, so that its tensors are released before any
        // waiter is told that it has finished.
        std::exchange(task, nullptr)();
      } catch (...) {
        return stop(std::current_exception());
      }
      lock.lock();
      ++finished_count;
      finished.notify_all();
    }
  }
};

class HostBackend::Work final : public c10d::Work {
 public:
  Work(std::shared_ptr<Queue> queue, int64_t ticket, std::vector<Staged> staged)
      : queue_(std::move(queue)), ticket_(ticket), staged_(std::move(staged)) {}

  bool isCompleted() override {
    const std::scoped_lock lock(queue_->mutex);
    return queue_->failure || queue_->finished_count >= ticket_;
  }

  bool wait(std::chrono::milliseconds /*timeout: enforced by the watchdog*/) override {
    {
      std::unique_lock lock(queue_->mutex);
      queue_->finished.wait(lock,
                            [&] { return queue_->failure || queue_->finished_count >= ticket_; });
      if (queue_->finished_count < ticket_) std::rethrow_exception(queue_->failure);
    }
    for (const auto& [output, on_host] : staged_) {
      if (!output.is_cpu()) output.view(-1).copy_(on_host);
    }
    return true;
  }

 private:
  std::shared_ptr<Queue> queue_;
  int64_t ticket_;
  std::vector<Staged> staged_;
};

HostBackend::HostBackend(std::shared_ptr<HostTransport> transport, std::string name, int rank,
                         int size)
    : Backend(rank, size), name_(std::move(name)), queue_(std::make_shared<Queue>()) {
  queue_->transport = std::move(transport);
  std::thread([queue = queue_] { queue->serve(); }).detach();
}

HostBackend::~HostBackend() { HostBackend::abort(); }

void HostBackend::abort() {
  queue_->stop(std::make_exception_ptr(Error("the collective was aborted")));
}

WorkPtr HostBackend::enqueue(Task task, std::vector<Staged> staged) {
  const std::scoped_lock lock(queue_->mutex);
  queue_->tasks.emplace_back([task = std::move(task), transport = queue_->transport.get(),
                              signature = signature_++] { task(*transport, signature); });
  queue_->submitted.notify_one();
  return c10::make_intrusive<Work>(queue_, ++queue_->submitted_count, std::move(staged));
}

WorkPtr HostBackend::_allgather_base(at::Tensor& whole, at::Tensor& own,
                                     const c10d::AllgatherOptions& options) {
  std::vector wholes{whole};
  std::vector owns{own};
  return allgather_into_tensor_coalesced(wholes, owns, options);
}

WorkPtr HostBackend::_reduce_scatter_base(at::Tensor& own, at::Tensor& whole,
                                          const c10d::ReduceScatterOptions& options) {
  std::vector owns{own};
  std::vector wholes{whole};
  return reduce_scatter_tensor_coalesced(owns, wholes, options);
}

WorkPtr HostBackend::allgather_into_tensor_coalesced(std::vector<at::Tensor>& wholes,
                                                     std::vector<at::Tensor>& owns,
                                                     const c10d::AllgatherOptions& /*options*/) {
  std::vector<Chunked> tensors;
  std::vector<Staged> staged;
  for (size_t i = 0; i < owns.size(); ++i) {
    tensors.push_back({host_output(wholes.at(i)), host_input(owns[i])});
    staged.push_back({wholes[i], tensors.back().whole});
  }
  auto task = [tensors = std::move(tensors), rank = rank_, size = size_](HostTransport& transport,
                                                                         uint64_t signature) {
    all_gather_packed({transport, signature, rank, size}, tensors);
  };
  return enqueue(std::move(task), std::move(staged));
}

WorkPtr HostBackend::reduce_scatter_tensor_coalesced(std::vector<at::Tensor>& owns,
                                                     std::vector<at::Tensor>& wholes,
                                                     const c10d::ReduceScatterOptions& options) {
  require_sum(options.reduceOp);
  std::vector<Chunked> tensors;
  std::vector<Staged> staged;
  for (size_t i = 0; i < owns.size(); ++i) {
    tensors.push_back({host_input(wholes.at(i)), host_output(owns[i])});
    staged.push_back({owns[i], tensors.back().own});
  }
  auto task = [tensors = std::move(tensors), rank = rank_, size = size_](HostTransport& transport,
                                                                         uint64_t signature) {
    reduce_scatter_packed({transport, signature, rank, size}, tensors);
  };
  return enqueue(std::move(task), std::move(staged));
}

WorkPtr HostBackend::allreduce(std::vector<at::Tensor>& tensors,
                               const c10d::AllreduceOptions& options) {
  const at::Tensor data = host_input(tensors.front());
  if (options.reduceOp.op_ == c10d::ReduceOp::MAX) {
    const auto task = [data](HostTransport& transport, uint64_t signature) {
      transport.all_max(signature, data);
    };
    return enqueue(task, {{tensors.front(), data}});
  }
  require_sum(options.reduceOp);
  const Partition parts{data.numel(), ceil_div(data.numel(), size_), size_};
  auto task = [data, chunk = parts.chunk, own = slice(data, parts.range(rank_))](
                  HostTransport& transport, uint64_t signature) {
    transport.reduce_scatter(signature, own, data, chunk);
    transport.all_gather(~signature, data, own, chunk);
  };
  return enqueue(std::move(task), {{tensors.front(), data}});
}

WorkPtr HostBackend::broadcast(std::vector<at::Tensor>& tensors,
                               const c10d::BroadcastOptions& options) {
  const at::Tensor data = (rank_ == options.rootRank ? host_input : host_output)(tensors.front());
  auto task = [data, root = static_cast<int>(options.rootRank)](HostTransport& transport,
                                                                uint64_t signature) {
    transport.broadcast(signature, data, root);
  };
  return enqueue(std::move(task), {{tensors.front(), data}});
}

WorkPtr HostBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                   std::vector<int64_t>& received, std::vector<int64_t>& sent,
                                   const c10d::AllToAllOptions& /*options*/) {
  const at::Tensor on_host = host_output(output);
  auto task = [outputs = on_host.split_with_sizes(received),
               inputs = host_input(input).split_with_sizes(sent),
               rank = rank_](HostTransport& transport, uint64_t signature) {
    outputs[rank].copy_(inputs[rank]);
    transport.all_to_all(signature, outputs, inputs);
  };
  return enqueue(std::move(task), {{output, on_host}});
}

}  // namespace zeroshard
