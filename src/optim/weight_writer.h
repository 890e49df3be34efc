#pragma once

#include <map>

#include "device/piece_stream.h"
#include "kernels/update.h"
#include "optim/optimizer_state.h"

namespace zeroshard {

/// Runs the fused kernel on a rank's master weights, wherever they are kept, and carries the new
/// values to the shards. Those are in place only after `finish`.
class WeightWriter {
 public:
  /// Applies `rule` to the weights, and to as many of the state's moments as the rule has.
  void update(const ShardedParameter& parameter, const OptimizerState& state,
              const LocalVector& gradient, const UpdateRule& rule);
  /// For master weights that have been changed in another way.
  void publish(const ShardedParameter& parameter, const OptimizerState& state);
  /// Updates the last pieces of state on disk. Launches the updates on a GPU, all together, and
  /// makes the current stream wait for the weights that are being uploaded. The host does not wait.
  void finish();

 private:
  /// Updates `tensors`, which are one piece of the parameter's vectors, and that piece of `shard`.
  void write_piece(const ShardedParameter& parameter, Update tensors, const at::Tensor& shard);

  PieceStream stream_;
  std::vector<Update> queued_;                  // The updates for the next launch on the GPU.
  std::map<const SideStream*, Fence> uploads_;  // The end of the latest upload on each stream.
};

}  // namespace zeroshard
