// The parts for long sequences.

#include <zeroshard/long_sequences.h>
#include <zeroshard/recompute.h>

#include "binding/binding.h"
#include "device/offloaded_activation.h"
#include "extension.h"

namespace zeroshard::python {

void bind_sequences(py::module_& module) {
  py::class_<LongSequences>(module, "LongSequences")
      .def(py::init())
      .def_static("of", LongSequences::of)
      .def_readonly("parallel_size", &LongSequences::parallel_size)
      .def_readonly("tiled_loss", &LongSequences::tiled_loss)
      .def_readonly("tiled_mlp", &LongSequences::tiled_mlp)
      .def_readonly("offload_activations", &LongSequences::offload_activations);
  py::class_<LogitOptions>(module, "LogitOptions")
      .def(py::init<std::optional<at::Tensor>, double, double>());
  module.def("tiled_cross_entropy", tiled_cross_entropy, Blocks());
  module.def("tiled", tiled, Blocks());
  py::class_<SequenceSplit>(module, "SequenceSplit")
      .def(py::init<at::Tensor, int64_t, std::vector<at::Tensor>>(), Blocks())
      .def("size", &SequenceSplit::size)
      .def(
          "cut",
          [](const SequenceSplit& split, const at::Tensor& whole, int64_t dim,
             std::optional<int64_t> padding) { return split.cut(whole, dim, padding); },
          Blocks())
      .def("join", &SequenceSplit::join, Blocks())
      .def("sum", &SequenceSplit::sum, Blocks())
      .def("attend", &SequenceSplit::attend, Blocks());
  py::class_<OffloadedActivation, std::shared_ptr<OffloadedActivation>>(module,
                                                                        "OffloadedActivation")
      .def_static("suits", OffloadedActivation::suits)
      .def_static("start", OffloadedActivation::start, Blocks())
      .def("fetch", &OffloadedActivation::fetch, Blocks());
  module.def("shows_weight", binding::shows_weight);
}

}  // namespace zeroshard::python
