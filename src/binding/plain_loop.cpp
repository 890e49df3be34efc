#include <torch/csrc/autograd/variable.h>

#include "binding/binding.h"
#include "engine/backward_pass.h"
#include "engine/state.h"

namespace zeroshard::binding {

bool has_plain_loop() { return BackwardPass::current() == nullptr && BackwardPass::drives_any(); }

void run_backward(const std::vector<at::Tensor>& roots, bool accumulates,
                  const std::function<void(double scale)>& run) {
  std::vector<torch::autograd::Edge> edges;
  for (const at::Tensor& root : roots) {
    if (root.requires_grad()) edges.push_back(torch::autograd::impl::gradient_edge(root));
  }
  BackwardPass::run(edges, accumulates, run);
}

bool set_reduces(Engine& engine, bool reduces) {
  GradientSync& gradients = engine.state().gradients();
  const bool before = gradients.reduces();
  gradients.set_reduces(reduces);
  return before;
}

void load_optimizer_state(Engine& engine, const at::Tensor& parameter, const NamedTensors& whole) {
  engine.state().load_optimizer_state(parameter, whole);
}

void wait_for_gradients(const std::vector<at::Tensor>& parameters, bool with_norms) {
  BackwardPass::wait_for_gradients(parameters, with_norms);
}

bool has_engine(const at::Tensor& parameter) {
  const ShardedParameter* sharded = ShardedParameter::of(parameter);
  return sharded != nullptr && sharded->owner() != nullptr;
}

}  // namespace zeroshard::binding
