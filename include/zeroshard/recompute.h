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
ZEROSHARD_API std::vector<at::Tensor> recompute(
    std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)> function,
    const std::vector<at::Tensor>& inputs);

/// An overload of `recompute` for a function with one input and one output.
ZEROSHARD_API at::Tensor recompute(std::function<at::Tensor(const at::Tensor&)> function,
                                   const at::Tensor& input);

}  // namespace zeroshard
