#pragma once

#include <functional>
#include <memory>
#include <span>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace zeroshard {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// The interface for collectives on host memory, implemented with shared memory and with Gloo. Each
/// call blocks, and only one call runs at a time.
///
/// `whole` is a vector divided into chunks of `chunk` elements, one for each rank. The last chunks
/// may be short or empty. `own` holds this rank's chunk. `signature` is the collective's hash from
/// the collective log. Calls on different ranks match only if their signatures are equal, so ranks
/// that have diverged never mix their data. They block until the watchdog reports the difference.
class HostTransport {
 public:
  virtual ~HostTransport() = default;

  /// `own` may alias this rank's chunk of `whole`.
  virtual void all_gather(uint64_t signature, const at::Tensor& whole, const at::Tensor& own,
                          int64_t chunk) = 0;
  /// Sums in rank order, so that results are reproducible. `own` may alias this rank's chunk of
  /// `whole`.
  virtual void reduce_scatter(uint64_t signature, const at::Tensor& own, const at::Tensor& whole,
                              int64_t chunk) = 0;
  virtual void broadcast(uint64_t signature, const at::Tensor& data, int root) = 0;
  /// Each list has one vector for each rank. This rank's own are left alone.
  virtual void all_to_all(uint64_t signature, const std::vector<at::Tensor>& received,
                          const std::vector<at::Tensor>& sent) = 0;

  /// Replaces each element of an int64 vector with its maximum over the ranks.
  virtual void all_max(uint64_t signature, const at::Tensor& numbers) = 0;

 protected:
  /// Adds the terms in the order given. `out` may alias one of the terms.
  static void sum(at::Tensor out, const std::vector<at::Tensor>& terms);
};

/// A c10d::Backend that runs the collectives of a HostTransport in order on a worker thread, much
/// as NCCL runs them on a stream. CUDA tensors are copied through host memory. It reduces by the
/// sum, and for `allreduce` also by the maximum.
class HostBackend final : public c10d::Backend {
 public:
  HostBackend(std::shared_ptr<HostTransport> transport, std::string name, int rank, int size);
  HostBackend(const HostBackend&) = delete;
  HostBackend& operator=(const HostBackend&) = delete;
  ~HostBackend() override;

  /// Sets the signature of the next collective.
  void sign(uint64_t signature) { signature_ = signature; }

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  const std::string getBackendName() const override { return name_; }
  WorkPtr _allgather_base(at::Tensor& whole, at::Tensor& own,
                          const c10d::AllgatherOptions& options) override;
  /// `whole` may be shorter than one full chunk for each rank. The missing elements count as zeros.
  WorkPtr _reduce_scatter_base(at::Tensor& own, at::Tensor& whole,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(std::vector<at::Tensor>& wholes,
                                          std::vector<at::Tensor>& owns,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(std::vector<at::Tensor>& owns,
                                          std::vector<at::Tensor>& wholes,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr allreduce(std::vector<at::Tensor>& tensors,
                    const c10d::AllreduceOptions& options) override;
  WorkPtr broadcast(std::vector<at::Tensor>& tensors,
                    const c10d::BroadcastOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& received,
                        std::vector<int64_t>& sent, const c10d::AllToAllOptions& options) override;
  void abort() override;

 private:
  struct Queue;
  class Work;
  using Task = std::function<void(HostTransport&, uint64_t signature)>;

  /// An output on a GPU, and the host vector that receives its values first.
  struct Staged {
    at::Tensor output;
    at::Tensor on_host;
  };

  /// Queues a task for the worker thread. Waiting for the returned work copies each of the `staged`
  /// outputs that is on a GPU to its place.
  WorkPtr enqueue(Task task, std::vector<Staged> staged);

  std::string name_;
  std::shared_ptr<Queue> queue_;
  uint64_t signature_ = 0;
};

}  // namespace zeroshard
