// How the library's errors and Ctrl-C reach Python.

#include <csignal>

#include <torch/csrc/Exceptions.h>

#include "binding/binding.h"
#include "dispatch/fallback.h"
#include "extension.h"

namespace zeroshard::python {
namespace {

PyObject* error_type = nullptr;

/// An Error in the form that PyTorch's own bindings turn into `zeroshard.Error`.
struct OperationError final : torch::PyTorchError {
  using PyTorchError::PyTorchError;
  PyObject* python_type() override { return error_type; }
};

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    // If Ctrl-C has caused the error, Python's handler raises KeyboardInterrupt in its place.
    if (PyErr_CheckSignals() != 0) return;
    const std::string message = error.what();
    const auto text = py::reinterpret_steal<py::object>(
        PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
    PyErr_SetObject(error_type, text.ptr());
  } catch (const py::builtin_exception&) {
    throw;
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
  }
}

void (*pythons_handler)(int) = nullptr;

void on_interrupt(int signal) {
  binding::note_interrupt();
  pythons_handler(signal);
}

/// Python's handler only sets a flag, which nothing reads while the library waits for other ranks.
void watch_interrupts() {
  struct sigaction action{};
  ::sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler == on_interrupt || action.sa_handler == SIG_IGN ||
      action.sa_handler == SIG_DFL || (action.sa_flags & SA_SIGINFO) != 0)
    return;
  pythons_handler = std::exchange(action.sa_handler, on_interrupt);
  ::sigaction(SIGINT, &action, nullptr);
}

}  // namespace

void bind_errors(py::module_& module) {
  error_type = py::object(py::module_::import("zeroshard._error").attr("Error")).release().ptr();
  py::register_local_exception_translator(translate);
  rethrow_operation_errors_with([](const Error& error) { throw OperationError(error.what()); });
  module.def("watch_interrupts", watch_interrupts);
}

}  // namespace zeroshard::python
