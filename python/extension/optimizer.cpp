// Lets an engine read the groups of a torch.optim optimizer, and run one as a plug-in.

#include "binding/binding.h"
#include "engine/client_optimizer.h"
#include "extension.h"

namespace zeroshard::python {
namespace {

/// An object that any thread may call and release.
class Held {
 public:
  explicit Held(py::object object) : object_(std::move(object)) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    const py::gil_scoped_acquire held;
    object_ = {};
  }

  template <typename Result, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    const py::gil_scoped_acquire held;
    return object_.attr(method)(arguments...).template cast<Result>();
  }

 private:
  py::object object_;
};

class PythonPlugin final : public Plugin {
 public:
  PythonPlugin(py::object plugin, const Traits& traits)
      : Plugin(traits), plugin_(std::move(plugin)) {}

  void step(std::span<const Item> items, bool is_first_turn) override {
    std::vector<
        std::tuple<at::Tensor, at::Tensor, at::Tensor, double, double, std::optional<NamedTensors>>>
        tuples;
    for (const auto& [parameter, weight, gradient, rate, decay, loaded] : items)
      tuples.emplace_back(parameter, weight, gradient, rate, decay, loaded);
    plugin_.call<void>("step", tuples, is_first_turn);
  }
  NamedTensors state(const at::Tensor& parameter) override {
    return plugin_.call<NamedTensors>("state", parameter);
  }

 private:
  Held plugin_;
};

class PythonClient final : public ClientOptimizer {
 public:
  explicit PythonClient(py::object client) : client_(std::move(client)) {}

  std::vector<Group> groups(const TrainingPlan& /*plan*/) override {
    using Given = std::vector<std::pair<std::vector<at::Tensor>, GroupSettings>>;
    std::vector<Group> all;
    for (auto& [parameters, settings] : client_.call<Given>("groups"))
      all.push_back({std::move(parameters), std::move(settings)});
    return all;
  }
  std::string save_settings() override { return client_.call<std::string>("save_settings"); }
  void load_settings(const std::string& saved) override {
    client_.call<void>("load_settings", saved);
  }

 private:
  Held client_;
};

void bind_settings(py::module_& module) {
  using Kind = OptimizerSettings::Kind;
  const auto adam = [](double rate, double decay, bool decouples, std::array<double, 2> betas,
                       double epsilon) {
    return GroupSettings{
        rate, decay, {.decoupled_decay = decouples, .betas = betas, .epsilon = epsilon}};
  };
  const auto sgd = [](double rate, double decay, double momentum, double dampening, bool nesterov) {
    return GroupSettings{rate,
                         decay,
                         {.kind = Kind::kSgd,
                          .decoupled_decay = false,
                          .momentum = momentum,
                          .dampening = dampening,
                          .nesterov = nesterov}};
  };
  const auto muon = [](double rate, double decay, double momentum, bool nesterov, int scale,
                       std::array<double, 3> coefficients, int64_t iterations, double least_norm) {
    const MuonSettings own{static_cast<MuonSettings::Scale>(scale), coefficients, iterations,
                           least_norm, /*takes_all=*/true};
    return GroupSettings{
        rate,
        decay,
        {.kind = Kind::kMuon, .momentum = momentum, .nesterov = nesterov, .muon = own}};
  };
  const auto plugged = [](double rate, std::shared_ptr<Plugin> plugin) {
    return GroupSettings{.rate = rate, .plugin = std::move(plugin)};
  };
  py::class_<OptimizerSettings>(module, "Rule")
      .def(py::init<OptimizerSettings>())
      .def(py::init())
      .def_property_readonly(
          "kind", [](const OptimizerSettings& rule) { return static_cast<int>(rule.kind); })
      .def_readonly("weight_decay", &OptimizerSettings::weight_decay)
      .def_readwrite("decoupled_decay", &OptimizerSettings::decoupled_decay)
      .def_readwrite("betas", &OptimizerSettings::betas)
      .def_readwrite("eps", &OptimizerSettings::epsilon)
      .def_readwrite("bias_correction", &OptimizerSettings::bias_correction)
      .def_readwrite("has_8bit_moments", &OptimizerSettings::has_8bit_moments)
      .def_readwrite("momentum", &OptimizerSettings::momentum)
      .def_readonly("dampening", &OptimizerSettings::dampening)
      .def_readonly("nesterov", &OptimizerSettings::nesterov);
  py::class_<GroupSettings>(module, "GroupSettings")
      .def(py::init<double, double, OptimizerSettings>())
      .def_static("adam", adam)
      .def_static("sgd", sgd)
      .def_static("muon", muon)
      .def_static("plugged", plugged)
      .def_readonly("rate", &GroupSettings::rate)
      .def_readonly("weight_decay", &GroupSettings::weight_decay);
}

}  // namespace

void bind_optimizer(py::module_& module) {
  py::class_<Plugin, std::shared_ptr<Plugin>>(module, "Plugin")
      .def(py::init(
          [](py::object plugin, const std::string& name, int reach) -> std::shared_ptr<Plugin> {
            return std::make_shared<PythonPlugin>(
                std::move(plugin), Plugin::Traits{name, static_cast<Plugin::Reach>(reach)});
          }));
  py::class_<ClientOptimizer, std::shared_ptr<ClientOptimizer>>(module, "ClientOptimizer")
      .def(py::init([](py::object client) -> std::shared_ptr<ClientOptimizer> {
        return std::make_shared<PythonClient>(std::move(client));
      }));
  bind_settings(module);
  py::class_<EngineUse>(module, "EngineUse")
      .def(py::init<std::shared_ptr<ClientOptimizer>, decltype(EngineUse::make_plugin), bool, bool,
                    bool>());
  module.def("wait_for_gradients", binding::wait_for_gradients, Blocks());
  module.def("has_plain_loop", binding::has_plain_loop);
  module.def("run_backward", binding::run_backward, Blocks());
  module.def("has_engine", binding::has_engine);
}

}  // namespace zeroshard::python
