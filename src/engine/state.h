#pragma once

#include <mutex>

#include <zeroshard/engine.h>

#include "base/process.h"
#include "checkpoint/save.h"
#include "engine/accumulation.h"
#include "engine/client_optimizer.h"
#include "engine/gradient_sync.h"
#include "engine/monitor.h"
#include "engine/training_state.h"
#include "optim/updater.h"

namespace zeroshard {

/// The engine itself: an OwnedModel, its GradientSync and an Updater, and the counting of steps
/// between them. `Engine` only forwards to this class, so zeroshard/engine.h documents the public
/// methods. Each group of methods below names the file that defines it.
struct Engine::State final {
  // setup.cpp
  /// Collective.
  static std::shared_ptr<State> make(const ModelView& model, const Config& config,
                                     const EngineOptions& options, const EngineUse& use);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() = default;

  // training.cpp
  void backward(const at::Tensor& loss, std::optional<double> weight,
                const BackwardOptions& options);
  void zero_grad();
  StepResult step();
  StepResult end_accumulation();
  void request_stop() { stop_requested_ = true; }
  at::Tensor gradient(const at::Tensor& parameter);
  /// Collective. The inverse of `optimizer_state`, with the same whole tensors on every rank.
  void load_optimizer_state(const at::Tensor& parameter, const NamedTensors& whole);

  // checkpointing.cpp
  fs::path save_checkpoint(const fs::path& folder, const SaveOptions& options);
  LoadedCheckpoint load_checkpoint(const fs::path& folder, const LoadOptions& options);
  void wait_for_checkpoint();

  OwnedModel& model() { return model_; }
  GradientSync& gradients() { return gradients_; }
  const Mesh& mesh() const { return mesh_; }
  const TrainingPlan& plan() const { return plan_; }
  int64_t steps() const { return counters_.steps; }
  void log(const std::string& name, double value) { monitor_.log(steps(), {{name, value}}); }

  const Creator creator;
  std::recursive_mutex calls;  // Held during each call of the public class.

 private:
  // setup.cpp
  struct Setup;
  State(ModelView model, Setup setup, const EngineOptions& options, const EngineUse& use);
  /// Reads the client's groups again, and gives optimizer state to the parameters that need it now.
  void follow_groups();
  void prepare_optimizer_states();

  // training.cpp
  bool has_plain_loop() const { return gradients_.driver() == GradientSync::Driver::kAutograd; }
  void follow_zero_grad();
  std::string label_of_step() const;
  StepResult update(int64_t micro_batches);
  /// Collective. Returns false, after dropping the gradients, if there is nothing to update with.
  bool accept(const StepTotals& totals);
  std::vector<ParameterState*> update_shards(double scale, const std::vector<double>& rates);
  void restart_accumulation(double earlier_scale);
  double learning_rate(size_t group) const;
  void skip_step(double norm, bool is_curable);
  bool has_failed_save() const { return background_save_ && background_save_->failed(); }

  // checkpointing.cpp
  class TrainingLoad;
  TrainingState training_state() const {
    return {counters_, gradients_.loss_scale(), updater_.groups(), accumulation_.unit()};
  }

  /// Frees the idle gather buffers, when everything that could hold one has been destroyed.
  struct PoolTrimmer {
    void operator()(BufferPool* pool) const { pool->trim(); }
  };

  Mesh mesh_;
  std::shared_ptr<bool> marks_mesh_ = mesh_.impl().engines;
  TrainingPlan plan_;
  std::unique_ptr<BufferPool, PoolTrimmer> trims_pool_;
  decltype(EngineOptions::schedule) schedule_;
  std::shared_ptr<ClientOptimizer> client_;
  bool saves_at_any_time_;
  Monitor monitor_;

  OwnedModel model_;
  Updater updater_;
  GradientSync gradients_;

  size_t groups_in_use_ =
      1;  // The last parameter group is unused until it has a trained parameter.
  Counters counters_;
  Accumulation accumulation_;
  bool stop_requested_ = false;
  FolderClaims claims_;
  std::unique_ptr<BackgroundSave> background_save_;
};

}  // namespace zeroshard
