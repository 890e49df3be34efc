// Saving, loading and consolidating without an engine.

#include "checkpoint/consolidate.h"
#include "checkpoint/load_weights.h"
#include "checkpoint/save.h"
#include "extension.h"

namespace zeroshard::python {

void bind_checkpoints(py::module_& module) {
  using std::string;
  // Each constructor takes the struct's fields in their order.
  py::class_<SaveOptions>(module, "SaveOptions")
      .def(py::init<string, string, string, std::optional<int>, bool, bool>());
  py::class_<LoadOptions>(module, "LoadOptions").def(py::init<string, bool, Progress, bool>());
  py::class_<ConsolidateOptions>(module, "ConsolidateOptions")
      .def(py::init<string, at::ScalarType, bool, int64_t, Progress, bool, fs::path, bool>());
  py::class_<InspectOptions>(module, "InspectOptions").def(py::init<string, bool, Progress>());
  py::class_<LoadWeightsOptions>(module, "LoadWeightsOptions")
      .def(py::init<bool, bool, bool, std::function<string(const string&)>, string, Progress,
                    bool>());

  py::class_<LoadReport>(module, "LoadReport")
      .def_readonly("missing", &LoadReport::missing)
      .def_readonly("unexpected", &LoadReport::unexpected)
      .def_readonly("mismatched", &LoadReport::mismatched);
  py::class_<LoadedCheckpoint>(module, "LoadedCheckpoint")
      .def_readonly("path", &LoadedCheckpoint::path)
      .def_readonly("steps", &LoadedCheckpoint::steps)
      .def_readonly("user_state", &LoadedCheckpoint::user_state);

  using Model = const ModelView&;
  using Path = const fs::path&;
  module.def("load_weights",
             py::overload_cast<Model, Path, const LoadWeightsOptions&>(load_weights), Blocks());
  module.def("save_weights",
             py::overload_cast<Model, Path, const string&, const ConsolidateOptions&>(save_weights),
             Blocks());
  module.def("save_checkpoint", py::overload_cast<Model, Path, const SaveOptions&>(save_checkpoint),
             Blocks());
  module.def("consolidate", consolidate, Blocks());
  module.def("list_checkpoints", list_checkpoints, Blocks());
  module.def("inspect_checkpoint", inspect_checkpoint, Blocks());
  module.def("read_model_config", read_model_config, Blocks());
}

}  // namespace zeroshard::python
