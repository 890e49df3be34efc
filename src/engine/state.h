#pragma once

#include <zeroshard/engine.h>

#include "checkpoint/save.h"
#include "engine/gradient_hook.h"
#include "engine/monitor.h"
#include "engine/prefetcher.h"
#include "engine/reducer.h"
#include "engine/training_state.h"
#include "parameter/owner.h"

namespace zeroshard {

/// The engine itself. `Engine` only forwards to this class, so zeroshard/engine.h documents the
/// public methods. Each group of methods below names the file that defines it.
struct Engine::State final : private ParameterOwner {
  // setup.cpp
  State(const ModelView& model, const Config& config, const EngineOptions& options);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() override = default;

  // training.cpp
  void backward(const at::Tensor& loss);
  StepResult step();

  // state_dict.cpp
  StateDict state_dict(const StateDictOptions& options) const;
  void load_state_dict(const StateDict& given, const LoadStateDictOptions& options);
  StateDict local_state_dict(const LocalStateDictOptions& options) const;
  void load_local_state_dict(const StateDict& given);
  at::Tensor gradient(const at::Tensor& parameter);
  StateDict optimizer_state(const at::Tensor& parameter) const;

  // checkpointing.cpp
  fs::path save_checkpoint(const fs::path& folder, const SaveOptions& options);
  LoadedCheckpoint load_checkpoint(const fs::path& folder, const LoadOptions& options);
  void wait_for_checkpoint();

  // stats.cpp
  EngineStats stats() const;

  const Mesh& mesh() const { return mesh_; }
  const TrainingPlan& plan() const { return plan_; }
  at::Device device() const { return groups_.device(); }
  int64_t steps() const { return counters_.steps; }
  void log(const std::string& name, double value) { monitor_.log(steps(), {{name, value}}); }

 private:
  // setup.cpp
  struct Setup;
  State(ModelView model, Setup setup, const EngineOptions& options);
  void shard_parameters(std::vector<ModelParameter>& parameters, const EngineOptions& options);
  void attach_parameters();
  void synchronize_ranks();

  // ownership.cpp: what the lower layers call, through ParameterOwner.
  void start_unshard(ShardedParameter& parameter) override;
  bool expects(const ShardedParameter& parameter) const override;
  Stopwatch& stopwatch() override;
  void after_guarded_write(ShardedParameter& parameter) override;
  void add_guarded_region(const std::shared_ptr<GuardedRegion>& region) override;
  at::Tensor master(const ShardedParameter& parameter) override;
  void refuse_if_half_loaded(std::string_view use) const override;
  void before_write(std::string_view use) override;
  void after_write() override;
  void after_failed_write() override;

  // training.cpp
  void post_backward(ParameterState& state, at::Tensor gradient);
  double learning_rate(size_t group) const;
  void update(StepResult& result, const std::vector<double>& rates);
  void all_gather_weights(Parameters parameters);
  void skip_step(double norm);
  /// The factor that turns a reduced gradient into the mean gradient of the unscaled loss.
  double gradient_scale() const {
    return reducer_.divisor() / (loss_scale_.value * mesh_.data_size());
  }

  // state_dict.cpp
  const ParameterState& trained_state_of(const at::Tensor& parameter, std::string_view use) const;
  at::Device state_dict_device() const;

  // checkpointing.cpp
  class TrainingLoad;
  TrainingState training_state() const { return {counters_, loss_scale_, optimizer_.groups()}; }

  /// Frees the idle gather buffers, when everything that could hold one has been destroyed.
  struct PoolTrimmer {
    void operator()(BufferPool* pool) const { pool->trim(); }
  };

  ModelView model_;
  Mesh mesh_;
  TrainingPlan plan_;
  /// For collectives over the whole model. Gathers and reductions use each parameter's own groups.
  ProcessGroups& groups_;
  std::unique_ptr<BufferPool, PoolTrimmer> trims_pool_;
  decltype(EngineOptions::schedule) schedule_;

  ParameterStates parameters_;
  ParameterIndex index_;
  std::vector<ParameterPtr> persistent_;
  Optimizer optimizer_;
  Monitor monitor_;
  Reducer reducer_;
  Prefetcher prefetcher_;
  LossScale loss_scale_;
  Counters counters_;

  // Since the last update.
  int64_t micro_steps_ = 0;
  at::Tensor loss_sum_;  // Of this rank.
  std::vector<std::shared_ptr<GuardedRegion>> guarded_regions_;

  bool in_backward_ = false;
  /// What a load that failed halfway has left as a mixture of old and new values.
  struct {
    bool weights = false;
    bool optimizer = false;
  } half_loaded_;

  // Destroying these two gives the model back, even if the constructor throws. They come after the
  // members that the model's parameters call into, and so are destroyed before those.
  std::vector<ShardedParameter::Attachment> attachments_;
  std::deque<GradientHook> hooks_;
  std::unique_ptr<BackgroundSave> background_save_;
};

}  // namespace zeroshard
