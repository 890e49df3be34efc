#include "model/model_parameter.h"

#include <map>
#include <set>

#include "base/fail.h"
#include "dispatch/scope.h"

namespace zeroshard {
namespace {

/// The bytes of the storage from the tensor's first element to its last.
Range byte_extent(const at::Tensor& tensor) {
  int64_t last = tensor.storage_offset();
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  return {tensor.storage_offset() * tensor.element_size(), (last + 1) * tensor.element_size()};
}

bool same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.storage_offset() == b.storage_offset() &&
         a.sizes() == b.sizes() && a.strides() == b.strides();
}

void check_shardable(const std::string& name, const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_meta() || !tensor.is_leaf()) {
    fail("the parameter ", name,
         " is sparse, on the meta device, or the result of an operation "
         "that autograd recorded. Register a dense leaf tensor; `detach()` makes one.");
  }
  if (!Region(tensor.storage_offset(), tensor.sizes(), tensor.strides()).regular()) {
    fail("elements of the parameter ", name, " share memory, as after `expand`. Register a clone.");
  }
}

/// The name prefixes, such as "block.norm.", of the modules that keep running statistics.
std::set<std::string> prefixes_with_statistics(const ModelView& model) {
  constexpr std::string_view kSuffix = "running_mean";
  std::set<std::string> prefixes;
  for (const auto& [name, buffer] : model.buffers()) {
    if (name.ends_with(kSuffix)) prefixes.insert(name.substr(0, name.size() - kSuffix.size()));
  }
  return prefixes;
}

/// A parameter that the program itself has made or cast in 16 bits is no longer pinned.
void note_pins(const ModelView& model, std::vector<ModelParameter>& parameters) {
  const std::set<std::string> in_fp16 = model.kept_in_fp32(at::kHalf);
  const std::set<std::string> in_bf16 = model.kept_in_fp32(at::kBFloat16);
  for (ModelParameter& parameter : parameters) {
    const bool began_in_fp32 =
        parameter.leaves.front().scalar_type() == at::kFloat ||
        (parameter.sharded && parameter.sharded->storage().was_converted_from(at::kFloat));
    parameter.stays_fp32_in_fp16 = began_in_fp32 && in_fp16.contains(parameter.names.front());
    parameter.stays_fp32_in_bf16 = began_in_fp32 && in_bf16.contains(parameter.names.front());
  }
}

}  // namespace

std::vector<ModelParameter> list_parameters(const ModelView& model) {
  Scope::shard_watched_parameters();
  const std::set<std::string> normalizations = prefixes_with_statistics(model);
  std::vector<ModelParameter> parameters;
  // For each storage, a map from the byte at which a parameter starts to that parameter's index.
  std::map<const void*, std::map<int64_t, size_t>> placed;
  for (const auto& [name, tensor] : model.parameters()) {
    if (!tensor.is_floating_point()) continue;
    check_shardable(name, tensor);
    if (ManagedStorage* storage = ManagedStorage::of(tensor)) recognize_parameter(tensor, *storage);

    const Range extent = byte_extent(tensor);
    auto& neighbours = placed[tensor.storage().unsafeGetStorageImpl()];
    const auto after = neighbours.lower_bound(std::max(extent.end, extent.begin + 1));
    size_t index = parameters.size();
    if (after != neighbours.begin()) {
      const ModelParameter& other = parameters[std::prev(after)->second];
      if (same_view(other.leaves.front(), tensor)) {
        index = std::prev(after)->second;
      } else if (!byte_extent(other.leaves.front()).intersect(extent).empty()) {
        fail("the parameters ", other.names.front(), " and ", name,
             " are different views of the "
             "same memory. Register one, and take the other view of it in forward().");
      }
    }
    if (index == parameters.size()) {
      neighbours[extent.begin] = index;
      ShardedParameter* sharded = ShardedParameter::of(tensor);
      parameters.push_back({.sharded = sharded != nullptr ? sharded->share() : ParameterPtr()});
    }
    ModelParameter& parameter = parameters[index];
    parameter.names.push_back(name);
    parameter.beside_statistics = normalizations.contains(name.substr(0, name.rfind('.') + 1));
    const auto is_this = [&](const at::Tensor& leaf) { return leaf.is_same(tensor); };
    if (std::ranges::none_of(parameter.leaves, is_this)) parameter.leaves.push_back(tensor);
  }
  note_pins(model, parameters);
  std::map<std::string, LinearLayer> layers;
  for (const LinearLayer& layer : model.linear_layers()) layers[layer.weight_name()] = layer;
  for (ModelParameter& parameter : parameters) {
    const auto layer = layers.find(parameter.names.front());
    if (layer == layers.end()) continue;
    parameter.is_quantizable =
        parameter.names.size() == 1 && !layer->second.is_head && layer->second.weight.numel() > 0;
    parameter.transposed = layer->second.transposed;
    parameter.is_expert_stack = layer->second.is_expert_stack();
  }
  return parameters;
}

