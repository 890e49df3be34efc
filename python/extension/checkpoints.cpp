// Saving, loading and consolidating without an engine.

#include "binding/binding.h"
#include "checkpoint/full_tensors.h"
#include "checkpoint/load_weights.h"
#include "checkpoint/save.h"
#include "checkpoint/save_weights.h"
#include "extension.h"
#include "formats/safetensors.h"

namespace zeroshard::python {

void bind_checkpoints(py::module_& module) {
  using std::string;
  // Each constructor takes the struct's fields in their order.
  py::class_<SaveOptions>(module, "SaveOptions")
      .def(py::init<string, string, string, std::optional<int>, bool, bool>());
  py::class_<LoadOptions>(module, "LoadOptions").def(py::init<string, bool, Progress, bool>());
  py::class_<ConsolidateOptions>(module, "ConsolidateOptions")
      .def(py::init<string, std::optional<at::ScalarType>, bool, std::optional<int64_t>, Progress,
                    bool, fs::path, bool>());
  py::class_<FullTensorOptions>(module, "FullTensorOptions")
      .def(py::init<std::optional<at::ScalarType>, bool, int64_t, std::optional<at::Device>,
                    bool>());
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
  py::class_<FullTensors>(module, "FullTensors").def("next", &FullTensors::next, Blocks());
  module.def("full_tensors", py::overload_cast<Model, const FullTensorOptions&, Path>(full_tensors),
             Blocks());
  module.def("consolidate", consolidate, Blocks());
  module.def("list_checkpoints", list_checkpoints, Blocks());
  module.def("inspect_checkpoint", inspect_checkpoint, Blocks());
  module.def("read_model_config", read_model_config, Blocks());

  module.def("describe_weights", binding::describe_weights, Blocks());
  module.def("companion_files", [](Path folder) {
    py::dict files;
    for (const auto& [name, bytes] : binding::companion_files(folder))
      files[py::str(name)] = py::bytes(bytes);
    return files;
  });
  module.def("check_output_folder", binding::check_output_folder, Blocks());
  module.def("dtype_name", dtype_name);
  module.def("dtype_named", dtype_named);
  module.def("saved_dtype", binding::saved_dtype);
  module.def("differs_from_base", binding::differs_from_base);
  module.def("is_guarded", binding::is_guarded);
  module.def("is_plain", binding::is_plain_model, Blocks());
  module.def("meet", binding::meet, Blocks());
}

}  // namespace zeroshard::python
