#pragma once

#include <concepts>

#include <torch/optim/optimizer.h>

#include <zeroshard/engine.h>

namespace zeroshard {

/// What the new value of one element of a weight depends on, under an optimizer.
enum class Reach : uint8_t {
  /// Only that element. Every rank updates its own shards.
  kElement,
  /// Only that tensor. Each tensor goes whole to one rank, which keeps its state.
  kTensor,
  /// Other tensors too. The first rank gets all tensors whole, and keeps all the state.
  kModel,
};

struct OptimizerOptions {
  // These four are as in EngineOptions.
  std::optional<Mesh> mesh;
  std::optional<torch::Device> device;
  AutoValues automatic;
  std::vector<torch::Tensor> fp32_parameters;
  /// For an optimizer of your own class. The default is kTensor.
  std::optional<Reach> reach;
};

/// Trains a model in LibTorch's own loop: call `loss.backward()`, `step` and `zero_grad`. Every use
/// of a parameter's `grad()` is collective, and so is every method unless it says otherwise.
///
/// Read and change the settings, and attach schedulers, through this object's `param_groups`.
class ZEROSHARD_API Optimizer : public torch::optim::Optimizer {
 public:
  /// Any pointer to a module, or any module holder.
  struct Model {
    // NOLINTBEGIN(google-explicit-constructor)
    template <std::derived_from<torch::nn::Module> M>
    Model(std::shared_ptr<M> module) : module(std::move(module)) {}
    template <typename M>
    Model(const torch::nn::ModuleHolder<M>& module) : module(module.ptr()) {}
    // NOLINTEND(google-explicit-constructor)

    std::shared_ptr<torch::nn::Module> module;
  };
  /// While it lives, a backward pass below stage 2 sends no gradients.
  class ZEROSHARD_API NoSync {
   public:
    explicit NoSync(Optimizer& optimizer);
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync();

   private:
    Engine& engine_;
    bool before_;
  };

  /// Takes over `optimizer`, which was made for parameters of `model`, with any state that it has.
  /// Shards the model if it is not sharded yet. The config gives the stage, the precision and the
  /// offload, and clips only if it states `gradient_clipping`.
  Optimizer(const Model& model, std::unique_ptr<torch::optim::Optimizer> optimizer,
            const Config& config = Config(), const OptimizerOptions& options = {});
  template <std::derived_from<torch::optim::Optimizer> Given>
  Optimizer(const Model& model, Given optimizer, const Config& config = Config(),
            const OptimizerOptions& options = {})
      : Optimizer(model, std::make_unique<Given>(std::move(optimizer)), config, options) {}
  /// Trains all the parameters with the config's optimizer, such as Muon. There is one group, whose
  /// options have only a learning rate.
  Optimizer(const Model& model, const Config& config, const OptimizerOptions& options = {});
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  /// Not collective. Frees the gradients and the state, and releases the model as an engine does.
  ~Optimizer() override;

  /// Calls `closure` first, if there is one, and returns its loss. If a gradient is not finite, all
  /// ranks skip the update.
  torch::Tensor step(LossClosure closure = nullptr) override;
  /// Not collective. The outcome of the last step, which has no loss.
  const StepResult& last_step() const { return last_step_; }
  /// Not collective.
  [[nodiscard]] NoSync no_sync() { return NoSync(*this); }

  /// As the engine's. A checkpoint also has each group's learning rate.
  std::filesystem::path save_checkpoint(const std::filesystem::path& folder,
                                        const SaveOptions& options = {});
  LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder,
                                   const LoadOptions& options = {});
  /// These two throw, since an archive would hold one rank's state.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  /// Not collective. The engine that does the work, for its state dicts and its statistics.
  Engine& engine() { return *engine_; }

 private:
  std::optional<Engine> engine_;
  StepResult last_step_;
};

}  // namespace zeroshard
