#include "engine/gradient_hook.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

namespace zeroshard {
namespace {

using torch::autograd::impl::post_acc_grad_hooks;
using torch::autograd::impl::set_post_acc_grad_hooks;

bool is_marker(const at::Tensor& gradient) {
  const ManagedStorage* storage = ManagedStorage::of(gradient);
  return storage != nullptr && storage->kind() == ManagedStorage::Kind::kGradientMarker;
}

struct TakeGradient final : torch::autograd::PostAccumulateGradHook {
  void operator()(const at::Tensor& leaf) override {
    if (is_marker(leaf.grad())) return receive({});
    if (earlier) (*earlier)(leaf);
    receive(std::exchange(leaf.mutable_grad(), {}));
  }

  std::function<void(at::Tensor)> receive;
  std::unique_ptr<PostAccumulateGradHook> earlier;
};

}  // namespace

GradientHook::GradientHook(const ModelParameter& parameter,
                           const std::function<void(at::Tensor)>& receive)
    : leaves_(parameter.leaves), receive_(receive) {
  reinstall();
}

void GradientHook::reinstall() const {
  for (const at::Tensor& leaf : leaves_) {
    if (dynamic_cast<TakeGradient*>(post_acc_grad_hooks(leaf).get()) != nullptr) continue;
    auto hook = std::make_unique<TakeGradient>();
    hook->receive = receive_;
    hook->earlier = std::move(post_acc_grad_hooks(leaf));
    set_post_acc_grad_hooks(leaf, std::move(hook));
  }
}

GradientHook::~GradientHook() {
  for (const at::Tensor& leaf : leaves_) {
    if (auto* own = dynamic_cast<TakeGradient*>(post_acc_grad_hooks(leaf).get()))
      set_post_acc_grad_hooks(leaf, std::move(own->earlier));
  }
}

}  // namespace zeroshard
