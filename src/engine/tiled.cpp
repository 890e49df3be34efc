#include <torch/csrc/autograd/custom_function.h>

#include <zeroshard/recompute.h>

#include "base/fail.h"
#include "dispatch/hold_data.h"
#include "engine/gradient_store.h"
#include "engine/graph.h"
#include "engine/rerun.h"

namespace zeroshard {
namespace {

using torch::autograd::variable_list;

/// With as many tokens as the model is wide, a tile's activations are about as large as the
/// weights. Beyond 64 tiles, more of them would add launches and save little.
int64_t tokens_in_tile(const at::Tensor& input) {
  return std::max(input.size(2), ceil_div(input.size(0) * input.size(1), 64));
}

variable_list tiles_of(const at::Tensor& tensor, int64_t tokens) {
  return tensor.flatten(0, 1).unsqueeze(0).split(tokens, 1);
}

/// The weights are kept here, and not saved by autograd, whose hooks could replace them by copies.
struct TiledFunction : torch::CustomClassHolder {
  TiledFunction(std::function<at::Tensor(const at::Tensor&)> function, at::Device device)
      : function(std::move(function)), circumstances(device) {}

  /// Runs the function again on one tile, and returns the gradients of the tile and the weights.
  variable_list differentiate_tile(const at::Tensor& tile, const at::Tensor& gradient,
                                   Circumstances& state) const {
    variable_list sources{tile};
    sources.insert(sources.end(), weights.begin(), weights.end());
    at::Tensor output;
    state.rerun([&] { record_graph([&] { output = function(tile); }); });
    if (!output.requires_grad()) return variable_list(sources.size());
    const Graph graph(variable_list{output});
    for (const Graph::Leaf& leaf : graph.leaves()) {
      const auto is_leaf = [&](const at::Tensor& source) { return source.is_same(leaf.tensor); };
      if (std::ranges::any_of(sources, is_leaf)) continue;
      fail("a tiled function uses a tensor of shape ", leaf.tensor.sizes(),
           " that requires grad and is not among its weights. Add it to them.");
    }
    return differentiate({output}, {gradient}, sources);
  }

  std::function<at::Tensor(const at::Tensor&)> function;
  Circumstances circumstances;
  variable_list weights;
  std::vector<int64_t> versions;
};

struct Tiled : torch::autograd::Function<Tiled> {
  /// `weights` are those of `work`, and are here so that the outer graph reaches them.
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            at::TensorList weights, const c10::intrusive_ptr<TiledFunction>& work,
                            bool trains) {
    // This shows UnshardGuard that grad mode is off for a Function, and not for an evaluation.
    const c10::AutoFwGradMode in_function(!trains);
    const auto held = hold_data(weights);
    const int64_t tokens = tokens_in_tile(input);
    at::Tensor output;
    variable_list places;
    for (size_t i = 0; const at::Tensor& tile : tiles_of(input, tokens)) {
      const at::Tensor result = work->function(tile);
      if (result.dim() != 3 || result.size(0) != 1 || result.size(1) != tile.size(1)) {
        fail("a tiled function has turned ", tile.sizes(), " into ", result.sizes(),
             ". Return one row for each token.");
      }
      if (i == 0) {
        output = at::empty({input.size(0), input.size(1), result.size(2)}, result.options());
        places = tiles_of(output, tokens);
      }
      places[i++].copy_(result);
    }
    context->save_for_backward({input});
    context->saved_data["work"] = c10::IValue::make_capsule(work);
    return output;
  }

  static variable_list backward(torch::autograd::AutogradContext* context,
                                const variable_list& gradients) {
    if (at::GradMode::is_enabled()) {
      fail(
          "a tiled function has no second derivative. For create_graph, set "
          "\"zeroshard.tiled_mlp\" to false.");
    }
    const auto& work = dynamic_cast<TiledFunction&>(*context->saved_data["work"].toCapsule());
    const at::Tensor input = context->get_saved_variables().front().detach();
    for (size_t i = 0; i < work.weights.size(); ++i) {
      if (work.weights[i]._version() == work.versions[i]) continue;
      fail("a weight of a tiled function has changed since its forward pass. Run backward first.");
    }
    const auto held = hold_data(work.weights);
    const int64_t tokens = tokens_in_tile(input);
    const variable_list tiles = tiles_of(input, tokens);
    const variable_list seeds = tiles_of(gradients[0], tokens);
    // The last two entries are for `work` and `trains`.
    variable_list sums(work.weights.size() + 3);
    if (context->needs_input_grad(0)) sums[0] = at::zeros(input.sizes(), input.options());
    Circumstances state = work.circumstances;
    for (size_t i = 0; i < tiles.size(); ++i) {
      const variable_list found = work.differentiate_tile(
          tiles[i].detach().requires_grad_(sums[0].defined()), seeds[i], state);
      if (found[0].defined()) tiles_of(sums[0], tokens)[i].copy_(found[0]);
      for (size_t j = 1; j < found.size(); ++j) {
        if (!found[j].defined()) continue;
        if (sums[j].defined()) {
          accumulate(sums[j], at::promote_types(found[j].scalar_type(), at::kFloat), found[j]);
        } else {
          sums[j] = found[j];
        }
      }
    }
    return sums;
  }
};

}  // namespace

at::Tensor tiled(std::function<at::Tensor(const at::Tensor&)> function, const at::Tensor& input,
                 const std::vector<at::Tensor>& weights) {
  if (input.dim() != 3)
    fail("zs::tiled needs an input of [batch, positions, width], but got ", input.sizes(), ".");
  if (input.size(0) * input.size(1) <= tokens_in_tile(input)) return function(input);
  const Scope pause(std::nullopt);
  if (ManagedStorage* storage = ManagedStorage::of(input)) storage->rule_out_parameter();
  const auto work = c10::make_intrusive<TiledFunction>(std::move(function), input.device());
  for (const at::Tensor& weight : weights) {
    const auto is_it = [&](const at::Tensor& other) { return other.is_same(weight); };
    if (std::ranges::any_of(work->weights, is_it)) continue;
    work->weights.push_back(weight);
    work->versions.push_back(weight.is_inference() ? 0 : weight._version());
  }
  return Tiled::apply(input, at::TensorList(work->weights), work, at::GradMode::is_enabled());
}

}  // namespace zeroshard
