#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "base/failure_of.h"

namespace c10d {
class Backend;
class Work;
}  // namespace c10d

namespace zeroshard {

class Group;
class CollectiveLog;
class HostBackend;
class Watchdog;

/// A handle to a collective that has been started and may not have finished.
class Pending {
 public:
  Pending() = default;
  /// Waits for the collective. With NCCL, only the current CUDA stream waits. With a host backend
  /// (shared memory or Gloo), the calling thread waits.
  void wait();

 private:
  friend class Group;
  Group* group_ = nullptr;
  std::shared_ptr<c10d::Work> work_;
  std::string label_;
};

/// A set of the job's ranks and the collectives between them, like a c10d process group. All
/// members must make the same collective calls in the same order. Each call takes a label that says
/// what the call is for. The label is hashed into the collective log, and is quoted in the error if
/// the ranks disagree. Unless stated otherwise, tensors must be contiguous and on `device()`.
/// Groups live until the process exits.
class Group {
 public:
  /// Creates a group that contains only this rank. Its collectives are local copies.
  explicit Group(at::Device device);
  /// Creates a group that communicates through `backend`. `watchdog` is null in a rehearsal and in
  /// a job of one rank.
  Group(at::Device device, const c10::intrusive_ptr<c10d::Backend>& backend,
        std::shared_ptr<CollectiveLog> log, Watchdog* watchdog);

  int rank() const { return rank_; }
  int size() const { return size_; }
  at::Device device() const { return device_; }
  std::string backend_name() const;
  /// Whether a coalesced collective is one launch. If not, a caller that repeats it should pack its
  /// tensors into one.
  bool coalesces() const { return coalesces_; }
  /// Returns the number of collectives that this rank has started in the group.
  int64_t collectives() const;
  /// Returns the bytes that this rank would have sent in those collectives with an ideal algorithm.
  int64_t bytes_sent() const { return bytes_sent_; }

  /// Registers a group made of some of this group's ranks, so that `all_gather_object` also checks
  /// the subgroup's collectives. Every member of the subgroup must call this.
  void add_subgroup(const Group& subgroup);

  /// Concatenates every rank's `input` into `output`, in rank order.
  [[nodiscard]] Pending all_gather(at::Tensor output, at::Tensor input, const std::string& label);
  /// Sums `input` over the ranks, and writes this rank's chunk of the sum to `output`. If `input`
  /// has fewer than `size() * output.numel()` elements, the missing elements count as zeros.
  [[nodiscard]] Pending reduce_scatter(at::Tensor output, at::Tensor input,
                                       const std::string& label);
  /// The two collectives above for many tensors at once. Each counts as one collective, and NCCL
  /// runs it with no copy. The tensors of a reduce-scatter must have one dtype.
  [[nodiscard]] Pending all_gather_coalesced(std::vector<at::Tensor> outputs,
                                             std::vector<at::Tensor> inputs,
                                             const std::string& label);
  [[nodiscard]] Pending reduce_scatter_coalesced(std::vector<at::Tensor> outputs,
                                                 std::vector<at::Tensor> inputs,
                                                 const std::string& label);
  /// Sums `tensor` over the ranks, in place.
  [[nodiscard]] Pending all_reduce(const at::Tensor& tensor, const std::string& label);
  [[nodiscard]] Pending broadcast(const at::Tensor& tensor, int root, const std::string& label);
  /// Sends `sent[r]` elements of the vector `input` to each rank r in turn, and fills `output` with
  /// the `received[r]` elements that each rank sends to this one.
  [[nodiscard]] Pending all_to_all(at::Tensor output, at::Tensor input,
                                   std::vector<int64_t> received, std::vector<int64_t> sent,
                                   const std::string& label);

  /// For a group on the CPU. Replaces each number with its maximum over the ranks, and blocks the
  /// calling thread. A rank sends one message for each doubling of the group's size. The ranks'
  /// labels may differ. `patience` replaces the job's timeout.
  void all_max(std::span<int64_t> numbers, const std::string& label,
               std::optional<std::chrono::milliseconds> patience = std::nullopt);

