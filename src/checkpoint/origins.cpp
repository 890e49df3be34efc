#include "checkpoint/origins.h"

#include <mutex>

#include <ATen/ATen.h>

#include "checkpoint/manifest.h"
#include "checkpoint/source.h"
#include "formats/hugging_face.h"
#include "parameter/owner.h"

namespace zeroshard {
namespace {

/// The origins of ordinary tensors, which wait here until those tensors are sharded.
struct EarlyOrigins {
  struct Entry {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    Origin origin;
  };
  static EarlyOrigins& get() {
    static auto* const kAll = new EarlyOrigins;
    return *kAll;
  }

  std::mutex mutex;
  std::map<const c10::TensorImpl*, Entry> entries;
  size_t next_cleaning = 1024;
};

/// Of the ranks that hold the same elements, only the first counts them.
bool counts_its_shard(const ShardedParameter& parameter) {
  const ProcessGroups& groups = parameter.groups();
  return groups.replica.rank() == 0 && (parameter.spec().split || groups.tensor.rank() == 0);
}

/// Collective. The sums wrap around.
std::vector<uint64_t> sum_over_ranks(std::vector<uint64_t> terms, Group& ranks) {
  if (terms.empty()) return terms;
  const at::Tensor own = at::from_blob(terms.data(), {std::ssize(terms)}, at::kLong);
  const at::Tensor all = allocate(own.numel() * ranks.size(), at::kLong, ranks.device());
  ranks.all_gather(all, own.to(ranks.device()), "add up the checksums").wait();
  const at::Tensor gathered = ranks.to_host(all, "add up the checksums");
  const std::span values(gathered.const_data_ptr<int64_t>(), gathered.numel());
  std::vector<uint64_t> sums(terms.size());
  for (size_t i = 0; i < values.size(); ++i)
    sums[i % sums.size()] += static_cast<uint64_t>(values[i]);
  return sums;
}

/// The ranks' results add up to zero if the parameter has the `stored` values.
uint64_t difference_from(ShardedParameter& parameter, const LocalVector& stored) {
  // Only a checksum is left of the values that a quantized parameter was given.
  if (parameter.spec().encoding)
    return parameter.store().checksum_of(stored) - parameter.checksum();
  ParameterOwner* owner = parameter.owner();
  const LocalVector held = owner != nullptr ? owner->master(parameter) : parameter.shard();
  constexpr int64_t kCompared = int64_t{1} << 21;
  for (int64_t first = 0; first < held.numel(); first += kCompared) {
    const Range part{first, std::min(first + kCompared, held.numel())};
    if (!stored[part].load().to(held.dtype()).equal(held[part].load().cpu())) return 1;
  }
  return 0;
}

}  // namespace

bool may_expire(const fs::path& source) {
  const fs::path folder = fs::is_directory(source) ? source : source.parent_path();
  // transformers' Trainer deletes the folders that it names so, under `save_total_limit`.
  return fs::exists(source / Manifest::kFileName) ||
         fs::weakly_canonical(folder).filename().string().starts_with("checkpoint-");
}

Elements OriginFiles::values_of(const fs::path& source, const Shape& shape,
                                const json::value& formula) {
  if (!opened_.contains(source))
    opened_[source] = lookup_in(WeightSource::open_base(source).tensors, source);
  return DerivedTensor{.name = "a frozen weight", .shape = shape, .formula = formula}.evaluate(
      opened_[source]);
}

LocalVector OriginFiles::shard_of(const ShardedParameter& parameter) {
  const Origin& origin = parameter.provenance().origin.value();
  const DerivedTensor whole{.shape = parameter.layout().slice().shape};
  const StoredTensor own =
      whole.stored(values_of(origin.source, whole.shape, json::parse(origin.formula)))
          .sliced(parameter.layout().slice());
  return LocalVector::computed(
      parameter.range().size(), at::kFloat,
      [own, begin = parameter.range().begin](const at::Tensor& out, int64_t first) {
        own.read_into(out, begin + first);
      });
}

void note_origin(const ModelParameter& parameter, const std::optional<Origin>& origin) {
  if (parameter.sharded) {
    parameter.sharded->provenance().origin = origin;
    return;
  }
  EarlyOrigins& early = EarlyOrigins::get();
  const std::scoped_lock lock(early.mutex);
  const auto& tensor = parameter.leaves.front().getIntrusivePtr();
  early.entries.erase(tensor.get());
  if (origin)
    early.entries.emplace(
        tensor.get(), EarlyOrigins::Entry{decltype(EarlyOrigins::Entry::tensor)(tensor), *origin});
  if (early.entries.size() < early.next_cleaning) return;
  std::erase_if(early.entries, [](const auto& each) { return each.second.tensor.expired(); });
  early.next_cleaning = 2 * early.entries.size() + 1024;
}

void find_origins(const ModelView& model, const std::vector<ModelParameter>& parameters) {
  std::map<std::string, const ModelParameter*> unknown;
  for (const ModelParameter& parameter : parameters) {
    if (parameter.requires_grad() || parameter.sharded->provenance().origin) continue;
    EarlyOrigins& early = EarlyOrigins::get();
    const std::scoped_lock lock(early.mutex);
    if (const auto found = early.entries.extract(parameter.leaves.front().unsafeGetTensorImpl())) {
      parameter.sharded->provenance().origin = found.mapped().origin;
      continue;
    }
    for (const std::string& name : parameter.names) unknown[name] = &parameter;
  }
  if (unknown.empty() || !model.library.origins) return;
  const json::value sources = parse_json(model.library.origins(), "the model's origins");
  for (const json::value& source : sources.as_array()) {
    const std::string path(source.at("source").as_string());
    const bool is_lasting = !may_expire(path);
    for (const DerivedTensor& tensor : DerivedTensor::from_json(source.at("tensors"))) {
      const auto found = unknown.find(tensor.name);
      if (found != unknown.end() && found->second->slice().shape == tensor.shape)
        found->second->sharded->provenance().origin =
            Origin{path, json::serialize(tensor.formula), is_lasting};
    }
  }
}

void check_origins(const std::vector<ParameterPtr>& parameters, Group& ranks, OriginFiles& files) {
  // For each parameter: the number of ranks that cannot read it, and then its difference.
  std::vector<uint64_t> terms(2 * parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    ShardedParameter& parameter = *parameters[i];
    const auto& origin = parameter.provenance().origin;
    const auto compare = [&] {
      const LocalVector stored = files.shard_of(parameter);
      if (counts_its_shard(parameter)) terms[2 * i + 1] = difference_from(parameter, stored);
    };
    if (!origin || !origin->is_lasting || (!origin->is_checked && failure_of(compare)))
      terms[2 * i] = 1;
  }
  const std::vector<uint64_t> sums = sum_over_ranks(std::move(terms), ranks);
  for (size_t i = 0; i < parameters.size(); ++i) {
    std::optional<Origin> origin = parameters[i]->provenance().origin;
    if (!origin) continue;
    origin->is_lasting = origin->is_checked = sums[2 * i] == 0;
    parameters[i]->provenance().origin =
        origin->is_lasting && sums[2 * i + 1] != 0 ? std::nullopt : origin;
  }
}

std::vector<uint64_t> checksums_of(const std::vector<ParameterPtr>& parameters, Group& ranks) {
  std::vector<uint64_t> terms(parameters.size());
  if (parameters.empty()) return terms;
  ranks.run_or_fail_all("check the frozen weights", [&] {
    for (size_t i = 0; i < terms.size(); ++i) {
      if (counts_its_shard(*parameters[i])) terms[i] = parameters[i]->checksum();
    }
  });
  return sum_over_ranks(std::move(terms), ranks);
}

}  // namespace zeroshard
