// The parts with which a model follows the config's switches for long sequences. The built-in
// models and those of transformers use them by themselves. `tiled` is in zeroshard/recompute.h.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include <zeroshard/export.h>

namespace zeroshard {

/// What the configs of a model's scope and engine ask for.
struct ZEROSHARD_API LongSequences {
  /// Takes any parameter of the model. For an ordinary tensor, everything is off.
  static LongSequences of(const at::Tensor& parameter);

  int parallel_size = 1;
  bool tiled_loss = false;
  bool tiled_mlp = false;
  bool offload_activations = false;
};

/// How a model gets its logits from the product of its hidden states and its head.
struct LogitOptions {
  std::optional<at::Tensor> bias;
  /// Multiplies the logits, after the bias has been added.
  double scale = 1;
  /// If above 0, a scaled logit x becomes `soft_cap * tanh(x / soft_cap)`.
  double soft_cap = 0;
};

/// Returns the sum of the cross-entropies of the logits `linear(hidden, weight)`, which exist only
/// for a tile of tokens at a time. Each tile's gradients are computed at once, so nothing is
/// computed twice. Targets of -100 are ignored. The result has no second derivative.
ZEROSHARD_API at::Tensor tiled_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                             const at::Tensor& targets,
                                             const LogitOptions& options = {});

/// One forward pass under Ulysses sequence parallelism. The ranks of a sequence-parallel group have
/// the same batch. Each computes a part of its positions, and in attention a part of the heads. All
/// must then run backward from the same loss, or none.
///
/// A split that has been default-constructed, or whose degree is 1, changes nothing.
class ZEROSHARD_API SequenceSplit {
 public:
  /// Takes the query, keys and values of the heads from `first_head` on, at all positions.
  using Attention = std::function<at::Tensor(const at::Tensor& query, const at::Tensor& keys,
                                             const at::Tensor& values, int64_t first_head)>;

  SequenceSplit() = default;
  /// Divides `length` positions by the degree that `parameter`'s model has. `tokens` are integers
  /// from the batch, by which the ranks check that they have the same one. If they do not, that is
  /// an error in grad mode. Without grad mode, or if some rank does not make the call, each rank
  /// takes whole sequences.
  SequenceSplit(const at::Tensor& parameter, int64_t length, const std::vector<at::Tensor>& tokens);

  /// The number of parts.
  int size() const;
  /// Returns this rank's part of `whole`, whose dimension `dim` has the positions. All parts are
  /// equally long. The last are filled up with `padding`, or else with the last position. The
  /// gradient of `whole` is right as the mean over the group, which the engine takes for weights.
  at::Tensor cut(const at::Tensor& whole, int64_t dim,
                 const std::optional<at::Scalar>& padding = std::nullopt) const;
  /// The inverse of `cut`.
  at::Tensor join(const at::Tensor& part, int64_t dim) const;
  /// Returns the sum of `term` over the group.
  at::Tensor sum(const at::Tensor& term) const;
  /// Runs `attention` on whole sequences, and returns its result for this rank's positions. All
  /// tensors are [batch, heads, positions, head size]. The keys and values may have fewer heads
  /// than the query, which must have at least one for each rank.
  at::Tensor attend(const at::Tensor& query, const at::Tensor& keys, const at::Tensor& values,
                    const Attention& attention) const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace zeroshard
