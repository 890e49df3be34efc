#include <map>

#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <zeroshard/long_sequences.h>
#include <zeroshard/recompute.h>

#include "base/fail.h"
#include "device/offloaded_activation.h"
#include "engine/graph.h"
#include "engine/rerun.h"
#include "parallel/slices.h"
#include "parameter/guarded_region.h"

namespace zeroshard {
namespace {

using Tensors = std::vector<at::Tensor>;
using torch::autograd::AutogradContext;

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
    Tensors results;
    record_graph([&] {
      Tensors arguments;
      for (const at::Tensor& input : given) {
        // The detached input is a leaf that requires grad, and must not be taken for a parameter.
        if (ManagedStorage* storage = ManagedStorage::of(input)) storage->rule_out_parameter();
        detached.push_back(input.detach().requires_grad_(input.requires_grad()));
        arguments.push_back(copied_inputs[arguments.size()] ? mark_copied_to_slices(detached.back())
                                                            : detached.back());
      }
      results = function(arguments);
    });
    return results;
  }

  std::function<Tensors(const Tensors&)> function;
  size_t inputs;
  Circumstances circumstances;
  Tensors outputs;  // Of the first call, until autograd has taken them.
  std::vector<bool> differentiable;
  std::vector<bool> copied_inputs;  // What `is_copied` says of each input.

  struct Offloaded {
    std::shared_ptr<OffloadedActivation> values;
    bool requires_grad;
  };
  std::map<size_t, Offloaded> offloaded;  // By their place among the inputs.
};

/// One autograd node for the whole block. The node's inputs are the function's inputs, followed by
/// the parameters that the function used. The outer graph therefore reaches every parameter, and
/// each parameter gets its gradient once.
struct Recompute : torch::autograd::Function<Recompute> {
  static Tensors forward(AutogradContext* context, at::TensorList sources,
                         const c10::intrusive_ptr<Block>& block) {
    Tensors saved = sources.vec();
    const bool offloads = std::ranges::any_of(sources, [](const at::Tensor& each) {
      return LongSequences::of(each).offload_activations;
    });
    for (size_t i = 0; offloads && i < block->inputs; ++i) {
      if (!OffloadedActivation::suits(saved[i]) || ShardedParameter::of(saved[i]) != nullptr)
        continue;
      block->offloaded[i] = {OffloadedActivation::start(saved[i]), saved[i].requires_grad()};
      saved[i].reset();
    }
    context->save_for_backward(saved);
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
    auto& block = dynamic_cast<Block&>(*context->saved_data["block"].toCapsule());
    Tensors saved = context->get_saved_variables();
    for (const auto& [index, input] : block.offloaded)
      saved[index] = input.values->fetch().requires_grad_(input.requires_grad);
    if (!torch::autograd::get_current_graph_task_keep_graph()) block.offloaded.clear();
    Tensors sources;
    Tensors outputs;
    Circumstances(block.circumstances).rerun([&] {
      outputs = block.call(std::span(saved).first(block.inputs), sources);
    });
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
