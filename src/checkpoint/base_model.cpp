#include "checkpoint/base_model.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "checkpoint/origins.h"
#include "formats/model_files.h"
#include "kernels/encoding.h"

namespace zeroshard {
namespace {

using BaseTensor = FineTuning::BaseTensor;

/// The name of the layer whose weight the parameter is.
std::string layer_of(const ModelParameter& parameter) {
  const std::string& name = parameter.names.front();
  return parameter.is_expert_stack ? name : name.substr(0, name.rfind('.'));
}

std::string quantization_of(const std::vector<ModelParameter>& parameters) {
  for (const ModelParameter& parameter : parameters) {
    // A published model's own codes change no value.
    if (const auto& encoding = parameter.sharded->spec().encoding;
        encoding && !Encoding::is_published(encoding->kind))
      return encoding->kind == Encoding::Kind::kNf4 ? "nf4" : "int8";
  }
  return "";
}

uint64_t checksum_of(const StoredTensor& tensor, bool is_fp16) {
  constexpr int64_t kPiece = int64_t{1} << 20;
  uint64_t sum = 0;
  for (int64_t first = 0; first < tensor.numel(); first += kPiece) {
    const at::Tensor values = scratch_vector(std::min(kPiece, tensor.numel() - first),
                                             is_fp16 ? at::kHalf : at::kFloat, at::kCPU);
    tensor.read_into(values, first);
    sum += additive_checksum(values.to(at::kFloat), first);
  }
  return sum;
}

/// `place` may be the folder of a base that was recorded by one of its files.
fs::path moved_base(const fs::path& recorded, const fs::path& place) {
  if (place.empty()) return recorded;
  const fs::path folder = locate_model(place);
  return fs::is_regular_file(folder / recorded.filename()) ? folder / recorded.filename() : folder;
}

}  // namespace

PeftFolder::Stacks stacks_of(const ModelView& model) {
  PeftFolder::Stacks stacks;
  for (const LinearLayer& layer : model.linear_layers()) {
    if (layer.is_expert_stack()) stacks.emplace_back(layer.name, layer.weight.size(0));
  }
  return stacks;
}

AdaptersByLayer describe_adapters(const ModelView& model,
                                  const std::vector<ModelParameter>& parameters) {
  std::map<std::string, LinearLayer> layers;
  for (const LinearLayer& layer : model.linear_layers()) layers[layer.name] = layer;
  AdaptersByLayer adapters;
  for (const ModelParameter& parameter : parameters) {
    const Adapter* adapter = parameter.adapter();
    if (adapter == nullptr) continue;
    const std::string layer = layer_of(parameter);
    const bool has_trained = adapter->has_been_recorded && adapter->b._version() > 0;
    adapters[layer] = {adapter->rank(),
                       adapter->scale,
                       adapter->dropout,
                       adapter->transposed,
                       layers[layer].is_read_directly(has_trained),
                       adapter->experts};
  }
  count_wrappers(adapters, stacks_of(model));
  return adapters;
}

FineTuning describe_fine_tuning(const ModelView& model,
                                const std::vector<ModelParameter>& parameters, Group& ranks) {
  if (!is_fine_tuned(model, parameters)) return {};
  FineTuning tuning{.adapters = describe_adapters(model, parameters),
                    .quantization = quantization_of(parameters)};
  std::vector<ModelParameter> frozen;
  for (const ModelParameter& parameter : parameters)
    parameter.requires_grad() ? tuning.trained.push_back(parameter.names.front())
                              : frozen.push_back(parameter);
  ranks.run_or_fail_all("find the frozen weights' files", [&] { find_origins(model, frozen); });
  OriginFiles files;
  check_origins(sharded_parameters(frozen), ranks, files);
  std::vector<ParameterPtr> left_out;
  for (const ModelParameter& parameter : frozen) {
    const auto& origin = parameter.sharded->provenance().origin;
    parameter.sharded->provenance().differs_from_base = !origin;
    if (!origin) tuning.added.push_back(parameter.names.front());
    if (!origin || !origin->is_lasting) continue;
    left_out.push_back(parameter.sharded);
    tuning.base.push_back({parameter.names, parameter.slice().shape, origin->source,
                           json::parse(origin->formula), 0,
                           parameter.sharded->dtype() == at::kHalf});
  }
  // A model that came from no files has no base to which anything was added.
  if (tuning.added.size() == frozen.size()) tuning.added.clear();
  for (size_t i = 0; const uint64_t sum : checksums_of(left_out, ranks))
    tuning.base[i++].checksum = sum;
  return tuning;
}

void require_same_base(const WeightSource& source, const std::vector<ModelParameter>& parameters,
                       Group& ranks) {
  const std::vector<BaseTensor>& base = source.fine_tuning().base;
  std::map<std::string, const ModelParameter*> by_name;
  for (const ModelParameter& parameter : parameters) by_name[parameter.names.front()] = &parameter;
  const auto refuse = [&](const BaseTensor& tensor, const std::string& difference) {
    fail(source.path, " was trained on the frozen weights of ", tensor.source,
         ", but this model's ", tensor.names.front(), " ", difference,
         ". Load that model first, and then the checkpoint.");
  };
  std::vector<ParameterPtr> held;
  for (const BaseTensor& tensor : base) {
    const auto found = by_name.find(tensor.names.front());
    if (found == by_name.end() || found->second->slice().shape != tensor.shape)
      refuse(tensor, "is missing or has another shape");
    held.push_back(found->second->sharded);
  }
  const std::vector<uint64_t> sums = checksums_of(held, ranks);
  for (size_t i = 0; i < base.size(); ++i) {
    if (sums[i] == base[i].checksum) continue;
    const bool is_rounded_alike = base[i].is_fp16 == (held[i]->dtype() == at::kHalf);
    refuse(base[i], is_rounded_alike ? "has other values"
                                     : "has other values, perhaps because only one run uses fp16");
  }
}

void require_same_scales(const AdaptersByLayer& saved, const fs::path& source,
                         const std::vector<ModelParameter>& parameters) {
  for (const ModelParameter& parameter : parameters) {
    const Adapter* own = parameter.adapter();
    const auto found = saved.find(layer_of(parameter));
    if (own == nullptr || found == saved.end()) continue;
    const AdapterSettings& other = found->second;
    if (own->rank() == other.rank && std::abs(own->scale - other.scale) <= 1e-9 * own->scale)
      continue;
    fail(source, " has an adapter of rank ", other.rank, " and alpha ",
         other.scale * static_cast<double>(other.rank), " on ", found->first,
         ", but the model's has rank ", own->rank(), " and alpha ",
         own->scale * static_cast<double>(own->rank()),
         ". Add the adapters with the saved settings.");
  }
}

void require_same_quantization(const WeightSource& source,
                               const std::vector<ModelParameter>& parameters) {
  const std::string& saved = source.fine_tuning().quantization;
  const std::string present = quantization_of(parameters);
  if (saved.empty() || saved == present) return;
  fail(source.path, " was trained on frozen weights in ", saved, ", and this model's are ",
       present.empty() ? "not quantized" : "in " + present, ". Resume with `--quantize ", saved,
       "` or with zeroshard.quantize_frozen, or load with weights_only.");
}

StoredTensors base_tensors(const WeightSource& source, const fs::path& place) {
  struct Shared {
    std::mutex mutex;
    OriginFiles files;
    std::map<std::string, StoredTensor> verified;
  };
  const auto shared = std::make_shared<Shared>();
  StoredTensors tensors;
  for (const BaseTensor& wanted : source.fine_tuning().base) {
    const DerivedTensor described{wanted.names.front(), at::kFloat, wanted.shape};
    const auto open = [=, checkpoint = source.path] {
      const std::scoped_lock lock(shared->mutex);
      StoredTensor& tensor = shared->verified[described.name];
      if (tensor.read) return tensor;
      const auto failure = failure_of([&] {
        const fs::path path = moved_base(wanted.source, place);
        const StoredTensor found =
            described.stored(shared->files.values_of(path, wanted.shape, wanted.formula));
        if (checksum_of(found, wanted.is_fp16) != wanted.checksum)
          fail(path, " has no ", described.name, " with the same values.");
        tensor = found;
      });
      if (!failure) return tensor;
      fail(checkpoint, " was trained on the frozen weights of ", wanted.source, ", but ", *failure,
           " If that model has moved, name its place with `zeroshard consolidate --base`.");
    };
    tensors.push_back({described.name,
                       described.dtype,
                       described.shape,
                       [open](std::span<char> out, int64_t first) { open().read(out, first); },
                       {wanted.names.begin() + 1, wanted.names.end()}});
  }
  return tensors;
}

std::map<std::string, json::value> merge_adapters(const AdaptersByLayer& adapters,
                                                  DerivedTensors& tensors) {
  std::map<std::string, DerivedTensor> by_name;
  for (const DerivedTensor& tensor : tensors) by_name[tensor.name] = tensor;
  std::map<std::string, json::value> merged;
  for (const auto& [layer, adapter] : adapters) {
    const auto a = by_name.extract(adapter.matrix_name(layer, kLoraA));
    const auto b = by_name.extract(adapter.matrix_name(layer, kLoraB));
    const auto weight = by_name.find(adapter.weight_name(layer));
    if (a.empty() || b.empty() || weight == by_name.end())
      fail("the weight or the adapter of ", layer, " is missing. Save the whole model.");
    merged[weight->first] =
        low_rank_sum(weight->second, a.mapped(), b.mapped(), adapter.scale, adapter.transposed);
  }
  std::erase_if(tensors,
                [&](const DerivedTensor& tensor) { return !by_name.contains(tensor.name); });
  return merged;
}

}  // namespace zeroshard
