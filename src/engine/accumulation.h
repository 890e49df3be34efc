#pragma once

#include <optional>

#include "comm/group.h"
#include "comm/task.h"

namespace zeroshard {

/// The micro-batches of this rank since the last update: how many there were, and their weights and
/// losses.
///
/// The sum of all weights is known only at the update. Each backward pass is therefore scaled as if
/// the accumulation had its usual length and every weight were `unit`, and the update corrects the
/// sum.
class Accumulation {
 public:
  /// What the ranks add up or compare at an update. Weights are in units, and a micro-batch without
  /// a weight counts as 1.
  struct Summary {
    double weight = 0;       // Zero if no backward pass has had any weight.
    double loss_weight = 0;  // The part of `weight` that has not been dropped.
    double largest = 0;      // The largest weight, as it was given.
    uint64_t history = 0;    // Differs between ranks that have dropped gradients differently.
    bool has_weighted_loss = false;
    bool has_unweighted_loss = false;
  };

  explicit Accumulation(int64_t length) : length_(length) {}

  /// Call this once, before `add`. `model` is the `OwnedModel::id`.
  void start(const Mesh& mesh, int64_t model, Group& ranks);
  /// Records a backward pass, and returns its weight in units. Until some pass has had a weight
  /// above 0, this waits for the other ranks.
  double add(const at::Tensor& loss, std::optional<double> weight);
  void end_micro_batch();
  /// Records that one parameter's gradient has been dropped.
  void note_dropped(size_t parameter);
  /// Records that all gradients have been dropped. The micro-batches so far still count towards the
  /// next update.
  void forget_losses();
  void restart() { window_ = {}; }

  /// Counts the present micro-batch if it has had a backward pass.
  int64_t micro_batches() const { return window_.ended + (window_.present_weight ? 1 : 0); }
  bool at_last_micro_batch() const { return window_.ended + 1 >= length_; }
  bool is_weighted() const { return window_.weighted.value_or(false); }
  /// Whether the latest backward pass has a weight of 0.
  bool ignores_gradients() const { return window_.present_weight == 0; }
  /// The weighted sum of the losses, divided by the usual length. Undefined if there is no loss.
  const at::Tensor& loss() const { return window_.loss; }
  Summary summary(int64_t micro_batches, bool has_gradients) const;

  /// The largest weight of the earlier updates, or of the first micro-batch that had any. Dividing
  /// by it keeps fp16 gradients in the range that the loss scale was found for. Zero until it is
  /// known.
  double unit() const { return unit_; }
  void set_unit(double unit) { unit_ = unit; }

 private:
  struct Window {
    int64_t ended = 0;      // The micro-batches that `step` has ended.
    int64_t forgotten = 0;  // Those among them whose gradients have been dropped.
    std::optional<bool> weighted;
    std::optional<double>
        present_weight;  // Empty until the present micro-batch has had a backward pass.
    double weight = 0;
    double largest = 0;
    at::Tensor loss;
    uint64_t drops = 0;
  };

  int64_t length_;
  double unit_ = 0;
  Window window_;
  double offered_weight_ = 0;
  std::optional<Task> find_unit_;
};

/// Collective. Returns every rank's number.
std::vector<double> all_gather_number(double own, Group& ranks, const std::string& label);

}  // namespace zeroshard
