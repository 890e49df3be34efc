#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <zeroshard/recompute.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "device/random_state.h"
#include "dispatch/scope.h"
#include "engine/buffer_keeper.h"
#include "engine/graph.h"
#include "parallel/slices.h"
#include "parameter/guarded_region.h"

namespace zeroshard {
namespace {

using Tensors = std::vector<at::Tensor>;
using torch::autograd::AutogradContext;

/// The state besides its inputs on which a function's result depends: random numbers and autocast.
struct Circumstances {
  explicit Circumstances(at::Device device)
      : random(device),
        autocast(at::autocast::is_autocast_enabled(device.type())),
        autocast_dtype(at::autocast::get_autocast_dtype(device.type())) {}

  void restore() const {
    random.restore();
    at::autocast::set_autocast_enabled(random.device.type(), autocast);
    at::autocast::set_autocast_dtype(random.device.type(), autocast_dtype);
  }

  RandomState random;
  bool autocast;
  at::ScalarType autocast_dtype;
};

/// Whether a tensor's gradient is summed over the tensor-parallel ranks already. A block may also
/// take or return a slice, for which that question has no answer.
bool is_copied(const at::Tensor& tensor) {
  bool copied = false;
  std::ignore = failure_of([&] { copied = is_copied_to_slices(tensor); });
  return copied;
}

/// A function whose activations are computed again in backward, with what that second call needs.
struct Block : torch::CustomClassHolder {
  Block(std::function<Tensors(const Tensors&)> function, size_t inputs, at::Device device)
      : function(std::move(function)), inputs(inputs), circumstances(device) {}

  /// Calls the function on detached inputs, which it returns in `detached`.
  Tensors call(std::span<const at::Tensor> given, Tensors& detached) const {
    const Scope pause(std::nullopt);
    const at::AutoGradMode record(true);
    // Autocast caches a weight's cast with its autograd node, which would link this graph to
    // another.
    const bool cached = at::autocast::is_autocast_cache_enabled();
    at::autocast::set_autocast_cache_enabled(false);
    const auto restore =
        c10::make_scope_exit([&] { at::autocast::set_autocast_cache_enabled(cached); });
    Tensors arguments;
    for (const at::Tensor& input : given) {
      // The detached input is a leaf that requires grad, and must not be taken for a parameter.
      if (ManagedStorage* storage = ManagedStorage::of(input)) storage->rule_out_parameter();
      detached.push_back(input.detach().requires_grad_(input.requires_grad()));
      arguments.push_back(copied_inputs[arguments.size()] ? mark_copied_to_slices(detached.back())
                                                          : detached.back());
    }
    return function(arguments);
  }

  std::function<Tensors(const Tensors&)> function;
  size_t inputs;
  Circumstances circumstances;
  Tensors outputs;  // Of the first call, until autograd has taken them.
  std::vector<bool> differentiable;
  std::vector<bool> copied_inputs;  // What `is_copied` says of each input.
};

/// One autograd node for the whole block. The node's inputs are the function's inputs, followed by
/// the parameters that the function used. The outer graph therefore reaches every parameter, and
/// each parameter gets its gradient once.
struct Recompute : torch::autograd::Function<Recompute> {
  static Tensors forward(AutogradContext* context, at::TensorList sources,
                         const c10::intrusive_ptr<Block>& block) {
    context->save_for_backward(sources.vec());
    context->saved_data["block"] = c10::IValue::make_capsule(block);
    context->set_materialize_grads(false);
    Tensors constants;
    for (size_t i = 0; i < block->outputs.size(); ++i) {
      if (!block->differentiable[i]) constants.push_back(block->outputs[i]);
    }
    context->mark_non_differentiable(constants);
    return std::exchange(block->outputs, {});
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    if (at::GradMode::is_enabled()) {
      fail("zs::recompute has no second derivative. Call the function directly for create_graph.");
    }
    const auto& block = dynamic_cast<Block&>(*context->saved_data["block"].toCapsule());
    const Tensors saved = context->get_saved_variables();
    Tensors sources;
    Tensors outputs;
    {
      const Circumstances present(block.circumstances.random.device);
      const auto restore =
          c10::make_scope_exit([&] { std::ignore = failure_of([&] { present.restore(); }); });
      block.circumstances.restore();
      BufferKeeper::rerun(
          [&] { outputs = block.call(std::span(saved).first(block.inputs), sources); });
    }
    sources.insert(sources.end(), saved.begin() + static_cast<ptrdiff_t>(block.inputs),
                   saved.end());

    Tensors roots;
    Tensors seeds;
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined() || !outputs.at(i).requires_grad()) continue;
      roots.push_back(outputs[i]);
      seeds.push_back(gradients[i]);
    }
    Tensors result = differentiate(roots, seeds, sources);
    result.emplace_back();  // The argument `block` has no gradient.
    return result;
  }

