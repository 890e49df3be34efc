// The job, its meshes and its config.

#include "binding/binding.h"
#include "extension.h"

namespace zeroshard::python {

void bind_job(py::module_& module) {
  module.def("rank", rank, Blocks());
  module.def("world_size", world_size, Blocks());
  module.def("device", device, Blocks());
  module.def("meet_elsewhere", binding::meet_elsewhere, Blocks());
  module.def("offer", binding::offer, Blocks());
  // It is never destroyed, since another rank may send one for as long as this process lives.
  py::class_<binding::Summons, std::unique_ptr<binding::Summons, py::nodelete>>(module, "Summons")
      .def(py::init<std::function<void(const std::string&)>>(), Blocks())
      .def("send", &binding::Summons::send, Blocks());
  module.def("exit_job", binding::exit_job, Blocks());
  module.def("take_part_in", binding::take_part_in, Blocks());

  py::class_<Mesh>(module, "Mesh")
      .def(py::init([](int sequence_size) { return Mesh({.sequence_size = sequence_size}); }),
           Blocks())
      .def_static("solo", Mesh::solo, Blocks())
      .def("data_rank", &Mesh::data_rank)
      .def("data_size", &Mesh::data_size)
      .def("sequence_rank", &Mesh::sequence_rank)
      .def("sequence_size", &Mesh::sequence_size)
      .def("mean", &Mesh::mean, Blocks())
      .def("all_gather", &Mesh::all_gather, Blocks())
      .def("any", &Mesh::any, Blocks());

  py::class_<Config>(module, "Config")
      .def(py::init())
      .def_static("from_file", Config::from_file, Blocks())
      .def_static("from_json", Config::from_json);
  py::class_<TrainingPlan>(module, "Plan")
      .def_readonly("micro_batch", &TrainingPlan::micro_batch)
      .def_readonly("accumulation", &TrainingPlan::accumulation)
      .def_readonly("clipping", &TrainingPlan::clipping)
      .def_readonly("learning_rate", &TrainingPlan::learning_rate)
      .def_readonly("rule", &TrainingPlan::optimizer);
  module.def("plan_of", binding::plan_of, Blocks());
  module.def("strict_json", binding::strict_json);
}

}  // namespace zeroshard::python
