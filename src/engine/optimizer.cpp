#include <zeroshard/optimizer.h>

#include "base/json.h"
#include "engine/backward_pass.h"
#include "engine/state.h"
#include "optim/torch_plugin.h"

namespace zeroshard {
namespace {

struct RateOptions final : torch::optim::OptimizerCloneableOptions<RateOptions> {
  double get_lr() const override { return rate.value_or(0); }
  void set_lr(double given) override { rate = given; }

  std::optional<double> rate;  // Empty until the config has been read.
};

/// The groups of a zs::Optimizer, as the engine reads them.
class TorchClient final : public ClientOptimizer {
 public:
  /// With no `optimizer`, the config says how to update.
  TorchClient(TorchGroups& groups, TorchOptimizerPtr optimizer, std::optional<Reach> reach)
      : groups_(groups), optimizer_(optimizer.get()) {
    if (!optimizer) return;
    const auto wanted = reach ? std::optional(static_cast<Plugin::Reach>(*reach)) : std::nullopt;
    plugin_ = torch_plugin(std::move(optimizer), groups, wanted);
  }

  std::vector<Group> groups(const TrainingPlan& plan) override {
    std::vector<Group> all;
    for (torch::optim::OptimizerParamGroup& group : groups_)
      all.push_back({group.params(), settings_of(group.options(), plan)});
    return all;
  }

  std::string save_settings() override {
    json::array rates;
    for (const auto& group : groups_) rates.emplace_back(group.options().get_lr());
    return json::serialize(rates);
  }

  void load_settings(const std::string& saved) override {
    // Python saves its settings in another form.
    if (!saved.starts_with('[')) return;
    const auto rates = json::value_to<std::vector<double>>(parse_json(saved, "the saved rates"));
    for (size_t g = 0; g < std::min(rates.size(), groups_.size()); ++g)
      groups_[g].options().set_lr(rates[g]);
  }

 private:
  GroupSettings settings_of(torch::optim::OptimizerOptions& options,
                            const TrainingPlan& plan) const {
    if (optimizer_ != nullptr) {
      return fused_settings(*optimizer_, options)
          .value_or(GroupSettings{.rate = options.get_lr(), .plugin = plugin_});
    }
    if (auto* own = dynamic_cast<RateOptions*>(&options); own != nullptr && !own->rate)
      own->rate = plan.learning_rate;
    return {options.get_lr(), plan.optimizer.weight_decay, plan.optimizer};
  }

  TorchGroups& groups_;
  const torch::optim::Optimizer* optimizer_;  // The plug-in owns it.
  std::shared_ptr<Plugin> plugin_;
};

const torch::optim::Optimizer& present(const TorchOptimizerPtr& optimizer) {
  if (!optimizer) fail("zs::Optimizer was given a null optimizer. Make one first.");
  return *optimizer;
}

Engine plain_engine(const Optimizer::Model& model, const Config& config,
                    const OptimizerOptions& options, std::shared_ptr<ClientOptimizer> client) {
  if (!model.module) fail("zs::Optimizer was given a null model. Build the model first.");
  BackwardPass::watch_libtorch();
  return {view_of(model.module),
          config,
          {.mesh = options.mesh,
           .device = options.device,
           .automatic = options.automatic,
           .fp32_parameters = options.fp32_parameters},
          {.client = std::move(client), .has_plain_loop = true}};
}

}  // namespace

Optimizer::Optimizer(const Model& model, std::unique_ptr<torch::optim::Optimizer> optimizer,
                     const Config& config, const OptimizerOptions& options)
    : torch::optim::Optimizer(present(optimizer).param_groups(),
                              present(optimizer).defaults().clone()) {
  std::vector<std::pair<at::Tensor, NamedTensors>> states;
  for (const auto& group : param_groups_) {
    for (const at::Tensor& parameter : group.params()) {
      const auto found = optimizer->state().find(parameter.unsafeGetTensorImpl());
      if (found != optimizer->state().end())
        states.emplace_back(parameter, read_torch_state(*found->second));
    }
  }
  engine_.emplace(plain_engine(
      model, config, options,
      std::make_shared<TorchClient>(param_groups_, std::move(optimizer), options.reach)));
  for (const auto& [parameter, state] : states)
    engine_->state().load_optimizer_state(parameter, state);
}

Optimizer::Optimizer(const Model& model, const Config& config, const OptimizerOptions& options)
    : torch::optim::Optimizer(ModuleRef(model.module).get().parameters(),
                              std::make_unique<RateOptions>()) {
  engine_.emplace(plain_engine(
      model, config, options, std::make_shared<TorchClient>(param_groups_, nullptr, std::nullopt)));
}

Optimizer::~Optimizer() = default;

torch::Tensor Optimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode record(true);
    loss = closure();
  }
  last_step_ = engine_->step();
  return loss;
}

Optimizer::NoSync::NoSync(Optimizer& optimizer)
    : engine_(optimizer.engine()), before_(engine_.state().gradients().reduces()) {
  engine_.state().gradients().set_reduces(false);
}

Optimizer::NoSync::~NoSync() { engine_.state().gradients().set_reduces(before_); }

fs::path Optimizer::save_checkpoint(const fs::path& folder, const SaveOptions& options) {
  return engine_->save_checkpoint(folder, options);
}

LoadedCheckpoint Optimizer::load_checkpoint(const fs::path& folder, const LoadOptions& options) {
  return engine_->load_checkpoint(folder, options);
}

void Optimizer::save(torch::serialize::OutputArchive& /*archive*/) const {
  fail("the state of a zs::Optimizer is spread over the ranks. Call its save_checkpoint.");
}

void Optimizer::load(torch::serialize::InputArchive& /*archive*/) {
  fail(
      "a zs::Optimizer loads no archive. Load that into your own optimizer before you wrap it, or "
      "call load_checkpoint.");
}

}  // namespace zeroshard