  static Tensors differentiate(const Tensors& roots, const Tensors& seeds, const Tensors& sources) {
    Tensors result(sources.size());
    if (roots.empty()) return result;
    Tensors wanted;
    std::ranges::copy_if(sources, std::back_inserter(wanted), &at::Tensor::requires_grad);
    // A parameter's own hooks belong to the outer pass, and must not run here as well.
    std::vector<std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>> hooks(
        wanted.size());
    const auto swap_hooks = [&] {
      for (size_t i = 0; i < wanted.size(); ++i)
        hooks[i].swap(torch::autograd::impl::hooks(wanted[i]));
    };
    swap_hooks();
    const auto restore = c10::make_scope_exit(swap_hooks);
    const Tensors found = torch::autograd::grad(roots, wanted, seeds, /*retain_graph=*/false,
                                                /*create_graph=*/false, /*allow_unused=*/true);
    for (size_t i = 0, next = 0; i < sources.size(); ++i) {
      if (sources[i].requires_grad()) result[i] = found[next++];
    }
    return result;
  }
};

}  // namespace

Tensors recompute(std::function<Tensors(const Tensors&)> function, const Tensors& inputs) {
  if (!at::GradMode::is_enabled()) return function(inputs);
  if (!std::ranges::all_of(inputs, &at::Tensor::defined)) {
    fail("zs::recompute was given an undefined tensor. Leave it out of the inputs.");
  }
  const auto on_device = std::ranges::find_if_not(inputs, &at::Tensor::is_cpu);
  const auto block =
      c10::make_intrusive<Block>(std::move(function), inputs.size(),
                                 on_device != inputs.end() ? on_device->device() : device());
  std::ranges::transform(inputs, std::back_inserter(block->copied_inputs), is_copied);
  std::vector<bool> copied_outputs;
  const GuardedRegionLog log;
  Tensors sources = inputs;
  {
    // This graph is built only to find the parameters, and dropped with its activations.
    const uint64_t first_node = at::sequence_number::peek();
    Tensors detached;
    const Tensors outputs = block->call(inputs, detached);
    const Graph graph(outputs, first_node);
    if (!graph.older_node().empty()) {
      fail("the function given to zs::recompute captures a result of ", graph.older_node(),
           " that requires grad. Pass that tensor among the inputs.");
    }
    for (const Graph::Leaf& leaf : graph.leaves()) {
      const auto is_leaf = [&](const at::Tensor& input) { return input.is_same(leaf.tensor); };
      if (std::ranges::none_of(detached, is_leaf)) sources.push_back(leaf.tensor);
    }
    for (const at::Tensor& output : outputs) {
      if (!output.defined())
        fail("the function given to zs::recompute returned an undefined tensor.");
      block->outputs.push_back(output.detach());
      block->differentiable.push_back(output.requires_grad());
      copied_outputs.push_back(is_copied(output));
    }
  }
  Tensors outputs = Recompute::apply(at::TensorList(sources), block);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (copied_outputs[i]) outputs[i] = mark_copied_to_slices(outputs[i]);
  }
  // The block's own nodes are gone. Extend each guarded region of the block over the one node that
  // has replaced them, so that backward gathers the region's parameters before it runs that node.
  for (const auto& region : log.entries) region->close();
  return outputs;
}

at::Tensor recompute(std::function<at::Tensor(const at::Tensor&)> function,
                     const at::Tensor& input) {
  const auto on_lists = [function = std::move(function)](const Tensors& inputs) {
    return Tensors{function(inputs.front())};
  };
  return recompute(on_lists, Tensors{input}).front();
}

}  // namespace zeroshard
