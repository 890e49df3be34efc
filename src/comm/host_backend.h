#pragma once

#include <functional>
#include <memory>
#include <span>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace zeroshard {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// Moves host memory between ranks. Calls block, and come one at a time.
///
/// `whole` is a vector cut into chunks of `chunk` elements, one for each rank; the last ones may
/// be short or empty. Calls pair up only if their signatures are equal, so ranks that diverge wait
/// for the watchdog's explanation and never mix their data.
class HostTransport {
 public:
  virtual ~HostTransport() = default;

  /// `own` may be this rank's chunk of `whole`.
  virtual void all_gather(uint64_t signature, const at::Tensor& whole, const at::Tensor& own,
                          int64_t chunk) = 0;
  /// Sums in rank order, so that results repeat. `own` may be this rank's chunk of `whole`.
  virtual void reduce_scatter(uint64_t signature, const at::Tensor& own, const at::Tensor& whole,
                              int64_t chunk) = 0;
  virtual void broadcast(uint64_t signature, const at::Tensor& data, int root) = 0;

 protected:
  /// Adds in the order given. `out` may be one of the terms.
  static void sum(at::Tensor out, const std::vector<at::Tensor>& terms);
};

/// A c10d::Backend that runs a HostTransport on a thread, in order, as NCCL runs on a stream. It
/// stages CUDA tensors through the host, and sums only.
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
  /// `whole` may end before its last chunk does.
  WorkPtr _reduce_scatter_base(at::Tensor& own, at::Tensor& whole,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr allreduce(std::vector<at::Tensor>& tensors,
                    const c10d::AllreduceOptions& options) override;
  WorkPtr broadcast(std::vector<at::Tensor>& tensors,
                    const c10d::BroadcastOptions& options) override;
  void abort() override;

 private:
  struct Queue;
  class Work;
  using Task = std::function<void(HostTransport&, uint64_t signature)>;

  WorkPtr enqueue(Task task, const at::Tensor& output, const at::Tensor& staged);

  std::string name_;
  std::shared_ptr<Queue> queue_;
  uint64_t signature_ = 0;
};

}  // namespace zeroshard
