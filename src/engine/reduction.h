#pragma once

#include "engine/gradient_store.h"

namespace zeroshard {

/// Parameters whose gradients are reduced together, by one coalesced collective. The parameters of
/// a bucket have the same dtype, process groups and extent.
struct Bucket {
  const ShardedParameter& first() const { return *members.front()->sharded; }

  /// The ranks whose shards make up what the gradients are for.
  Group& shard_group() const {
    return extent == Extent::kWhole ? first().groups().shard : first().expert_groups().holders;
  }

  Extent extent = Extent::kWhole;
  std::vector<ParameterState*> members;
  int64_t elements = 0;
  std::string label;
};

/// The reduction of one bucket. It has two stages: a reduce-scatter within the shard group, and
/// then an all-reduce across the replicas, after which the results are stored.
///
/// If the terms have 16 bits and the sum has 32, the first stage is an all-to-all of the terms,
/// which each rank then adds up. That sends half of the bytes, and rounds nothing to 16 bits.
///
/// On a GPU, both stages are queued at once, and follow each other on side streams. On the CPU, a
/// wait blocks the thread, so the second stage starts only when the caller ends the first.
class Reduction {
 public:
  struct Options {
    at::ScalarType dtype;       // Of the sum.
    at::ScalarType sent_dtype;  // Of the terms on their way.
    double divisor;             // Each rank divides its terms by this power of two.
    bool lasting;               // Whether the members keep their gradient buffers for later steps.
  };

  /// Collective. Takes the members' unreduced gradients, and sends zeros for a member that has
  /// none.
  Reduction(Bucket bucket, const Options& options, const GradientStore& store);

  /// Collective. Waits for the earliest stage that has not ended, and frees the stage's memory. On
  /// a GPU, only the stream on which the reduction began waits.
  void end_stage();
  bool has_ended() const { return stages_ended_ == 2; }

 private:
  /// Moves the members' gradients into `inputs_`, padded and in the dtype in which they are sent.
  void take_inputs(const Options& options, double divisor);
  void start_scatter(const Options& options);
  /// Sends the inputs as one tensor, with a row for each rank.
  void start_packed(const Options& options);
  void start_unsharded_sum(const Options& options);
  /// Allocates `sum_` for the members' chunks, tells the store of each chunk, and returns the
  /// chunks.
  std::vector<at::Tensor> divide_sum(const std::vector<ParameterState*>& members,
                                     const Options& options);
  void expect(ParameterState& state, const at::Tensor& piece, const Options& options);
  void after_scatter();
  void after_sum();

  Bucket bucket_;
  const GradientStore& store_;
  ProcessGroups& groups_;
  Group& shards_;
  int stages_ended_ = 0;

  std::vector<at::Tensor> inputs_;  // Full gradients, which the reduce-scatter reads.
  at::Tensor sum_;                  // The chunks that do not go straight into the store's buffers.
  at::Tensor terms_;                // What an all-to-all brings, with a row for each rank.
  double divisor_;
  std::vector<GradientStore::Arrival> arrivals_;
  Pending pending_;
  // The two stages on a GPU. They are declared last, so that a reduction that is dropped waits for
  // them before their buffers are freed.
  std::optional<SideWork> scattering_;
  std::optional<SideWork> storing_;
};

}  // namespace zeroshard
