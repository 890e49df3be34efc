#pragma once

#include <thread>

#include "engine/buffer_keeper.h"
#include "engine/gradient_marker.h"
#include "engine/gradient_tasks.h"
#include "engine/guard_replay.h"
#include "engine/owned_model.h"

namespace zeroshard {

/// Carries a model's gradients from autograd to their shards, and shows them in `grad()`. It owns
/// the hooks, the Reducer and its tasks, the markers and the loss scale. A BackwardPass drives it.
class GradientSync {
 public:
  /// Whose backward passes give the model its gradients.
  enum class Driver : uint8_t { kEngine, kAutograd };
  /// What the program has done to the gradients through `grad()`, as by `zero_grad`.
  struct Changes {
    std::vector<size_t> dropped;  // The parameters whose gradients were zeroed, reset or replaced.
    bool are_all_dropped = false;
  };

  /// `save_failed` gives this rank's vote in `GradientValues::totals`.
  GradientSync(OwnedModel& model, Driver driver, std::function<bool()> save_failed);
  GradientSync(const GradientSync&) = delete;
  GradientSync& operator=(const GradientSync&) = delete;
  ~GradientSync();

  /// Call this once, when the model has been taken over. `engine` is what owns this object.
  void start(std::weak_ptr<void> engine);
  /// Starts taking the gradients of the parameters that have come to require them.
  void follow_requires_grad();
  /// Applies to the real gradients what has been done to `grad()`.
  Changes follow_grads();
  /// Does to every `grad()` what a module's `zero_grad` does.
  void reset_grads();
  /// Forgets all gradients.
  void clear();
  /// Call this after an update, applied or not, which has begun with the loss scale `earlier`.
  void after_step(double earlier_scale);

  /// If false, a pass below stage 2 only adds up its gradients on this rank, as under `no_sync`.
  void set_reduces(bool reduces) { reduces_ = reduces; }
  bool reduces() const { return reduces_; }
  /// If true, a pass's gradients are left out, as for a micro-batch of weight 0.
  void set_ignores(bool ignores) { ignores_ = ignores; }

  Driver driver() const { return driver_; }
  bool has_gradients() const { return reducer_.has_gradients(); }
  /// Whether there are gradients that no step has used yet.
  bool awaits_step() const { return has_gradients() && !has_stepped_; }
  /// Whether some of those are from a backward pass that this rank has run itself.
  bool own_pass_awaits_step() const { return awaits_step() && has_own_pass_; }
  /// Whether another engine's backward pass has reached the model since this one's own.
  bool was_passed_through() const { return passed_through_; }
  /// Reduces the gradients that have only been added up on this rank, if any.
  void flush() { tasks_->flush(); }
  /// The backward passes that have thrown since the last step, and so have dropped all gradients.
  uint64_t failures() const { return failures_; }
  void require_values(ParameterState& state) const { reducer_.require_values(state); }
  GradientValues& values() { return values_; }
  LossScale& loss_scale() { return loss_scale_; }
  const LossScale& loss_scale() const { return loss_scale_; }

 private:
  friend class BackwardPass;

  bool is_reached_by(const Graph& graph) const;
  bool owns(const at::Tensor& leaf) const {
    return model_.index().contains(ShardedParameter::of(leaf));
  }
  /// Before a pass that may give the model gradients: makes room for them in `grad()`.
  void expect_gradients();
  /// `scale` is what the pass's loss has been multiplied by.
  void begin_pass(const Graph& graph, bool accumulates, double scale);
  /// Call this when autograd has returned.
  void finish_pass(const Graph& graph);
  /// Call this last, whether or not the pass has begun or succeeded.
  void end_pass(bool has_failed);

  /// Whether this rank's passes send their gradients as they come.
  bool sends() const;
  /// Tells the model's passes that run different tasks apart.
  uint64_t variant() const;
  void before_reductions();
  void after_reductions();
  Changes find_changes();
  void receive(size_t parameter, at::Tensor gradient);
  /// Whether backward must gather the region's parameters as one unit.
  bool replays(const GuardedRegion& region) const;

  struct Pass {
    bool accumulates;
    double factor;  // Takes a gradient from the pass's scale to this model's.
    std::optional<GuardReplay> replay;
    std::optional<BufferKeeper> buffers;
  };

  OwnedModel& model_;
  Driver driver_;
  std::weak_ptr<void> engine_;
  std::thread::id thread_ = std::this_thread::get_id();
  LossScale loss_scale_;
  Reducer reducer_;
  GradientValues values_;
  std::map<size_t, GradientMarker> markers_;  // By the index of each trained parameter.
  std::optional<GuardedRegionQueue> guarded_regions_;
  std::unique_ptr<Pass> pass_;
  bool expects_gradients_ = false;
  bool reduces_ = true;
  bool ignores_ = false;
  bool has_stepped_ = false;
  bool has_own_pass_ = false;
  bool passed_through_ = false;
  bool has_received_ = false;  // Whether a reduction has run, for which no marker has been shown.
  uint64_t failures_ = 0;
  Changes unreported_;  // Found while this rank served another's pass.
  std::optional<GradientTasks> tasks_;
};

}  // namespace zeroshard
