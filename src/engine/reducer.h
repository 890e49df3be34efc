#pragma once

#include "config/settings.h"
#include "engine/gradient_store.h"
#include "engine/graph.h"

namespace zeroshard {

/// Sums gradients over the ranks while backward runs: a reduce-scatter within the shard group, then
/// an all-reduce across replicas. Buckets go in one fixed order, with zeros for what a rank did not
/// use, so ranks may produce their gradients in any order.
class Reducer {
 public:
  Reducer(std::deque<ParameterState>& slots, ProcessGroups& groups, const Settings& settings);

  /// Prepares for the backward pass of `graph`. Unless it `sends`, gradients only add up locally.
  void begin(const Graph& graph, bool sends);
  /// Makes the slot's readiness independent of this rank's graph: it is ready at `release`.
  void hold(ParameterState& slot);
  void release(ParameterState& slot);
  void arrive(ParameterState& slot, at::Tensor gradient);
  void end();
  /// Sends what has only been added up locally.
  void flush();
  /// Whether a backward pass has run since `clear`.
  bool has_gradients() const { return has_gradients_; }
  /// What the sums over the ranks have been divided by, so that they fit in fp16.
  double divisor() const { return divisor_; }
  /// Forgets all gradients.
  void clear();

 private:
  struct Bucket {
    std::vector<ParameterState*> slots;
    int64_t width = 0;  // The sum of the slots' chunks.
    std::string label;
    int waiting = 0;  // Slots that are not ready.
  };
  struct Progress {
    size_t bucket = 0;
    int missing = 0;  // Leaves whose gradient is still to come, or holds.
    bool held = false;
  };
  struct Flight {
    const Bucket* bucket;
    at::Tensor sum;
    Pending pending;
  };

  void plan(const Graph& graph);
  void count_down(Progress& progress);
  void send_ready();
  void send(const Bucket& bucket);
  at::ScalarType reduction_dtype(at::ScalarType gradient_dtype) const;
  at::Tensor take_local_sum(ParameterState& slot, at::ScalarType dtype) const;
  at::Tensor pack(const Bucket& bucket, at::ScalarType dtype);
  void land(size_t left);

  std::deque<ParameterState>& slots_;
  ProcessGroups& groups_;
  const Settings& settings_;
  GradientStore store_;
  std::vector<Bucket> buckets_;
  std::unordered_map<const ParameterState*, Progress> progress_;
  std::deque<Flight> flights_;
  HomeStream stream_;  // The one on which backward was called.
  double divisor_ = 1;
  size_t next_bucket_ = 0;
  bool sends_ = false;
  bool unsent_ = false;
  bool has_gradients_ = false;
};

}  // namespace zeroshard
