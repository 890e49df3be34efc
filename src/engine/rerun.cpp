#include "engine/rerun.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function_hook.h>

#include "base/failure_of.h"
#include "dispatch/scope.h"
#include "engine/buffer_keeper.h"

namespace zeroshard {

void Circumstances::restore() const {
  random_.restore();
  at::autocast::set_autocast_enabled(random_.device.type(), autocast_);
  at::autocast::set_autocast_dtype(random_.device.type(), autocast_dtype_);
}

void Circumstances::rerun(const std::function<void()>& work) {
  const Circumstances present(random_.device);
  const auto back =
      c10::make_scope_exit([&] { std::ignore = failure_of([&] { present.restore(); }); });
  restore();
  BufferKeeper::rerun(work);
  random_ = RandomState(random_.device);
}

void record_graph(const std::function<void()>& work) {
  const Scope pause(std::nullopt);
  const at::AutoGradMode record(true);
  // Autocast caches a weight's cast with its autograd node, which would link this graph to another.
  const bool cached = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(false);
  const auto restore =
      c10::make_scope_exit([&] { at::autocast::set_autocast_cache_enabled(cached); });
  work();
}

std::vector<at::Tensor> differentiate(const std::vector<at::Tensor>& roots,
                                      const std::vector<at::Tensor>& seeds,
                                      const std::vector<at::Tensor>& sources) {
  std::vector<at::Tensor> result(sources.size());
  if (roots.empty()) return result;
  std::vector<at::Tensor> wanted;
  std::ranges::copy_if(sources, std::back_inserter(wanted), &at::Tensor::requires_grad);
  // A parameter's own hooks belong to the outer pass, and must not run here as well.
  std::vector<std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>> hooks(wanted.size());
  const auto swap_hooks = [&] {
    for (size_t i = 0; i < wanted.size(); ++i)
      hooks[i].swap(torch::autograd::impl::hooks(wanted[i]));
  };
  swap_hooks();
  const auto restore = c10::make_scope_exit(swap_hooks);
  const std::vector<at::Tensor> found =
      torch::autograd::grad(roots, wanted, seeds, /*retain_graph=*/false,
                            /*create_graph=*/false, /*allow_unused=*/true);
  for (size_t i = 0, next = 0; i < sources.size(); ++i) {
    if (sources[i].requires_grad()) result[i] = found[next++];
  }
  return result;
}

}  // namespace zeroshard
