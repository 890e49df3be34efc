#pragma once

// The module `zeroshard._C`, which only converts arguments and results. The package's Python files
// hold the public names, with their types and documentation.

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <torch/csrc/utils/pybind.h>

#include <zeroshard/engine.h>
#include <zeroshard/experts.h>

#include "model/model_view.h"

namespace zeroshard::python {

namespace py = pybind11;
using namespace py::literals;  // NOLINT(google-build-using-namespace)

/// For every call that may wait: for another rank, for a file, or for a thread that needs the GIL.
using Blocks = py::call_guard<py::gil_scoped_release>;

/// Returns a pointer whose object is destroyed without the GIL, which the destructor may need to
/// wait for another thread.
template <typename T, typename... Arguments>
std::shared_ptr<T> make_blocking(Arguments&&... arguments) {
  return std::shared_ptr<T>(new T(std::forward<Arguments>(arguments)...), [](T* object) {
    std::optional<py::gil_scoped_release> released;
    if (PyGILState_Check() != 0) released.emplace();
    delete object;
  });
}

void bind_errors(py::module_& module);
void bind_job(py::module_& module);
void bind_parameters(py::module_& module);
void bind_sequences(py::module_& module);
void bind_checkpoints(py::module_& module);
void bind_optimizer(py::module_& module);
void bind_engine(py::module_& module);

}  // namespace zeroshard::python