  /// Overwrites contiguous tensors, which may be on any device, with the first rank's values. Small
  /// tensors are packed into one broadcast, and large tensors are sent in pieces.
  void broadcast_coalesced(const std::vector<at::Tensor>& tensors, const std::string& label);
  /// Returns every rank's message, in rank order, and blocks the calling thread. Also checks that
  /// the ranks have made the same collective calls so far, in this group and its subgroups, and
  /// fails the job if they have not. The call takes one collective if no message is longer than
  /// `usual_bytes`, and otherwise up to two. On a GPU, the host waits once for each collective.
  ///
  /// If `opening` is defined, its bytes replace the first bytes of `message`. A result that the GPU
  /// has yet to compute can travel in that way, without a wait of its own.
  std::vector<std::string> all_gather_object(std::string_view message, const std::string& label,
                                             int64_t usual_bytes = 48,
                                             const at::Tensor& opening = {});
  /// A sum over the ranks that checks their calls as `all_gather_object` does, but for which the
  /// host need not wait until it calls `read`.
  struct CheckedSum {
    at::Tensor values;  // The sums, followed by some numbers for the check.
    double fingerprint = 0;
    std::string label;
  };
  /// `terms` is an fp64 vector.
  CheckedSum start_checked_sum(const at::Tensor& terms, const std::string& label);
  /// Returns the sums, followed by the elements of `more`, an fp64 vector on the same device. The
  /// host waits once.
  std::vector<double> read(const CheckedSum& sum, const at::Tensor& more);
  /// Throws unless the collectives so far delivered valid data. With NCCL this check costs a
  /// collective, because NCCL also completes calls that were mismatched or aborted. A host backend
  /// never completes such calls, so it needs no check.
  void confirm(const std::string& label);
  /// Like `confirm`, but not collective, and so only for collectives on which the ranks are known
  /// to agree. Waits for the GPU, unless no collective has been waited for since the last check.
  void settle(const std::string& label);
  /// Throws the job's error if the job has failed.
  void throw_if_failed() const;
  /// Makes every rank throw this error, or an earlier one of another rank.
  [[noreturn]] void fail_job(const std::string& message) const;
  /// Checks that all ranks pass the same lines. If they do not, throws on every rank with the first
  /// line that differs, followed by `remedy`.
  void agree(const std::vector<std::string>& lines, const std::string& label,
             std::string_view remedy);
  /// Runs `work` on each rank. If `work` throws on any rank, every rank throws with that message.
  void run_or_fail_all(const std::string& label, const std::function<void()>& work);
  /// A barrier before a call that programs often make on the first rank alone, by mistake. If the
  /// other ranks keep that rank waiting for 20 seconds, the job fails with `remedy`.
  void meet(const std::string& label, std::string_view remedy);
  /// Copies a tensor to the host. The copy blocks until the collectives queued before it on the GPU
  /// have finished, so the watchdog monitors it like any other wait for a collective.
  at::Tensor to_host(const at::Tensor& tensor, const std::string& label);

 private:
  friend class Pending;
  using Start = std::function<c10::intrusive_ptr<c10d::Work>()>;

  /// Records a collective in the log and starts it. The sizes and dtypes of `payload` become part
  /// of the signature, and `sent` is added to `bytes_sent`.
  Pending begin(const std::string& label, at::TensorList payload, int64_t sent, const Start& start);
  /// Like `begin`, with no meeting before it. `identity` takes the label's place in the signature.
  Pending launch(std::string label, std::string_view identity, at::TensorList payload, int64_t sent,
                 const Start& start);
  /// Runs a call that may block on other ranks, under the watchdog if the group has one.
  void guarded(const std::string& label, const std::function<void()>& blocking);
  uint64_t subgroup_balance() const;
  [[noreturn]] void fail_as_diverged(const std::string& who, const std::string& label);
  /// Gathers every rank's record, whose bytes from `offset` on are first replaced with `patch`.
  at::Tensor gather_bytes(std::string record, const at::Tensor& patch, int64_t offset,
                          const std::string& label);

  at::Device device_;
  int rank_ = 0;
  int size_ = 1;
  std::shared_ptr<c10d::Backend> backend_;
  // Points to `backend_` if that is a HostBackend, and is null otherwise.
  HostBackend* host_backend_ = nullptr;
  bool coalesces_ = true;
  std::shared_ptr<CollectiveLog> log_;
  Watchdog* watchdog_ = nullptr;
  std::set<const Group*> subgroups_;
  // Held while a collective is signed and started, so that two threads cannot mix up their
  // signatures.
  std::unique_ptr<std::mutex> starting_ = std::make_unique<std::mutex>();
  // The collective log's rolling hash after the latest collective.
  uint64_t signature_ = 0;
  // Whether the host has caught up with every wait of a stream for this group's collectives.
  bool is_settled_ = true;
  int64_t bytes_sent_ = 0;
};

}  // namespace zeroshard
