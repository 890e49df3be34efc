#pragma once

#include <condition_variable>
#include <deque>

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "simulator/streams.h"
#include "simulator/wire.h"

namespace zeroshard::simulator {

struct Collective {
  enum class Kind : uint8_t { kAllGather, kReduceScatter, kAllReduce, kBroadcast, kAllToAll };

  Kind kind;
  at::Tensor output;
  at::Tensor input;
  int64_t root = 0;
  // For an all-to-all: the elements from and for each member.
  std::vector<int64_t> received;
  std::vector<int64_t> sent;
};

/// NCCL's communicator. A thread stands in for its kernels, and runs them in the order of the
/// calls. A communicator lives until the process exits.
class Communicator {
 public:
  /// Blocks the host until every member has arrived, as ncclCommInitRank does.
  Communicator(c10d::Store& store, int rank, int size, c10::Device device);

  /// Queues the collectives on `stream` as one kernel, and returns at once.
  Launch launch(std::vector<Collective> group, c10::Stream stream);
  /// Ends all kernels, present and future, as if they had succeeded. Their output is garbage.
  void abort() { wire_->abort(); }

 private:
  struct Kernel {
    Clock after;
    Launch launch;
    std::vector<Collective> shadows;  // They do not keep the device's allocations alive.
  };

  std::string describe(const Collective& collective) const;
  [[noreturn]] void serve();
  bool run(const Launch& launch, const Collective& collective);
  bool run_all_to_all(const Collective& collective);
  void sum(const at::Tensor& out, int64_t offset, int last_member) const;

  int rank_;
  int size_;
  uint64_t id_ = 0;
  std::optional<Wire> wire_;
  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<Kernel> queue_;
};

}  // namespace zeroshard::simulator
