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
#include <zeroshard/loss.h>
#include <zeroshard/mesh.h>

namespace torch::optim {
class Optimizer;
}

namespace zeroshard {

struct EngineUse;
struct ModelView;

using StateDict = torch::OrderedDict<std::string, torch::Tensor>;

/// A set of parameters with their own optimizer settings. A setting that is left empty is taken
/// from the config.
struct ParameterGroup {
  std::vector<torch::Tensor> parameters;
  std::optional<double> learning_rate;
  std::optional<double> weight_decay;
};

struct EngineOptions {
  /// The mesh and the device to train on. The defaults are the mesh and the device of the ZeroInit
  /// scope that built the model or, without such a scope, `Mesh()` and `zs::device()`.
  std::optional<Mesh> mesh;
  std::optional<torch::Device> device;
  /// Values for the keys that the config leaves out or sets to "auto".
  AutoValues automatic;
  /// Groups with their own learning rate or weight decay. A parameter that is in no group uses the
  /// config's values.
  std::vector<ParameterGroup> groups;
  /// Parameters that stay in fp32 under 16-bit precision.
  std::vector<torch::Tensor> fp32_parameters;
  /// A factory that replaces the config's optimizer. The engine calls it once for each trained
  /// parameter, passing a tensor that stands for it, with its group's learning rate and weight
  /// decay. For LibTorch's own optimizers that is this rank's flat shard. Any other class gets the
  /// whole tensor, on one rank. The engine also makes one optimizer at once, to learn its class.
  std::function<std::unique_ptr<torch::optim::Optimizer>(const ParameterGroup&)> optimizer;
  /// A function that replaces the config's scheduler. Given the number of updates applied so far,
  /// it returns the factor by which each group's learning rate is multiplied.
  std::function<double(int64_t updates)> schedule;
  /// Parameters that are never updated, even if they require grad. They have no optimizer state,
  /// and their gradients are dropped, and so do not count in the norm.
  std::vector<torch::Tensor> excluded_parameters;
};

struct BackwardOptions {
  /// If true, the graph is kept, so that another backward pass can run through it.
  bool retain_graph = false;
};

/// How this rank spent its time since the previous optimizer step, in seconds.
struct StepTimes {
  /// All time that the other members do not count, including the time to load data.
  double compute = 0;
  /// The time spent waiting for parameters to be gathered.
  double gather = 0;
  /// The time spent reducing gradients.
  double reduce = 0;
  /// The time spent updating the weights.
  double update = 0;
};

/// The outcome of `Engine::step`. If neither `applied` nor `skipped` is true, the call was not the
/// last of its accumulation steps and did not attempt an update.
struct StepResult {
  /// True if the optimizer updated the weights.
  bool applied = false;
  /// True if no rank updated its weights or optimizer state, because a gradient was not finite, or
  /// because the step had no backward pass with a weight above 0. `Engine::steps` does not count a
  /// step of the second kind.
  bool skipped = false;
  /// The loss, averaged over the ranks and micro-batches, by their weights if they have any.
  double loss = 0;
  /// The L2 norm of the mean gradient, before clipping.
  double gradient_norm = 0;
  /// The L2 norm of the mean gradient, after clipping.
  double clipped_norm = 0;
  /// The learning rate of the first parameter group in this update.
  double learning_rate = 0;
  /// The loss scale that this step's backward passes used.
  double loss_scale = 1;
  /// Present only if the config enables `wall_clock_breakdown`.
  std::optional<StepTimes> times;
  /// True on every rank if any rank has called `Engine::request_stop` since the last update.
  bool stop_requested = false;
  /// Under expert parallelism: the busiest expert's tokens, over all ranks, divided by the mean of
  /// its layer. It is 1 if the tokens fall evenly.
  std::optional<double> expert_imbalance;
};

struct StateDictOptions {
  /// The device of the returned tensors. The default is the engine's device, or the CPU if the
  /// optimizer is offloaded.
  std::optional<torch::Device> device;
  /// If true, only rank 0 receives the tensors, and the other ranks get an empty dict.
  bool rank0_only = false;
};

struct LoadStateDictOptions {
  /// If true, rank 0 sends its dict's values to the other ranks, whose dicts are ignored.
  bool rank0_only = false;
  /// Whether missing and unexpected keys are errors.
  bool strict = true;
};

struct LocalStateDictOptions {
  /// If true, this rank's shards are concatenated into one 1-D tensor under the key
  /// "flat_parameters".
  bool flat = false;
};

/// What this rank keeps under `nvme_path`, and its traffic there since the files were opened.
struct DiskStats {
  /// The part of `EngineStats::offloaded_bytes` that is on disk.
  int64_t bytes = 0;
  int64_t bytes_read = 0;
  int64_t bytes_written = 0;
  /// The time during which the disk was reading or writing.
  double busy_seconds = 0;
  /// The time during which the program was waiting for the disk.
  double waiting_seconds = 0;
};

/// This rank's memory use and communication. The sizes are in bytes, and are measured on the
/// tensors that the rank holds when `Engine::stats` is called.
struct EngineStats {
  int64_t weight_bytes = 0;
  int64_t gradient_bytes = 0;
  /// The size of the optimizer state, including the master weights.
  int64_t optimizer_bytes = 0;
  /// The part of the three sizes above that the config offloads to host memory or to disk.
  int64_t offloaded_bytes = 0;
  /// The size of the full weights that are temporarily gathered.
  int64_t gathered_bytes = 0;
  /// The peak memory use of the whole process on the engine's device.
  int64_t peak_memory_bytes = 0;
  /// The number of collectives that this rank has run on the mesh so far, including those that did
  /// not come from this engine.
  int64_t collectives = 0;
  /// The number of bytes that this rank has sent in those collectives.
  int64_t bytes_sent = 0;
  DiskStats disk;
};

/// Trains a model. The engine owns the gradients and the optimizer. Every method is collective
/// unless its comment says otherwise. Between two steps, the ranks may run different passes.
class ZEROSHARD_API Engine {
 public:
  /// Takes a model that was built either inside or outside a ZeroInit scope. Every rank receives
  /// rank 0's values of the buffers, and of the parameters that are not sharded yet. If the
  /// constructor throws, the model is unchanged.
  ///
  /// Parameters may be frozen and unfrozen while the engine lives. If a parameter is added,
  /// removed, replaced or reshaped, the next backward pass, save or load is an error.
  Engine(std::shared_ptr<torch::nn::Module> model, const Config& config,
         const EngineOptions& options = {});
  template <typename M>
  Engine(const torch::nn::ModuleHolder<M>& model, const Config& config,
         const EngineOptions& options = {})
      : Engine(model.ptr(), config, options) {}
  /// Any call of an engine that has been moved from is an error.
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  /// Not collective, but if this rank has run the model since its last collective call, it first
  /// serves the ranks that are still doing so. After stage 3 or tensor parallelism, the model's
  /// parameters stay sharded. Otherwise they become ordinary tensors. If an asynchronous save fails
  /// and no call has thrown its error, the error is printed, and the process will exit with a
  /// failure.
  ~Engine();

