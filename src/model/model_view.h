#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <zeroshard/export.h>

namespace torch::nn {
class Module;
}

namespace zeroshard {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// A layer that multiplies its input by a matrix, its parameter `weight`. A stack of experts, which
/// has a matrix for each, counts as a layer too, under the name of its parameter.
struct LinearLayer {
  bool is_expert_stack() const { return weight.dim() == 3; }
  std::string weight_name() const { return is_expert_stack() ? name : name + ".weight"; }

  std::string name;
  at::Tensor weight;
  bool transposed = false;  // Whether the weight is [in, out].
  bool is_head = false;     // Whether the layer makes the model's output.
  /// Gives the layer a submodule whose only parameter is `weight`, and returns that parameter. For
  /// a stack, the submodule lies beside it, and its name begins with the stack's and an underscore.
  std::function<at::Tensor(const std::string& submodule, const at::Tensor& weight)> add_weight;
  std::function<bool()> is_training;
  /// Whether the model reads the weight without calling the layer. `has_run` says that the model is
  /// known to have computed with the weight.
  std::function<bool(bool has_run)> is_read_directly = [](bool) { return false; };
};

/// Whether a layer with this name, which has no dots, makes its model's output.
inline bool names_a_head(std::string_view name) {
  return name == "lm_head" || name == "classifier" || name == "score";
}

/// What a model's own library, such as transformers, would save.
struct Published {
  std::string weights;  // JSON. docs/checkpoint-format.md describes it.
  std::map<std::string, std::string> files;
  std::optional<std::map<std::string, std::string>> tokenizer;
  std::function<at::Tensor(int64_t index, const std::vector<at::Tensor>& operands)> call;
};

/// How a model's own library relates it to files. A member is null if there is no such library.
struct ModelLibrary {
  /// Describes the model's folder, with any adapters `merged` or else alone. It may write into
  /// `scratch`, and must not communicate.
  std::function<std::optional<Published>(const std::string& scratch, bool merged)> publish;
  /// Given a JSON list of stored tensors, returns the derived tensors that the library's loader
  /// would make of them.
  std::function<std::string(const std::string& stored)> convert;
  /// JSON that has, for each source that the model was loaded from, the loader's derived tensors.
  std::function<std::string()> origins;
  bool has_adapters = false;  // Whether the model has adapters of PEFT's.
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
  /// Only quantization, LoRA and expert parallelism need to know these.
  std::function<std::vector<LinearLayer>()> linear_layers = [] {
    return std::vector<LinearLayer>();
  };
  /// The names of the tensors that the model keeps in fp32 when the others have this dtype.
  std::function<std::set<std::string>(at::ScalarType)> kept_in_fp32 = [](at::ScalarType) {
    return std::set<std::string>();
  };
  /// What Python's modules return from `get_extra_state`. A value that is no tensor comes as its
  /// pickle, under a name that ends with `kPickleSuffix`.
  std::function<NamedTensors()> extra_state = [] { return NamedTensors(); };
  std::function<void(const NamedTensors&)> set_extra_state;
  ModelLibrary library;
  std::string class_name;
};

inline constexpr std::string_view kPickleSuffix = "_extra_state.pickle";

/// The view does not keep `module` alive.
ZEROSHARD_API ModelView view_of(const torch::nn::Module& module);
/// The view keeps `module` alive.
ModelView view_of(const std::shared_ptr<const torch::nn::Module>& module);

}  // namespace zeroshard
