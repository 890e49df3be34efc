#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>
#include <torch/ordered_dict.h>

#include <zeroshard/checkpoint.h>
#include <zeroshard/config.h>
#include <zeroshard/mesh.h>

namespace torch::optim {
class Optimizer;
}

namespace zeroshard {

using StateDict = torch::OrderedDict<std::string, torch::Tensor>;

/// Parameters with settings of their own. What is left empty comes from the config.
struct ParameterGroup {
  std::vector<torch::Tensor> parameters;
  std::optional<double> learning_rate;
  std::optional<double> weight_decay;
};

struct EngineOptions {
  /// By default, those of the scope that built the model, or else those of the job.
  std::optional<Mesh> mesh;
  std::optional<torch::Device> device;
  AutoValues automatic;
  /// Parameters that are in no group follow the config.
  std::vector<ParameterGroup> groups;
  /// Parameters that stay in fp32 under 16-bit precision.
  std::vector<torch::Tensor> fp32_parameters;
  /// Replaces the config's optimizer. It is called for each parameter, with one flat shard and the
  /// group's rate and decay, so the optimizer must treat every element independently.
  std::function<std::unique_ptr<torch::optim::Optimizer>(const ParameterGroup&)> optimizer;
  /// Replaces the config's scheduler: the factor on each group's rate after so many updates.
  std::function<double(int64_t updates)> schedule;
};

/// Where this rank's time went since the last step of the optimizer, in seconds.
struct StepTimes {
  double compute = 0;  ///< All that is none of the others, loading data included.
  double gather = 0;
  double reduce = 0;
  double update = 0;
};

/// When neither `applied` nor `skipped` is set, the step only accumulated gradients.
struct StepResult {
  bool applied = false;
  bool skipped = false;      ///< A gradient was not finite, so nothing changed on any rank.
  double loss = 0;           ///< The mean over the ranks and micro-batches.
  double gradient_norm = 0;  ///< Of the mean gradient, before clipping.
  double clipped_norm = 0;
  double learning_rate = 0;        ///< Of the first group, in this update.
  double loss_scale = 1;           ///< The one that this step's backward passes used.
  std::optional<StepTimes> times;  ///< If the config has `wall_clock_breakdown`.
};

struct StateDictOptions {
  /// By default the engine's device, or the CPU under offload.
  std::optional<torch::Device> device;
  /// The other ranks get an empty dict.
  bool rank0_only = false;
};

struct LoadStateDictOptions {
  /// Only rank 0's dict is read.
  bool rank0_only = false;
  /// Whether missing and unexpected keys are errors.
  bool strict = true;
};

struct LocalStateDictOptions {
  /// All shards in one vector, under the key "flat_parameters".
  bool flat = false;
};

/// This rank's memory in bytes, measured on the tensors that it holds now, and its traffic so far.
struct EngineStats {
  int64_t weight_bytes = 0;
  int64_t gradient_bytes = 0;
  int64_t optimizer_bytes = 0;    ///< Master weights included.
  int64_t offloaded_bytes = 0;    ///< How much of those three is in host memory by request.
  int64_t gathered_bytes = 0;     ///< Whole weights that are held for the moment.
  int64_t peak_memory_bytes = 0;  ///< Of the whole process, on the engine's device.
  int64_t collectives = 0;        ///< On the mesh, by anyone.
  int64_t bytes_sent = 0;
};

/// Trains a model. It owns the gradients and the optimizer, and every call not marked otherwise is
/// collective. At stage 3, so is every use of a parameter outside a GatheredParameters guard.
class ZEROSHARD_API Engine {
 public:
  /// The model may have been built under ZeroInit or not. Every rank takes rank 0's plain weights,
  /// and its buffers.
  Engine(std::shared_ptr<torch::nn::Module> model, const Config& config,
         const EngineOptions& options = {});
  template <typename M>
  Engine(const torch::nn::ModuleHolder<M>& model, const Config& config,
         const EngineOptions& options = {})
      : Engine(model.ptr(), config, options) {}
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  /// Not collective. The model stays sharded after stage 3 or tensor parallelism, and is otherwise
  /// plain.
  ~Engine();

  /// Adds the gradient of a micro-batch's mean loss.
  void backward(const torch::Tensor& loss);
  /// Call it after every micro-batch. It updates the weights once in `accumulation_steps()` calls.
  StepResult step();

  /// Whole, unsplit weights, in fp32 under mixed precision, and rank 0's buffers. They are copies.
  StateDict state_dict(const StateDictOptions& options = {});
  void load_state_dict(const StateDict& state, const LoadStateDictOptions& options = {});
  /// Not collective. Copies of this rank's shards, as vectors, and of its buffers.
  StateDict local_state_dict(const LocalStateDictOptions& options = {}) const;
  /// Takes either form, from the same rank of a job of the same size.
  void load_local_state_dict(const StateDict& state);

  /// The whole mean gradient since the last update, without the loss scale and before clipping.
  torch::Tensor gradient(const torch::Tensor& parameter);
  /// The whole optimizer state of a parameter, by PyTorch's names, such as "exp_avg" and "step".
  StateDict optimizer_state(const torch::Tensor& parameter);

  /// Saves all that resuming needs in a new folder inside `folder`, and returns that new folder.
  std::filesystem::path save_checkpoint(const std::filesystem::path& folder,
                                        const SaveOptions& options = {});
  /// Loads the latest checkpoint in `folder`, or `folder` itself if it is one, whatever its world
  /// size, stage, precision and offload. If the checkpoint is refused or damaged, nothing has
  /// changed. If a file fails later, while the engine is being overwritten, the engine refuses to
  /// step or save until a load succeeds. An exception from `progress` is thrown after the load is
  /// complete.
  LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder,
                                   const LoadOptions& options = {});
  /// Returns when the last asynchronous save is on disk, or throws its error.
  void wait_for_checkpoint();

  // These are not collective.
  const Mesh& mesh() const;
  torch::Device device() const;
  /// Completed steps of the optimizer, skipped ones included.
  int64_t steps() const;
  int64_t accumulation_steps() const;
  /// Empty if neither the config nor the options give a batch size.
  std::optional<int64_t> micro_batch_size() const;
  EngineStats stats() const;
  /// Adds rank 0's value to the TensorBoard log at the present step, if the config asks for one.
  void log(const std::string& name, double value);

  /// Internal.
  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace zeroshard