  /// Runs the backward pass and accumulates the gradients. `loss` is the mean loss of one
  /// micro-batch, and all micro-batches count alike. Several calls before a `step` add up. Only
  /// this engine's model gets gradients, even if the loss flows through another engine's model.
  void backward(const torch::Tensor& loss);
  void backward(const torch::Tensor& loss, const BackwardOptions& options);
  /// Like `backward`, but the update uses the weighted mean over the micro-batches of all ranks.
  /// Either all or none of an update's backward passes must have a weight.
  void backward(const WeightedLoss& loss, const BackwardOptions& options = {});
  /// Ends a micro-batch, and must be called after every micro-batch. One call in every
  /// `accumulation_steps()` updates the weights.
  StepResult step();
  /// Updates the weights now, with the mean over the micro-batches since the last update, as at the
  /// end of an epoch. Does nothing if there has been no micro-batch.
  StepResult end_accumulation();
  /// Drops the gradients that have been accumulated, as the model's own `zero_grad` also does. The
  /// next update still comes at the usual `step`.
  void zero_grad();

  /// Returns copies of the full weights and of rank 0's buffers. Tensor-parallel slices are joined.
  /// If the engine keeps fp32 master weights, those are returned.
  StateDict state_dict(const StateDictOptions& options = {});
  /// Overwrites the weights and buffers with full tensors, such as `state_dict` returns.
  void load_state_dict(const StateDict& state, const LoadStateDictOptions& options = {});
  /// Not collective. Returns copies of this rank's shards, as 1-D tensors, and of its buffers.
  StateDict local_state_dict(const LocalStateDictOptions& options = {}) const;
  /// Loads a dict that `local_state_dict` returned, with or without `flat`. The dict must come from
  /// the same rank of a job with the same number of ranks.
  void load_local_state_dict(const StateDict& state);

  /// Returns the parameter's full gradient as accumulated since the last update. The gradient is
  /// averaged over the data-parallel ranks, divided by the loss scale, and not clipped.
  torch::Tensor gradient(const torch::Tensor& parameter);
  /// Returns the parameter's full optimizer state under PyTorch's names, such as "exp_avg" and
  /// "step".
  StateDict optimizer_state(const torch::Tensor& parameter);

  /// Saves the state needed to resume training into a new folder inside `folder`, and returns the
  /// path of the new folder.
  std::filesystem::path save_checkpoint(const std::filesystem::path& folder,
                                        const SaveOptions& options = {});
  /// Loads the latest checkpoint in `folder`, or `folder` itself if it is a checkpoint. The
  /// checkpoint may have been saved with any world size, stage, precision and offload setting. A
  /// learning rate or weight decay that this engine's config or `EngineOptions::automatic` states
  /// replaces the saved one.
  ///
  /// If the checkpoint is incompatible or damaged, the call throws and the engine is unchanged. If
  /// a read fails later, while the engine's state is being overwritten, the engine refuses to step
  /// or save until another load succeeds. If `options.progress` throws, the load is completed first
  /// and the exception is then rethrown.
  LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder,
                                   const LoadOptions& options = {});
  /// Blocks until the last asynchronous save is on disk. If that save failed, throws its error.
  void wait_for_checkpoint();

  // The methods below are not collective.
  const Mesh& mesh() const;
  torch::Device device() const;
  /// Returns the number of optimizer steps completed so far, including skipped steps.
  int64_t steps() const;
  int64_t accumulation_steps() const;
  /// Returns nullopt if neither the config nor `EngineOptions::automatic` gives a batch size.
  std::optional<int64_t> micro_batch_size() const;
  EngineStats stats() const;
  /// Sets `StepResult::stop_requested` on every rank at the next update, applied or skipped. Unlike
  /// a vote with `Mesh::any`, that costs no collective and no wait for the GPU.
  void request_stop();
  /// Writes `value` to the TensorBoard log at the current step. The call has an effect only on rank
  /// 0, and only if the config enables TensorBoard.
  void log(const std::string& name, double value);

  /// Internal.
  struct State;
  Engine(const ModelView& model, const Config& config, const EngineOptions& options,
         const EngineUse& use);
  State& state() const;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace zeroshard
