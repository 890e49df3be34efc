#include "engine/gradient_hook.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

namespace zeroshard {
namespace {

class TakeGradient final : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit TakeGradient(std::function<void(at::Tensor)> receive) : receive_(std::move(receive)) {}
  void operator()(const at::Tensor& leaf) override {
    receive_(std::exchange(leaf.mutable_grad(), {}));
  }

 private:
  std::function<void(at::Tensor)> receive_;
};

}  // namespace

GradientHook::GradientHook(const ModelParameter& parameter,
                           const std::function<void(at::Tensor)>& receive)
    : leaves_(parameter.leaves), marker_(ManagedStorage::make_gradient_marker(*parameter.sharded)) {
  hide_marker();
  for (const at::Tensor& leaf : leaves_)
    torch::autograd::impl::set_post_acc_grad_hooks(leaf, std::make_unique<TakeGradient>(receive));
}

GradientHook::~GradientHook() {
  hide_marker();
  for (const at::Tensor& leaf : leaves_)
    torch::autograd::impl::set_post_acc_grad_hooks(leaf, nullptr);
}

void GradientHook::show_marker() const {
  for (const at::Tensor& leaf : leaves_) leaf.mutable_grad() = marker_;
}

void GradientHook::hide_marker() const {
  for (const at::Tensor& leaf : leaves_) leaf.mutable_grad().reset();
}

}  // namespace zeroshard
