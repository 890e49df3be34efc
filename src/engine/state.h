#pragma once

#include <zeroshard/engine.h>

#include "engine/guard_replay.h"
#include "engine/monitor.h"
#include "engine/prefetcher.h"
#include "optim/loss_scale.h"
#include "optim/optimizer.h"

namespace zeroshard {

/// Work that an engine carries on beside training, such as writing a checkpoint.
class Background {
 public:
  virtual ~Background() = default;
  /// Collective. Waits for the work, and throws on every rank if it failed on any.
  virtual void finish() = 0;
  /// Whether this rank's part has failed.
  virtual bool failed() const = 0;
};

/// An engine's insides, shared by the files that implement it.
struct Engine::State final : ParameterOwner {
  struct Counters {
    int64_t steps = 0;
    int64_t updates = 0;      // Steps that were not skipped.
    int64_t micro_steps = 0;  // Since the last step of the optimizer.
    int64_t skips_in_a_row = 0;
  };

  State(std::shared_ptr<torch::nn::Module> model, std::vector<Parameter> parameters, Mesh mesh,
        Settings settings, ProcessGroups& groups, const EngineOptions& options);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() override;

  void fault(Page& page) override { prefetcher->fault(page); }
  bool expects(const Page& page) const override { return prefetcher->expects(page); }
  void rewritten(Page& page) override;
  void diverged(const std::shared_ptr<GuardedRegion>& divergence) override;

  void backward(const at::Tensor& loss);
  StepResult step();

  ParameterState& slot_of(const at::Tensor& parameter, std::string_view use);
  /// Before the shards change: refuses if a guard is open, and frees what was gathered ahead.
  void prepare_to_write(std::string_view use);
  /// Sets the master and the shard from `values`, which cover the slot's range.
  static void assign(ParameterState& slot, const at::Tensor& values);
  /// Collective. After the shards have changed: updates the whole copies.
  void publish(bool trained_only = false);
  /// What turns a slot's gradient sum into the mean gradient.
  double gradient_scale() const {
    return reducer.divisor() / (loss_scale.value * mesh.data_size());
  }
  void finish_background();
  void refuse_if_half_loaded(std::string_view use) const;

  std::shared_ptr<torch::nn::Module> model;
  Mesh mesh;
  Settings settings;
  ProcessGroups& groups;
  decltype(EngineOptions::schedule) schedule;
  std::deque<ParameterState> slots;
  ParameterIndex slot_index;
  std::vector<PagePtr> resident;
  Optimizer optimizer;
  Reducer reducer;
  std::optional<Prefetcher> prefetcher;
  LossScale loss_scale;
  Monitor monitor;
  Counters counters;
  at::Tensor loss_sum;  // This rank's, since the last update.
  std::vector<std::shared_ptr<GuardedRegion>> divergences;
  bool in_backward = false;
  /// What a load that failed halfway has left as a mixture of old and new values.
  struct {
    bool weights = false;
    bool optimizer = false;
  } half_loaded;
  std::unique_ptr<Background> background;

 private:
  void take_over(std::vector<Parameter>& parameters, const EngineOptions& options);
  /// Frees the model for other uses, however far `take_over` got.
  void give_back();
  void place_parameters(std::vector<Parameter>& parameters, const EngineOptions& options);
  void assign_groups(const std::vector<Parameter>& parameters, const EngineOptions& options);
  void take_ownership();
  void show_gradients(bool withheld);
  void survey_gradients(StepResult& result);
  void update(StepResult& result, const std::vector<double>& rates);
  void skip_step(double norm);
};

}  // namespace zeroshard
