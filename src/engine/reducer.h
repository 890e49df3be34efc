#pragma once

#include "device/stopwatch.h"
#include "engine/graph.h"
#include "engine/reduction.h"

namespace zeroshard {

/// Sums gradients over the data-parallel ranks while backward runs. Each bucket takes one
/// `Reduction`.
///
/// Buckets are reduced in one fixed order, and a rank sends zeros for a parameter that it did not
/// use. Ranks may therefore produce their gradients in any order.
///
/// The order comes from the graph of the first backward pass. PyTorch's reentrant checkpointing
/// computes gradients in nested passes, which that graph does not show. If the graph lacks a
/// trained parameter, the reducer therefore watches the first pass, and plans again from what it
/// saw.
class Reducer {
 public:
  /// `ranks` holds the data-parallel ranks, which agree on the buckets in the first backward pass.
  Reducer(ParameterStates& parameters, const TrainingPlan& plan, Group& ranks, Stopwatch& stopwatch,
          std::shared_ptr<SwapFile> swap = nullptr)
      : parameters_(parameters),
        plan_(plan),
        ranks_(ranks),
        stopwatch_(stopwatch),
        store_(plan, std::move(swap)) {}

  /// Prepares for the backward pass of `graph`. The plan decides whether a pass that is not the
  /// last before an update reduces its gradients, or only adds them up on this rank.
  void begin_backward(const Graph& graph, bool last_micro_batch);
  /// Makes the parameter's bucket wait for `release`, and not for this rank's gradient. That is for
  /// a parameter that some ranks may use while others do not. Holds nest.
  void hold(ParameterState& state);
  void release(ParameterState& state);
  /// Takes a gradient from autograd, and starts reducing the buckets that are now ready.
  void post_backward(ParameterState& state, at::Tensor gradient);
  /// Like `post_backward`, for a gradient that is to be left out.
  void note_delivered(ParameterState& state);
  /// Reduces the remaining buckets, and waits for all reductions.
  void end_backward();
  /// Reduces the gradients that have only been added up on this rank, if there are any.
  void flush();
  /// Makes `gradient` this rank's only term of the parameter's sum. All ranks must do that alike.
  void assign(ParameterState& state, const at::Tensor& gradient);
  /// Overwrites this rank's range of the reduced gradient.
  void replace(ParameterState& state, const at::Tensor& values) const;
  /// Forgets the parameter's gradient so far.
  void drop(ParameterState& state) const;
  /// Replaces the parameter's gradient so far with zeros.
  void zero(ParameterState& state) const;
  /// Blocks until the host may use the offloaded gradients.
  void wait_for_downloads() const;
  /// Forgets all gradients.
  void clear();
  /// Makes the next backward pass plan the buckets again, because another parameter is now trained.
  void forget_buckets() { buckets_.clear(); }

  /// Whether a backward pass has run since `clear`.
  bool has_gradients() const { return has_gradients_; }
  /// What the reduced gradients have been divided by, so that a sum over the ranks fits in fp16.
  double divisor() const { return divisor_; }

 private:
  /// How close one parameter is to being ready in this backward pass.
  struct Readiness {
    size_t bucket = 0;
    /// The number of gradients that autograd has yet to deliver or, if `held`, of releases to come.
    int missing = 0;
    bool held = false;
    bool is_in_graph = false;
    /// How many gradients nested passes and the outer one have been seen to deliver together.
    int learned = 0;
    Delivery seen;  // In the pass that is being watched.
  };

  void plan_from_graph(const Graph& graph);
  void plan_from_watched_pass();
  void make_buckets(std::span<const Delivery> deliveries);
  void reduce_alone(ParameterState& state);
  void reduce_remaining();
  void count_down(Readiness& readiness);
  void reduce(const Bucket& bucket);
  at::ScalarType reduction_dtype(const ShardedParameter& parameter) const;
  /// Whether the bucket's members keep their gradient buffers from one update to the next.
  bool has_lasting_buffers(const Bucket& bucket) const;
  bool has_lasting_buffer(const ParameterState& state) const;
  /// Ends one more stage of each reduction in flight.
  void advance_reductions();
  void finish_reductions();

  ParameterStates& parameters_;
  const TrainingPlan& plan_;
  Group& ranks_;
  Stopwatch& stopwatch_;
  GradientStore store_;
  std::vector<Bucket> buckets_;
  double divisor_ = 1;
  bool lacks_plan_ = false;  // Whether the buckets were made with no graph to go by.
  bool watches_ = false;     // Whether the buckets will be planned again after this pass.
  int64_t deliveries_ = 0;   // In all passes so far.

  // The state of the present backward pass.
  std::unordered_map<const ParameterState*, Readiness> readiness_;
  std::vector<int> unready_members_;  // For each bucket.
  size_t next_bucket_ = 0;
  std::deque<Reduction> reductions_;
  HomeStream stream_;     // The stream on which backward was called.
  bool reduces_ = false;  // If false, this pass only adds up its gradients.

  bool has_unreduced_ = false;
  bool has_gradients_ = false;
};

}  // namespace zeroshard
