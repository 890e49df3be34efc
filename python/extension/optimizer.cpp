// Lets an engine use an optimizer of torch.optim as its plug-in.

#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include "extension.h"

namespace zeroshard::python {
namespace {

/// A `zeroshard._plugin.Plugin`, which any thread may call and release.
using Plugin = std::shared_ptr<py::object>;

struct RateOption final : torch::optim::OptimizerCloneableOptions<RateOption> {
  double get_lr() const override { return rate; }
  void set_lr(double given) override { rate = given; }
  double rate = 0;
};

/// The engine reads and writes a plug-in's state through LibTorch's archives.
struct PluginState final : torch::optim::OptimizerCloneableParamState<PluginState> {
  explicit PluginState(Plugin plugin) : plugin(std::move(plugin)) {}

  void serialize(torch::serialize::OutputArchive& archive) const override {
    const py::gil_scoped_acquire held;
    for (const auto& [key, values] : plugin->attr("read_state")().cast<NamedTensors>())
      archive.write(key, c10::IValue(values));
  }
  void serialize(torch::serialize::InputArchive& archive) override {
    const py::gil_scoped_acquire held;
    for (const std::string& key : archive.keys()) {
      c10::IValue value;
      archive.read(key, value);
      plugin->attr("write_state")(key, value.isTensor()
                                           ? value.toTensor()
                                           : at::scalar_tensor(value.toScalar(), at::kDouble));
    }
  }

  Plugin plugin;
};

class AdaptedOptimizer final : public torch::optim::Optimizer {
 public:
  AdaptedOptimizer(Plugin plugin, const at::Tensor& weight)
      : Optimizer(std::vector{weight}, std::make_unique<RateOption>()),
        plugin_(std::move(plugin)) {}

  at::Tensor step(LossClosure /*closure*/) override {
    const torch::optim::OptimizerParamGroup& group = param_groups_.front();
    const py::gil_scoped_acquire held;
    plugin_->attr("step")(group.options().get_lr());
    if (state_.empty())
      state_[group.params().front().unsafeGetTensorImpl()] = std::make_unique<PluginState>(plugin_);
    return {};
  }

 private:
  Plugin plugin_;
};

}  // namespace

std::unique_ptr<torch::optim::Optimizer> adapt_optimizer(py::object optimizer,
                                                         const at::Tensor& weight) {
  const auto release = [](py::object* object) {
    const py::gil_scoped_acquire held;
    delete object;
  };
  return std::make_unique<AdaptedOptimizer>(Plugin(new py::object(std::move(optimizer)), release),
                                            weight);
}

}  // namespace zeroshard::python
