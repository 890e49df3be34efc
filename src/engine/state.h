#pragma once

#include <mutex>

#include <zeroshard/engine.h>

#include "base/process.h"
#include "checkpoint/save.h"
#include "engine/accumulation.h"
#include "engine/grad_norm.h"
#include "engine/monitor.h"
#include "engine/prefetcher.h"
#include "engine/reducer.h"
#include "engine/training_state.h"
#include "model/model_record.h"
#include "model/shard_model.h"
#include "optim/updater.h"
#include "parameter/guarded_region.h"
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

  // backward.cpp
  void backward(const at::Tensor& loss, std::optional<double> weight,
                const BackwardOptions& options);
  void zero_grad();

  // training.cpp
  StepResult step();
  StepResult end_accumulation();
  void request_stop() { stop_requested_ = true; }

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
  /// Call this while handling an exception. If an allocation has failed, throws that error with
  /// what the engine holds and the next setting to try. Otherwise does nothing.
  void explain_if_out_of_memory() const;

  const Mesh& mesh() const { return mesh_; }
  const TrainingPlan& plan() const { return plan_; }
  at::Device device() const { return groups_.device(); }
  int64_t steps() const { return counters_.steps; }
  void log(const std::string& name, double value) { monitor_.log(steps(), {{name, value}}); }

  const Creator creator;
  std::recursive_mutex calls;  // Held during each call of the public class.

 private:
  // setup.cpp
  struct Setup;
  State(ModelView model, Setup setup, const EngineOptions& options);
  void shard_parameters(std::vector<ModelParameter>& parameters, const EngineOptions& options,
                        ModelBackup& backup);
  void require_disk_space() const;
  void attach_parameters();
  void synchronize_ranks();
  void follow_requires_grad(ParameterState& state);
  void start_training(ParameterState& state);

  // ownership.cpp: what the lower layers call, through ParameterOwner.
  void start_unshard(ShardedParameter& parameter) override;
  bool expects(const ShardedParameter& parameter) const override;
  Stopwatch& stopwatch() override;
  void after_guarded_write(ShardedParameter& parameter) override;
  LocalVector master(const ShardedParameter& parameter) override;
  at::ScalarType given_dtype(const ShardedParameter& parameter) const override;
  void refuse_if_half_loaded(std::string_view use) const override;
  void refuse_if_model_changed() const override { record_.check(model_); }
  void before_write(std::string_view use) override;
  void after_write() override;
  void after_failed_write() override;
  /// Reshards what has been gathered between uses. Throws if the weights may not change now.
  void release_weights(std::string_view use);

  /// Blocks until offloaded state has been written. Throws if the disk has failed.
  void flush_swap_files() const;

  // backward.cpp
  void follow_model();
  void follow_zero_grad();
  void run_backward(const at::Tensor& scaled, const BackwardOptions& options);
  void post_backward(ParameterState& state, at::Tensor gradient);
  bool replays(const GuardedRegion& region) const;
  void refuse_in_backward(std::string_view use) const;

  // training.cpp
  StepResult finish_accumulation(int64_t micro_batches);
  void restart_accumulation();
  double learning_rate(size_t group) const;
  void update(const StepTotals& totals, const std::vector<double>& rates, StepResult& result);
  void all_gather_weights(Parameters parameters);
  void skip_step(double norm);
  /// The factor that turns a reduced gradient into the mean gradient of the unscaled loss. `weight`
  /// is the mean of the ranks' `Accumulation::Summary::weight`.
  double gradient_scale(double weight) const {
    return reducer_.divisor() / (loss_scale_.value * mesh_.data_size()) *
           (static_cast<double>(plan_.accumulation) / weight);
  }

  // state_dict.cpp
  const ParameterState& trained_state_of(const at::Tensor& parameter, std::string_view use) const;
  at::Device state_dict_device() const;

  // checkpointing.cpp
  class TrainingLoad;
  TrainingState training_state() const {
    return {counters_, loss_scale_, updater_.groups(), accumulation_.unit()};
  }

  std::set<SwapFile*> swap_files() const {
    std::set files{weight_swap_.get(), updater_.swap().get()};
    files.erase(nullptr);
    return files;
  }

  /// Frees the idle gather buffers, when everything that could hold one has been destroyed.
  struct PoolTrimmer {
    void operator()(BufferPool* pool) const { pool->trim(); }
  };

  ModelView model_;
  ModelRecord record_;
  Mesh mesh_;
  std::shared_ptr<bool> marks_mesh_ = mesh_.impl().engines;
  TrainingPlan plan_;
  /// For collectives over the whole model. Gathers and reductions use each parameter's own groups.
  ProcessGroups& groups_;
  std::unique_ptr<BufferPool, PoolTrimmer> trims_pool_;
  decltype(EngineOptions::schedule) schedule_;

  ParameterStates parameters_;
  ParameterIndex index_;
  std::vector<ParameterPtr> persistent_;
  Updater updater_;
  std::shared_ptr<SwapFile> weight_swap_;  // Null unless the shards are on disk.
  size_t groups_in_use_;  // The last parameter group is unused until it has a trained parameter.
  bool trains_ = false;   // Whether any parameter is trained.
  Monitor monitor_;
  Reducer reducer_;
  Prefetcher prefetcher_;
  LossScale loss_scale_;
  Counters counters_;

  // Since the last update.
  Accumulation accumulation_;
  std::optional<GuardedRegionQueue> guarded_regions_;
  bool passed_through_ = false;  // Whether another engine's backward pass has reached the model.
  bool stop_requested_ = false;

  bool in_backward_ = false;
  /// What a load that failed halfway has left as a mixture of old and new values.
  struct {
    bool weights = false;
    bool optimizer = false;
  } half_loaded_;

  // Destroying the attachments gives the model back. They come after the
  // members that the model's parameters call into, and so are destroyed before those.
  std::vector<ShardedParameter::Attachment> attachments_;
  FolderClaims claims_;
  std::unique_ptr<BackgroundSave> background_save_;
};

}  // namespace zeroshard
