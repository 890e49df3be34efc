#include "base/fail.h"
#include "binding/binding.h"
#include "engine/client_optimizer.h"
#include "extension.h"

namespace zeroshard::python {
namespace {

/// An engine that can be closed. A call that another thread is making keeps the engine alive.
struct EngineHandle {
  std::shared_ptr<Engine> engine;
};

/// Turns a function of an engine into a method of its handle, which runs without the GIL.
template <typename Result, typename... Arguments>
auto method(const std::function<Result(Engine&, Arguments...)>& function) {
  return [function](const EngineHandle& handle, Arguments... arguments) -> Result {
    if (!handle.engine) fail("this Engine or Optimizer has been closed. Make a new one.");
    const std::shared_ptr<Engine> engine = handle.engine;
    const py::gil_scoped_release released;
    return function(*engine, arguments...);
  };
}
template <typename Result, typename... Arguments>
auto method(Result (Engine::*member)(Arguments...)) {
  return method(std::function<Result(Engine&, Arguments...)>(member));
}
template <typename Result>
auto method(Result (Engine::*member)() const) {
  return method(std::function<std::decay_t<Result>(Engine&)>(member));
}

StateDict as_state_dict(const NamedTensors& tensors) {
  StateDict state;
  for (const auto& [name, tensor] : tensors) state.insert(name, tensor);
  return state;
}

EngineHandle make_engine(const ModelView& model, const Config& config, std::optional<Mesh> mesh,
                         std::optional<at::Device> device, const AutoValues& automatic,
                         std::vector<ParameterGroup> groups,
                         std::vector<at::Tensor> fp32_parameters,
                         std::function<double(int64_t)> schedule, std::vector<at::Tensor> excluded,
                         const EngineUse& use) {
  const EngineOptions options{std::move(mesh),
                              device,
                              automatic,
                              std::move(groups),
                              std::move(fp32_parameters),
                              nullptr,
                              std::move(schedule),
                              std::move(excluded)};
  const py::gil_scoped_release released;
  return {make_blocking<Engine>(model, config, options, use)};
}

void bind_engine_structs(py::module_& module) {
  using Count = std::optional<int64_t>;
  using Number = std::optional<double>;
  py::class_<AutoValues>(module, "AutoValues")
      .def(py::init<Number, Count, Count, Count, Count, Count, std::optional<at::ScalarType>>());
  py::class_<ParameterGroup>(module, "ParameterGroup")
      .def(py::init<std::vector<at::Tensor>, Number, Number>());
  py::class_<StepTimes>(module, "StepTimes")
      .def_readonly("compute", &StepTimes::compute)
      .def_readonly("gather", &StepTimes::gather)
      .def_readonly("reduce", &StepTimes::reduce)
      .def_readonly("update", &StepTimes::update);
  py::class_<StepResult>(module, "StepResult")
      .def_readonly("applied", &StepResult::applied)
      .def_readonly("skipped", &StepResult::skipped)
      .def_readonly("loss", &StepResult::loss)
      .def_readonly("gradient_norm", &StepResult::gradient_norm)
      .def_readonly("clipped_norm", &StepResult::clipped_norm)
      .def_readonly("learning_rate", &StepResult::learning_rate)
      .def_readonly("loss_scale", &StepResult::loss_scale)
      .def_readonly("times", &StepResult::times)
      .def_readonly("stop_requested", &StepResult::stop_requested)
      .def_readonly("expert_imbalance", &StepResult::expert_imbalance);
  py::class_<DiskStats>(module, "DiskStats")
      .def_readonly("bytes", &DiskStats::bytes)
      .def_readonly("bytes_read", &DiskStats::bytes_read)
      .def_readonly("bytes_written", &DiskStats::bytes_written)
      .def_readonly("busy_seconds", &DiskStats::busy_seconds)
      .def_readonly("waiting_seconds", &DiskStats::waiting_seconds);
  py::class_<EngineStats>(module, "EngineStats")
      .def_readonly("disk", &EngineStats::disk)
      .def_readonly("weight_bytes", &EngineStats::weight_bytes)
      .def_readonly("gradient_bytes", &EngineStats::gradient_bytes)
      .def_readonly("optimizer_bytes", &EngineStats::optimizer_bytes)
      .def_readonly("offloaded_bytes", &EngineStats::offloaded_bytes)
      .def_readonly("gathered_bytes", &EngineStats::gathered_bytes)
      .def_readonly("peak_memory_bytes", &EngineStats::peak_memory_bytes)
      .def_readonly("collectives", &EngineStats::collectives)
      .def_readonly("bytes_sent", &EngineStats::bytes_sent);
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_engine_structs(module);
  const auto backward = [](Engine& engine, const at::Tensor& loss, std::optional<double> weight,
                           bool retain_graph) {
    weight ? engine.backward({loss, *weight}, {retain_graph})
           : engine.backward(loss, {retain_graph});
  };
  const auto state_dict = [](Engine& engine, std::optional<at::Device> device, bool rank0_only) {
    return engine.state_dict({device, rank0_only}).pairs();
  };
  const auto load_state_dict = [](Engine& engine, const NamedTensors& state, bool rank0_only,
                                  bool strict) {
    engine.load_state_dict(as_state_dict(state), {rank0_only, strict});
  };
  const auto local_state_dict = [](Engine& engine, bool flat) {
    return engine.local_state_dict({flat}).pairs();
  };
  const auto load_local_state_dict = [](Engine& engine, const NamedTensors& state) {
    engine.load_local_state_dict(as_state_dict(state));
  };
  const auto optimizer_state = [](Engine& engine, const at::Tensor& parameter) {
    return engine.optimizer_state(parameter).pairs();
  };
  py::class_<EngineHandle>(module, "Engine")
      .def(py::init(&make_engine))
      .def("close", [](EngineHandle& handle) { handle.engine.reset(); })
      .def("backward", method(std::function(backward)))
      .def("step", method(&Engine::step))
      .def("end_accumulation", method(&Engine::end_accumulation))
      .def("zero_grad", method(&Engine::zero_grad))
      .def("state_dict", method(std::function(state_dict)))
      .def("load_state_dict", method(std::function(load_state_dict)))
      .def("local_state_dict", method(std::function(local_state_dict)))
      .def("load_local_state_dict", method(std::function(load_local_state_dict)))
      .def("gradient", method(&Engine::gradient))
      .def("optimizer_state", method(std::function(optimizer_state)))
      .def("load_optimizer_state", method(std::function(binding::load_optimizer_state)))
      .def("set_reduces", method(std::function(binding::set_reduces)))
      .def("save_checkpoint", method(&Engine::save_checkpoint))
      .def("load_checkpoint", method(&Engine::load_checkpoint))
      .def("wait_for_checkpoint", method(&Engine::wait_for_checkpoint))
      .def("mesh", method(&Engine::mesh))
      .def("device", method(&Engine::device))
      .def("steps", method(&Engine::steps))
      .def("accumulation_steps", method(&Engine::accumulation_steps))
      .def("micro_batch_size", method(&Engine::micro_batch_size))
      .def("stats", method(&Engine::stats))
      .def("request_stop", method(&Engine::request_stop))
      .def("log", method(&Engine::log));
}

}  // namespace zeroshard::python
