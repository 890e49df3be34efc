#include "fused.h"

#include <torch/csrc/autograd/custom_function.h>

#include "kernels/llama.h"

namespace zeroshard::models {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Rope : torch::autograd::Function<Rope> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& cosine,
                            const at::Tensor& sine, bool backwards) {
    context->save_for_backward({cosine, sine});
    context->saved_data["backwards"] = backwards;
    return rope_kernel(x, cosine, sine, backwards);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list tables = context->get_saved_variables();
    const bool backwards = context->saved_data["backwards"].toBool();
    return {apply(gradients[0], tables[0], tables[1], !backwards), {}, {}, {}};
  }
};

struct Swiglu : torch::autograd::Function<Swiglu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& gate,
                            const at::Tensor& up) {
    context->save_for_backward({gate, up});
    return swiglu_kernel(gate, up);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& gate = saved[0];
    const at::Tensor& up = saved[1];
    if (at::GradMode::is_enabled()) {
      // A second derivative needs operations that autograd can see.
      const at::Tensor open = gate.sigmoid();
      const at::Tensor passed = gradients[0] * open;
      return {passed * up * (1 + gate * (1 - open)), passed * gate};
    }
    const auto [to_gate, to_up] = swiglu_gradient_kernel(gate, up, gradients[0]);
    return {to_gate, to_up};
  }
};

}  // namespace

at::Tensor rope(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine) {
  return Rope::apply(x, cosine, sine, /*backwards=*/false);
}

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) { return Swiglu::apply(gate, up); }

}  // namespace zeroshard::models
