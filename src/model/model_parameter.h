#pragma once

#include "model/model_view.h"
#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// One parameter as its model knows it. Tied weights are one ModelParameter with several names.
struct ModelParameter {
  bool requires_grad() const { return std::ranges::any_of(leaves, &at::Tensor::requires_grad); }
  /// This rank's tensor-parallel slice, which is the whole tensor if the parameter is not split.
  Split slice() const {
    return sharded && sharded->spec().split ? *sharded->spec().split
                                            : Split{leaves.front().sizes().vec()};
  }
  /// Null unless the parameter has a LoRA adapter.
  const Adapter* adapter() const { return sharded ? sharded->storage().adapter() : nullptr; }
  /// Whether the parameter must stay in fp32 when its model is converted to `dtype`.
  bool stays_fp32(at::ScalarType dtype) const {
    return dtype == at::kHalf ? stays_fp32_in_fp16 : dtype == at::kBFloat16 && stays_fp32_in_bf16;
  }
  /// Tells autograd that the values have changed, so that a stale graph refuses to run.
  void bump_version() const {
    for (const at::Tensor& leaf : leaves) leaf.unsafeGetTensorImpl()->bump_version();
  }

  /// Null until the parameter has been sharded.
  ParameterPtr sharded;
  std::vector<std::string> names;
  /// The tensors that the model holds. There are several if weights were tied with `set_data`.
  std::vector<at::Tensor> leaves;
  /// Whether the parameter belongs to a normalization with running statistics. LibTorch's kernels
  /// need such a parameter to have the dtype of those statistics.
  bool beside_statistics = false;
  bool stays_fp32_in_fp16 = false;
  bool stays_fp32_in_bf16 = false;
  /// Whether the parameter is the weight of a linear layer, and is neither tied nor the head's.
  bool is_quantizable = false;
  bool transposed = false;  // Whether that weight is [in, out].
  /// Whether the weight is [experts, out, in], or [experts, in, out].
  bool is_expert_stack = false;
};

/// The model's floating-point parameters, with tied weights merged. Throws if a parameter cannot be
/// sharded, or if two parameters overlap in memory without being tied.
ZEROSHARD_API std::vector<ModelParameter> list_parameters(const ModelView& model);

/// The encoding in which `spec` asks to keep the parameter, if any.
std::optional<Encoding> encoding_for(const ModelParameter& parameter, const ShardingSpec& spec);

/// Whether a load should leave the parameter's values in their file for now. The program may yet
/// freeze the parameter, which would then be quantized as it is read.
inline bool awaits_freezing(const ModelParameter& parameter) {
  return parameter.sharded->spec().quantize_frozen != Quantization::kNone &&
         parameter.requires_grad();
}

/// The tensors that are never sharded: the buffers, and the parameters that are not floating point.
NamedTensors list_buffers(const ModelView& model);
/// Like `list_buffers`, followed by the buffers that are not saved.
NamedTensors list_all_buffers(const ModelView& model);

/// Whether the parameters are all ordinary tensors, as in a model that was built outside a scope.
bool is_plain(const std::vector<ModelParameter>& parameters);

/// The engines that own any of the parameters. They are in the model's order, and not in that of
/// their addresses, so that their collectives come in the same order on every rank.
std::vector<ParameterOwner*> owners_of(const std::vector<ModelParameter>& parameters);

/// Whether the model has adapters or quantized weights, and so is mostly a frozen base.
bool is_fine_tuned(const ModelView& model, const std::vector<ModelParameter>& parameters);

/// The `sharded` member of each parameter.
std::vector<ParameterPtr> sharded_parameters(const std::vector<ModelParameter>& parameters);

}  // namespace zeroshard
