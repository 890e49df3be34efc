#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

#include <zeroshard/export.h>

namespace zeroshard {

/// Runs `function` with activation checkpointing. Returns `function(inputs)` but saves only the
/// inputs, and calls the function again during backward with the same random state and autocast
/// settings. Calls may nest.
///
/// The function is stored until backward, so it must capture by value. It may capture parameters,
/// but any other tensor that requires grad must be among the inputs. Its side effects happen twice,
/// but `Engine::backward` undoes the second change to its model's buffers of up to 65,536 elements,
/// such as BatchNorm's statistics.
///
/// With "zeroshard.offload_activations" in the config, the inputs wait in pinned host memory.
ZEROSHARD_API std::vector<at::Tensor> recompute(
    std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)> function,
    const std::vector<at::Tensor>& inputs);

/// An overload of `recompute` for a function with one input and one output.
ZEROSHARD_API at::Tensor recompute(std::function<at::Tensor(const at::Tensor&)> function,
                                   const at::Tensor& input);

/// Returns `function(input)` for a function that treats each token by itself, such as an MLP. It
/// runs on a tile of tokens at a time, and again in backward, so only one tile's activations exist.
/// `input` is [batch, positions, width], and a tile is [1, tokens, width].
///
/// `weights` must have every parameter that the function uses. They are gathered once for all
/// tiles, and their gradients are summed in fp32. The function must capture by value.
ZEROSHARD_API at::Tensor tiled(std::function<at::Tensor(const at::Tensor&)> function,
                               const at::Tensor& input, const std::vector<at::Tensor>& weights);

}  // namespace zeroshard