std::optional<Encoding> encoding_for(const ModelParameter& parameter, const ShardingSpec& spec) {
  if (spec.quantize_frozen == Quantization::kNone || parameter.requires_grad()) return std::nullopt;
  if (spec.quantize_frozen == Quantization::kStored) {
    if (spec.encoding && Encoding::is_published(spec.encoding->kind)) return spec.encoding;
    // A shard holds rounded values, from which the codes cannot be told.
    const bool is_unread = parameter.sharded && !parameter.sharded->store().padded().defined();
    return is_unread ? parameter.sharded->recipe().codes() : std::nullopt;
  }
  const auto kind =
      spec.quantize_frozen == Quantization::kNf4 ? Encoding::Kind::kNf4 : Encoding::Kind::kInt8;
  if (spec.encoding && spec.encoding->kind == kind) return spec.encoding;
  if (!parameter.is_quantizable) return std::nullopt;
  // All tensor-parallel slices need units of one size, so uneven slices get plain blocks.
  const Split slice = parameter.slice();
  if (slice.shape[slice.dim] / slice.fused % slice.ranks != 0) return Encoding{kind, kNf4Block};
  const Shape shape = slice.slice_shape();
  if (kind == Encoding::Kind::kInt8) return Encoding{kind, shape.back()};
  // bitsandbytes' blocks run along the input features, which are the rows of a transposed weight.
  const bool has_columns = parameter.transposed && shape[shape.size() - 2] % kNf4Block == 0;
  return Encoding{kind, kNf4Block, has_columns ? shape.back() : 1};
}

NamedTensors list_buffers(const ModelView& model) {
  NamedTensors buffers = model.parameters();
  std::erase_if(buffers, [](const auto& named) { return named.second.is_floating_point(); });
  std::ranges::move(model.buffers(), std::back_inserter(buffers));
  return buffers;
}

NamedTensors list_all_buffers(const ModelView& model) {
  NamedTensors buffers = list_buffers(model);
  std::ranges::move(model.unsaved_buffers(), std::back_inserter(buffers));
  return buffers;
}

bool is_plain(const std::vector<ModelParameter>& parameters) {
  return std::ranges::all_of(parameters, [](const ModelParameter& parameter) {
    const ManagedStorage* storage = ManagedStorage::of(parameter.leaves.front());
    return storage == nullptr ||
           (storage->kind() == ManagedStorage::Kind::kOrdinary && !storage->may_become_parameter());
  });
}

std::vector<ParameterOwner*> owners_of(const std::vector<ModelParameter>& parameters) {
  std::vector<ParameterOwner*> owners;
  for (const ModelParameter& parameter : parameters) {
    ParameterOwner* owner = parameter.sharded ? parameter.sharded->owner() : nullptr;
    if (owner != nullptr && std::ranges::count(owners, owner) == 0) owners.push_back(owner);
  }
  return owners;
}

bool is_fine_tuned(const ModelView& model, const std::vector<ModelParameter>& parameters) {
  return model.library.has_adapters ||
         std::ranges::any_of(parameters, [](const ModelParameter& parameter) {
           return parameter.adapter() || (parameter.sharded && parameter.sharded->spec().encoding);
         });
}

std::vector<ParameterPtr> sharded_parameters(const std::vector<ModelParameter>& parameters) {
  std::vector<ParameterPtr> sharded;
  sharded.reserve(parameters.size());
  for (const ModelParameter& parameter : parameters) sharded.push_back(parameter.sharded);
  return sharded;
}

}  // namespace zeroshard
