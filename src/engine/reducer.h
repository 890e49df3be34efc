#pragma once

#include <unordered_set>

#include "device/stopwatch.h"
#include "engine/reduction.h"

namespace zeroshard {

/// Sums gradients over the data-parallel ranks while backward runs. The Schedule names the
/// parameters in one order on all ranks. They fill buckets in that order, and each full bucket
/// takes one `Reduction`. A rank sends zeros for a parameter for which it has no gradient yet.
class Reducer {
 public:
  /// `ranks` holds the data-parallel ranks.
  Reducer(ParameterStates& parameters, const TrainingPlan& plan, Group& ranks, Stopwatch& stopwatch,
          std::shared_ptr<SwapFile> swap = nullptr)
      : parameters_(parameters),
        plan_(plan),
        ranks_(ranks),
        stopwatch_(stopwatch),
        store_(plan, std::move(swap)) {}

  /// Call this once, when the parameters have their dtypes.
  void start();
  /// Prepares for a pass that gives gradients, on this rank or on another.
  void begin_pass();
  /// Adds a gradient from autograd, times `factor`, to this rank's own sum.
  Extent take(ParameterState& state, at::Tensor gradient, double factor);
  /// Collective. Puts the parameter into a bucket, and starts reducing that if it is full.
  void add_to_bucket(ParameterState& state, Extent extent);
  /// Like `add_to_bucket`, on a rank that neither gives a term nor keeps its part of the sum.
  void add_for_others(ParameterState& state, Extent extent);
  /// Collective. Reduces the buckets that are not full, and waits for all reductions.
  void end_pass();

  /// Makes `gradient` this rank's only term of the parameter's sum.
  void assign(ParameterState& state, const at::Tensor& gradient);
  /// Overwrites this rank's range of the reduced gradient.
  void replace(ParameterState& state, const at::Tensor& values) const;
  /// Makes the reduced gradient zeros if it has no values, as after `zero` before any reduction.
  void require_values(ParameterState& state) const;
  /// Forgets the parameter's gradient so far.
  void drop(ParameterState& state) const;
  /// Replaces the parameter's gradient so far with zeros.
  void zero(ParameterState& state) const;
  /// Blocks until the host may use the offloaded gradients.
  void wait_for_downloads() const;
  /// Forgets all gradients.
  void clear();

  /// Whether a backward pass has run since `clear`.
  bool has_gradients() const { return has_gradients_; }
  /// What the reduced gradients have been divided by, so that a sum over the ranks fits in fp16.
  double divisor() const { return divisor_; }

 private:
  /// Takes a bucket out of `open_buckets_`, and reduces it.
  void close(std::vector<Bucket>::iterator bucket);
  /// `is_last` says that the activations have been freed by now.
  void reduce(Bucket bucket, bool is_last);
  at::ScalarType reduction_dtype(const ShardedParameter& parameter) const;
  /// Whether the bucket's members keep their gradient buffers from one update to the next.
  bool has_lasting_buffers(const Bucket& bucket, bool is_last) const;
  /// Ends one more stage of each reduction in flight.
  void advance_reductions();
  void finish_reductions();

  ParameterStates& parameters_;
  const TrainingPlan& plan_;
  Group& ranks_;
  Stopwatch& stopwatch_;
  GradientStore store_;
  double divisor_ = 1;
  std::unordered_set<const ParameterState*> lasting_;
  bool has_gradients_ = false;

  // The state of the present pass.
  int64_t trained_elements_ = 0;
  int64_t added_elements_ = 0;
  std::vector<Bucket> open_buckets_;  // One for each set of groups, dtype and extent.
  /// The parameters that are in an open bucket, or whose reduction may be in flight.
  std::unordered_set<const ParameterState*> added_;
  /// Those that `add_for_others` has added, and the states that take their place in a reduction.
  std::unordered_set<const ParameterState*> for_others_;
  std::deque<ParameterState> stand_ins_;
  std::deque<Reduction> reductions_;
  HomeStream stream_;  // The stream on which the pass began.
};

}  // namespace zeroshard
