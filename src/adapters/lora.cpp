#include "adapters/lora.h"

#include <set>

#include <ATen/ATen.h>

#include <zeroshard/tensor_parallel.h>

#include "checkpoint/base_model.h"
#include "checkpoint/load_weights.h"
#include "checkpoint/origins.h"
#include "dispatch/adopt.h"
#include "dispatch/scope.h"
#include "formats/model_files.h"
#include "model/shard_model.h"

namespace zeroshard {
namespace {

/// Makes the adapter of one layer, whose weight is sharded. Under tensor parallelism, the matrix
/// that shares the weight's split dimension is split like the weight.
void attach(const LinearLayer& layer, const AdapterSettings& settings) {
  ShardedParameter& weight = *ShardedParameter::of(layer.weight);
  const Split slice = weight.layout().slice();
  const int64_t experts = layer.is_expert_stack() ? slice.shape[0] : 0;
  const auto matrix = std::span(slice.shape).last(2);
  const int64_t inputs = matrix[layer.transposed ? 0 : 1];
  const int64_t outputs = matrix[layer.transposed ? 1 : 0];
  const int64_t inner = settings.rank * std::max<int64_t>(experts, 1);
  const bool is_split = weight.spec().split.has_value();
  const bool splits_outputs = slice.dim == (layer.transposed ? 1 : 0);

  // As in PEFT, adapters are made in fp32. An engine converts them to its own precision.
  ShardingSpec spec = weight.spec();
  spec.dtype.reset();
  spec.keeps_dtype = false;
  spec.split.reset();
  spec.encoding.reset();
  const Scope scope(spec);
  const c10::NoGradGuard no_grad;
  const double bound = 1 / std::sqrt(static_cast<double>(inputs));
  const at::Tensor a =
      layer.add_weight("lora_A", at::empty({inner, inputs}, at::kFloat).uniform_(-bound, bound));
  adopt(a, spec);
  const at::Tensor b = layer.add_weight("lora_B", at::zeros({outputs, inner}, at::kFloat));
  adopt(b, spec);
  if (is_split)
    splits_outputs ? split_parameter(b, 0, slice.fused) : split_parameter(a, 1, slice.fused);

  const auto use = [=, mesh = weight.groups().mesh.handle()](const Adapter& adapter) {
    if (!is_split) return std::pair(adapter.a, adapter.b);
    return splits_outputs ? std::pair(copy_to_slices(adapter.a, mesh), adapter.b)
                          : std::pair(adapter.a, copy_to_slices(adapter.b, mesh));
  };
  weight.storage().set_adapter({.weight = decltype(Adapter::weight)(layer.weight.getIntrusivePtr()),
                                .a = a,
                                .b = b,
                                .experts = experts,
                                .scale = settings.scale,
                                .dropout = settings.dropout,
                                .transposed = layer.transposed,
                                .is_training = layer.is_training,
                                .use = use});
}

bool has_adapters(const std::vector<ModelParameter>& parameters) {
  return std::ranges::any_of(parameters, &ModelParameter::adapter);
}

/// Collective. Checks everything before it changes the model.
void add_adapters(const ModelView& model, AdaptersByLayer wanted) {
  std::vector<ModelParameter> parameters = list_parameters(model);
  if (has_adapters(parameters) || !owners_of(parameters).empty()) {
    fail(
        "this model has adapters or an engine already. Add all adapters in one call, before you "
        "make the engine.");
  }
  std::vector<std::pair<LinearLayer, AdapterSettings>> chosen;
  for (const LinearLayer& layer : model.linear_layers()) {
    if (const auto found = wanted.extract(layer.name)) chosen.emplace_back(layer, found.mapped());
  }
  if (!wanted.empty()) {
    fail("there is an adapter for ", wanted.begin()->first,
         ", but the model has no linear layer of that name. Build the model that it was made for.");
  }
  std::set<std::string> tied;
  for (const ModelParameter& parameter : parameters) {
    if (parameter.names.size() > 1) tied.insert(parameter.names.begin(), parameter.names.end());
  }
  for (const auto& [layer, settings] : chosen) {
    if (tied.contains(layer.weight_name()))
      fail("the weight of ", layer.name, " is tied, and an adapter would change all of its uses. ",
           "Leave that layer out, or untie the weight.");
    if (!(settings.dropout >= 0 && settings.dropout < 1) || !std::isfinite(settings.scale))
      fail("LoRA needs a finite alpha, and a dropout from 0 to below 1.");
  }
  for (const ModelParameter& parameter : parameters) {
    for (const at::Tensor& leaf : parameter.leaves) leaf.set_requires_grad(false);
  }
  const at::Device device = adopt_parameters(parameters, list_buffers(model)).device();
  place_buffers(list_all_buffers(model), device, std::nullopt);
  // The base's files may be gone by the time of a save.
  find_origins(model, parameters);
  for (const auto& [layer, settings] : chosen) attach(layer, settings);
}

/// Returns the parameters of the modules that PEFT has trained whole, beside the adapters.
std::vector<at::Tensor> check_fit(const PeftFolder& peft, const ModelView& model) {
  std::set<std::string> unmatched;
  for (const StoredTensor& tensor : peft.tensors) unmatched.insert(tensor.name);
  for (const auto& [layer, settings] : peft.adapters) {
    if (unmatched.erase(settings.matrix_name(layer, kLoraA)) +
            unmatched.erase(settings.matrix_name(layer, kLoraB)) !=
        2)
      fail(peft.weights_file, " has only half of the adapter of ", layer, ". Save it again.");
  }
  std::vector<at::Tensor> trained;
  for (const ModelParameter& parameter : list_parameters(model)) {
    size_t found = 0;
    for (const std::string& name : parameter.names) found += unmatched.erase(name);
    if (found == 0) continue;
    if (found < parameter.names.size()) {
      fail(peft.weights_file, " has trained only one of the tied weights ",
           listing(parameter.names), ". Build the model with \"tie_word_embeddings\": false.");
    }
    const auto holds_it = [&](const std::string& module) {
      return text(".", parameter.names.front()).find(text(".", module, ".")) != std::string::npos;
    };
    if (std::ranges::any_of(peft.whole_modules, holds_it))
      trained.push_back(parameter.leaves.front());
  }
  for (const auto& [name, buffer] : list_buffers(model)) unmatched.erase(name);
  if (!unmatched.empty()) {
    fail(peft.weights_file, " has ", listing(unmatched),
         ", which the model lacks. Only adapters of linear layers can be loaded, into the model "
         "that they were made for.");
  }
  return trained;
}

}  // namespace

void add_lora(const ModelView& model, const LoraOptions& options) {
  constexpr int64_t kLargestRank = 1 << 16;
  if (options.rank < 1 || options.rank > kLargestRank)
    fail("the rank of LoRA is ", options.rank, ". Give one from 1 to ", kLargestRank, ".");
  const auto rank = static_cast<double>(options.rank);
  const AdapterSettings settings{options.rank, options.alpha.value_or(2 * rank) / rank,
                                 options.dropout};
  AdaptersByLayer wanted;
  std::set<std::string> unmatched(options.targets.begin(), options.targets.end());
  std::set<std::string> known;
  for (const LinearLayer& layer : model.linear_layers()) {
    known.insert(layer.name.substr(layer.name.rfind('.') + 1));
    if (options.targets.empty() && !layer.is_head && !layer.is_expert_stack() &&
        !layer.is_read_directly(false))
      wanted[layer.name] = settings;
    for (const std::string& target : options.targets) {
      if (layer.name != target && !layer.name.ends_with("." + target)) continue;
      wanted[layer.name] = settings;
      unmatched.erase(target);
    }
  }
  if (wanted.empty() || !unmatched.empty()) {
    fail("LoRA finds no linear layer for the targets [", listing(unmatched),
         "]. Choose among the model's: [", listing(known, 32), "].");
  }
  add_adapters(model, std::move(wanted));
}

void load_lora(const ModelView& model, const fs::path& folder) {
  const PeftFolder peft = PeftFolder::read(locate_model(folder), stacks_of(model));
  const std::vector<at::Tensor> trained = check_fit(peft, model);
  const std::vector<ModelParameter> parameters = list_parameters(model);
  if (has_adapters(parameters)) {
    require_same_scales(peft.adapters, folder, parameters);
  } else {
    add_adapters(model, peft.adapters);
    for (const at::Tensor& parameter : trained) parameter.set_requires_grad(true);
  }
  load_weights(model, peft.weights_file,
               {.allow_missing = true,
                .allow_unexpected = false,
                .rename = [&](const std::string& saved) { return peft.name_in_model(saved); }});
}

void add_lora(ModuleRef module, const LoraOptions& options) {
  add_lora(view_of(module.get()), options);
}

void load_lora(ModuleRef module, const fs::path& folder) {
  load_lora(view_of(module.get()), folder);
}

}  // namespace zeroshard
