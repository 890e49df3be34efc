#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace torch::nn {
class Module;
}

namespace zeroshard {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// A layer that multiplies its input by a matrix, its parameter `weight`.
struct LinearLayer {
  std::string name;
  at::Tensor weight;
  bool transposed = false;  // Whether the weight is [in, out].
  bool is_head = false;     // Whether the layer makes the model's output.
  /// Gives the layer a submodule whose only parameter is `weight`, and returns that parameter.
  std::function<at::Tensor(const std::string& submodule, const at::Tensor& weight)> add_weight;
  std::function<bool()> is_training;
};

/// All that the library needs from a model: its parameters and its buffers, by name. The public
/// functions turn their module into a ModelView at once, and nothing below them sees a module.
///
/// The members are callbacks, because a model may replace a buffer with another tensor at any time.
/// Each list must be in the same order on all ranks. A tied parameter appears under every name.
struct ModelView {
  std::function<NamedTensors()> parameters;
  std::function<NamedTensors()> buffers;
  /// The buffers that no checkpoint or state dict holds, which PyTorch calls non-persistent.
  std::function<NamedTensors()> unsaved_buffers = [] { return NamedTensors(); };
  /// Only quantization and LoRA need to know these.
  std::function<std::vector<LinearLayer>()> linear_layers = [] {
    return std::vector<LinearLayer>();
  };
  /// The names of the parameters that the model keeps in fp32 when the others have this dtype.
  std::function<std::set<std::string>(at::ScalarType)> kept_in_fp32 = [](at::ScalarType) {
    return std::set<std::string>();
  };
};

/// The view does not keep `module` alive.
ModelView view_of(const torch::nn::Module& module);
/// The view keeps `module` alive.
ModelView view_of(const std::shared_ptr<const torch::nn::Module>& module);

}  // namespace zeroshard
