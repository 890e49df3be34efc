#include "extension.h"

PYBIND11_MODULE(_C, module) {
  using namespace zeroshard::python;  // NOLINT(google-build-using-namespace)
  bind_errors(module);
  bind_job(module);
  bind_parameters(module);
  bind_sequences(module);
  bind_checkpoints(module);
  bind_optimizer(module);
  bind_engine(module);
}
