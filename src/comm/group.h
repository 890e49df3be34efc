#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace c10d {
class Backend;
class Work;
}  // namespace c10d

namespace zeroshard {

class Group;
class CollectiveLog;
class Watchdog;

/// A collective in flight.
class Pending {
 public:
  Pending() = default;
  /// On CUDA this blocks the current stream, and on the CPU the thread.
  void wait();

 private:
  friend class Group;
  Group* group_ = nullptr;
  std::shared_ptr<c10d::Work> work_;
  std::string label_;
};

/// Some ranks of the job, and the collectives between them. Every call below is collective. A
/// label says what a call is for: it is hashed into the log and quoted when ranks disagree.
/// Tensors are contiguous and on `device()`. Groups live until the process exits.
class Group {
 public:
  /// This rank alone. Its collectives are copies.
  explicit Group(at::Device device);
  Group(at::Device device, const c10::intrusive_ptr<c10d::Backend>& backend,
        std::shared_ptr<CollectiveLog> log, Watchdog* watchdog);

  int rank() const { return rank_; }
  int size() const { return size_; }
  at::Device device() const { return device_; }
  std::string backend_name() const;
  /// Collectives so far, and the payload that this rank sent in them with an ideal algorithm.
  int64_t collectives() const;
  int64_t bytes_sent() const { return bytes_sent_; }

  /// Makes `all_gather_object` check a group of some of these ranks as well. All of its members
  /// call this.
  void add_subgroup(const Group& subgroup);

  [[nodiscard]] Pending all_gather(at::Tensor whole, at::Tensor own, std::string label);
  /// Sums. If `whole` is shorter than `size()` times `own`, the rest counts as zeros.
  [[nodiscard]] Pending reduce_scatter(at::Tensor own, at::Tensor whole, std::string label);
  [[nodiscard]] Pending all_reduce(const at::Tensor& tensor, std::string label);
  [[nodiscard]] Pending broadcast(const at::Tensor& tensor, int root, std::string label);

  /// Overwrites contiguous tensors on any device with the first rank's. Small ones share a
  /// collective, and large ones go in pieces.
  void broadcast_coalesced(const std::vector<at::Tensor>& tensors, const std::string& label);
  /// Every rank's message. Blocks the host, and proves that the ranks have agreed on all their
  /// collectives so far, also in the subgroups. Messages of up to `usual_bytes` take one collective
  /// and longer ones two.
  std::vector<std::string> all_gather_object(std::string_view message, const std::string& label,
                                             int64_t usual_bytes = 48);
  /// Proves that the collectives so far delivered what they should. NCCL needs a collective for
  /// that, since it also finishes calls that were mismatched or aborted. The host's transports do
  /// not.
  void confirm(const std::string& label);
  /// Throws on every rank, quoting the first difference, unless all pass the same lines.
  void agree(const std::vector<std::string>& lines, const std::string& label,
             std::string_view remedy);
  /// Runs local work. If it throws on any rank, throws that message on all.
  void run_or_fail_all(const std::string& label, const std::function<void()>& work);
  /// Like `run_or_fail_all`, for work that only the first rank does, and that may outlast the
  /// timeout. Each call of the function that `work` is given shows that the work goes on, and
  /// restarts the timeout.
  void run_on_first_rank(const std::string& label,
                         const std::function<void(const std::function<void()>& goes_on)>& work);
  /// Copies to the host a tensor that may be queued behind collectives, under the watchdog.
  at::Tensor to_host(const at::Tensor& tensor, const std::string& label);

 private:
  friend class Pending;
  using Start = std::function<c10::intrusive_ptr<c10d::Work>()>;

  Pending begin(std::string label, const at::Tensor& whole, int64_t sent, const Start& start);
  void guarded(const std::string& label, const std::function<void()>& blocking);
  uint64_t subgroup_balance() const;
  [[noreturn]] void fail_as_diverged(const std::string& who, const std::string& label);
  at::Tensor gather_bytes(std::string record, const std::string& label);

  at::Device device_;
  int rank_ = 0;
  int size_ = 1;
  std::shared_ptr<c10d::Backend> backend_;
  std::shared_ptr<CollectiveLog> log_;
  Watchdog* watchdog_ = nullptr;
  std::set<const Group*> subgroups_;
  uint64_t signature_ = 0;
  int64_t bytes_sent_ = 0;
};

/// Runs `work`, and returns the message of what it threw, to be passed to the other ranks.
std::optional<std::string> failure_of(const std::function<void()>& work);

}  // namespace zeroshard
