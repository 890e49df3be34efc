#include "checkpoint/base_model.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "checkpoint/file_share.h"
#include "kernels/encoding.h"

namespace zeroshard {
namespace {

using BaseTensor = FineTuning::BaseTensor;

/// The name of the layer whose weight the parameter is.
std::string layer_of(const ModelParameter& parameter) {
  const std::string& name = parameter.names.front();
  return name.substr(0, name.rfind('.'));
}

/// Collective. The checksum of each whole parameter.
std::vector<uint64_t> checksums_of(const std::vector<ParameterPtr>& parameters, Group& ranks) {
  std::vector<uint64_t> sums(parameters.size());
  if (parameters.empty()) return sums;
  ranks.run_or_fail_all("check the frozen weights", [&] {
    for (size_t i = 0; i < sums.size(); ++i) {
      const ProcessGroups& groups = parameters[i]->groups();
      // Of the ranks that hold the same elements, only the first counts them.
      if (groups.replica.rank() == 0 && (parameters[i]->spec().split || groups.tensor.rank() == 0))
        sums[i] = parameters[i]->checksum();
    }
  });
  const at::Tensor own = at::from_blob(sums.data(), {std::ssize(sums)}, at::kLong);
  const at::Tensor all = allocate(own.numel() * ranks.size(), at::kLong, ranks.device());
  ranks.all_gather(all, own.to(ranks.device()), "add up the checksums").wait();
  const at::Tensor terms = ranks.to_host(all, "add up the checksums");
  const std::span values(terms.const_data_ptr<int64_t>(), terms.numel());
  std::ranges::fill(sums, 0);
  for (size_t i = 0; i < values.size(); ++i)
    sums[i % sums.size()] += static_cast<uint64_t>(values[i]);
  return sums;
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

bool lies_in(const fs::path& path, const fs::path& folder) {
  std::error_code missing;
  return fs::equivalent(path.parent_path(), folder, missing);
}

/// The two matrices of the adapter that is being merged, as factors of the change to its weight.
struct LatestFactors {
  std::mutex mutex;
  std::string weight;
  at::Tensor left;
  at::Tensor right;
};

StoredTensor merged(const StoredTensor& weight, const StoredTensor& a, const StoredTensor& b,
                    const AdapterSettings& adapter, const std::shared_ptr<LatestFactors>& latest) {
  const auto read = [=](std::span<char> out, int64_t first) {
    std::unique_lock lock(latest->mutex);
    if (latest->weight != weight.name) {
      latest->left = (adapter.transposed ? read_whole(a).t() : read_whole(b)).to(at::kFloat);
      latest->right = (adapter.transposed ? read_whole(b).t() : read_whole(a)).to(at::kFloat);
      latest->weight = weight.name;
    }
    const at::Tensor left = latest->left;
    const at::Tensor right = latest->right;
    lock.unlock();
    const at::Tensor values = at::from_blob(out.data(), {std::ssize(out) / 4}, at::kFloat);
    weight.read_into(values, first);
    const int64_t width = right.size(1);
    const at::Tensor rows = left.slice(0, first / width, ceil_div(first + values.numel(), width));
    values.add_(
        at::mm(rows, right).mul_(adapter.scale).view(-1).narrow(0, first % width, values.numel()));
  };
  return {weight.name, at::kFloat, weight.shape, read};
}

}  // namespace

FineTuning describe_fine_tuning(const std::vector<ModelParameter>& parameters, Group& ranks,
                                const fs::path& folder) {
  FineTuning tuning;
  bool is_quantized = false;
  for (const ModelParameter& parameter : parameters) {
    is_quantized = is_quantized || parameter.sharded->spec().encoding;
    if (const Adapter* adapter = parameter.adapter()) {
      tuning.adapters[layer_of(parameter)] = {adapter->rank(), adapter->scale, adapter->dropout,
                                              adapter->transposed};
    }
  }
  if (!is_quantized && tuning.adapters.empty()) return tuning;
  std::vector<ParameterPtr> left_out;
  for (const ModelParameter& parameter : parameters) {
    const auto& origin = parameter.sharded->origin();
    if (parameter.requires_grad()) {
      tuning.trained.push_back(parameter.names.front());
    } else if (origin && !lies_in(origin->source, folder)) {  // A save may replace such a base.
      left_out.push_back(parameter.sharded);
      tuning.base.push_back({parameter.names, parameter.slice().shape, origin->source,
                             origin->tensor, 0, parameter.sharded->dtype() == at::kHalf});
    }
  }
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

void add_base(WeightSource& source, const fs::path& place) {
  std::map<fs::path, std::map<std::string, StoredTensor>> opened;
  for (const BaseTensor& wanted : source.fine_tuning().base) {
    const fs::path path = place.empty() ? fs::path(wanted.source) : place;
    const auto [entry, is_new] = opened.try_emplace(path);
    const auto failure = failure_of([&] {
      if (!is_new) return;
      for (const StoredTensor& tensor : WeightSource::open(path, "").tensors)
        entry->second[tensor.name] = tensor;
    });
    const auto found = entry->second.find(wanted.stored_name);
    if (found == entry->second.end() || found->second.shape != wanted.shape ||
        checksum_of(found->second, wanted.is_fp16) != wanted.checksum) {
      fail(source.path, " was trained on the frozen weights of ", wanted.source, ", but ",
           failure.value_or(text(path, " has no ", wanted.stored_name, " with the same values.")),
           " If that model has moved, name its place with `zeroshard consolidate --base`.");
    }
    source.tensors.push_back({wanted.names.front(),
                              found->second.dtype,
                              wanted.shape,
                              found->second.read,
                              {wanted.names.begin() + 1, wanted.names.end()}});
  }
}

void merge_adapters(WeightSource& source) {
  std::map<std::string, StoredTensor> by_name;
  for (const StoredTensor& tensor : source.tensors) by_name[tensor.name] = tensor;
  const auto latest = std::make_shared<LatestFactors>();
  for (const auto& [layer, adapter] : source.fine_tuning().adapters) {
    const auto a = by_name.extract(layer + kLoraA);
    const auto b = by_name.extract(layer + kLoraB);
    const auto weight = by_name.find(layer + ".weight");
    if (a.empty() || b.empty() || weight == by_name.end())
      fail(source.path, " lacks the weight or the adapter of ", layer, ". Save the whole model.");
    weight->second = merged(weight->second, a.mapped(), b.mapped(), adapter, latest);
  }
  source.tensors.clear();
  for (auto& [name, tensor] : by_name) source.tensors.push_back(std::move(tensor));
}

void note_origins(const std::vector<ModelParameter>& parameters, const fs::path& folder) {
  WeightSource source;
  if (failure_of([&] { source = WeightSource::open(folder, ""); }) || source.checkpoint ||
      source.may_expire())
    return;
  std::map<std::string, Shape> shapes;
  for (const StoredTensor& tensor : source.tensors) shapes[tensor.name] = tensor.shape;
  for (const ModelParameter& parameter : parameters) {
    // A file that was saved from the model without its head lacks the first part of each name.
    const std::string& full = parameter.names.front();
    const auto found = shapes.find(shapes.contains(full) ? full : full.substr(full.find('.') + 1));
    if (found != shapes.end() && found->second == parameter.slice().shape)
      parameter.sharded->set_origin({{fs::absolute(source.path).string(), found->first}});
  }
}

}  // namespace zeroshard
