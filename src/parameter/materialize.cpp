#include "parameter/materialize.h"

#include <malloc.h>

#include <map>
#include <set>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/hash.h"
#include "base/plain_tensors.h"
#include "parameter/full_tensor.h"
#include "parameter/init_ops.h"

namespace zeroshard {
namespace {

constexpr int64_t kMostHeldBytes = int64_t{4} << 20;

void broadcast_keys(Group& group, const std::vector<uint64_t*>& keys) {
  std::vector<uint64_t> values;
  values.reserve(keys.size());
  for (const uint64_t* key : keys) values.push_back(*key);
  group.broadcast_coalesced({at::from_blob(values.data(), {std::ssize(values)}, at::kLong)},
                            "take rank 0's random keys");
  for (size_t i = 0; i < keys.size(); ++i) *keys[i] = values[i];
}

void check_slicing(const ShardedParameter& parameter, const RankInputs& inputs) {
  if (inputs.sliced && !parameter.spec().split) {
    fail(parameter.label(),
         " was computed from a split parameter, and so differs between the "
         "tensor-parallel ranks. Compute it from the unsplit one, and then split both.");
  }
  if (inputs.random_unsliced && parameter.spec().split) {
    fail(parameter.label(),
         " is split, and was given a random tensor of the size of one slice, which would make "
         "all slices alike. Initialize it before it is split, or with normal_ or uniform_.");
  }
}

/// A cheap summary of the random keys and explicit values in a recipe.
std::string fingerprint(const ShardedParameter& parameter) {
  RankInputs inputs;
  parameter.recipe().collect(inputs);
  std::string summary;
  for (const uint64_t* key : inputs.keys) summary += text(*key, " ");
  for (const at::Tensor& values : inputs.values) summary += text(values.sum().item(), " ");
  return summary;
}

bool has_shard(const ShardedParameter& parameter) {
  return parameter.residency() != ShardedParameter::Residency::kUnmaterialized;
}

/// Materializes from rank 0's values those parameters that follow it, if their recipes differ.
void follow_rank_0(Group& ranks, Parameters parameters) {
  std::vector<ShardedParameter*> followers;
  std::string hashes;
  constexpr size_t kWidth = sizeof(uint64_t);
  for (const ParameterPtr& parameter : parameters) {
    if (!parameter->spec().follows_rank_0 || has_shard(*parameter)) continue;
    followers.push_back(parameter.get());
    const auto hash =
        std::bit_cast<std::array<char, kWidth>>(hash_bytes(parameter->recipe().describe()));
    hashes.append(hash.data(), kWidth);
  }
  if (followers.empty()) return;
  const auto all = ranks.all_gather_object(hashes, "compare the initializers");
  // The caller says how the models differ.
  if (std::ranges::any_of(all, [&](const auto& each) { return each.size() != hashes.size(); }))
    return;
  for (size_t i = 0; i < followers.size(); ++i) {
    const auto is_alike = [&](const std::string& each) {
      return each.compare(i * kWidth, kWidth, hashes, i * kWidth, kWidth) == 0;
    };
    if (std::ranges::all_of(all, is_alike)) continue;
    ShardedParameter& parameter = *followers[i];
    const Recipe recipe = parameter.recipe().cast(at::promote_types(parameter.dtype(), at::kFloat));
    const at::Tensor values = allocate(parameter.numel(), recipe.dtype(), ranks.device());
    if (ranks.rank() == 0) recipe.evaluate(values, 0);
    ranks.broadcast(values, 0, "take rank 0's " + parameter.label()).wait();
    parameter.materialize_from(values);
  }
}

/// All of `parameters` belong to `groups`.
void agree_in(ProcessGroups& groups, Parameters parameters) {
  follow_rank_0(groups.all, parameters);
  std::vector<std::string> lines;
  std::vector<uint64_t*> keys;
  // Values that all ranks need alike, and values that differ between tensor-parallel ranks.
  std::vector<at::Tensor> common_values;
  std::vector<at::Tensor> slice_values;
  const auto append = [](auto& to, const auto& from) {
    to.insert(to.end(), from.begin(), from.end());
  };
  for (const ParameterPtr& parameter : parameters) {
    lines.push_back(text(parameter->label(), " (ID ", parameter->id(), ", ", parameter->dtype(),
                         " ", at::IntArrayRef(parameter->layout().slice().shape), ") written by ",
                         parameter->recipe().describe()));
    RankInputs inputs;
    parameter->recipe().collect(inputs);
    check_slicing(*parameter, inputs);
    append(keys, inputs.keys);
    append(common_values, inputs.unsplit_values);
    append(parameter->spec().split ? slice_values : common_values, inputs.values);
  }
  groups.all.agree(
      lines,
      parameters.size() == 1 ? "initialize " + parameters[0]->label() : "initialize parameters",
      "Build and initialize the model alike on every rank, and from one thread at a time. For a "
      "write on one rank alone, "
      "use a writable GatheredParameters guard.");
  // A tensor that was only taken for a parameter may be an input, which must keep its own values.
  std::vector<std::pair<ParameterPtr, std::string>> unsure;
  for (const ParameterPtr& parameter : parameters) {
    if (!parameter->has_name() && !parameter->spec().is_declared)
      unsure.emplace_back(parameter, fingerprint(*parameter));
  }
  if (!keys.empty()) broadcast_keys(groups.all, keys);
  groups.all.broadcast_coalesced(common_values, "take rank 0's initial values");
  groups.data.broadcast_coalesced(slice_values, "take the first rank's initial slices");
  for (const auto& [parameter, before] : unsure) {
    if (fingerprint(*parameter) != before) parameter->agreement().took_other_values = true;
  }
}

/// A recipe that reads the parameter's elements from `held`, which starts at element `held_from`.
Recipe recipe_reading(const ShardedParameter& parameter, const LocalVector& held,
                      int64_t held_from) {
  const auto read = [=](const at::Tensor& out, int64_t first) {
    LocalVector(out).copy_from(held[{first - held_from, first - held_from + out.numel()}]);
  };
  return {held.dtype(), parameter.numel(), read_op("its earlier values", held.dtype(), read)};
}

/// This rank's elements, in fp32 if the parameter still has the values that it was rounded from.
LocalVector own_values(const ShardedParameter& parameter) {
  return parameter.unrounded().exist()
             ? parameter.unrounded().read(parameter.shard(), {0, parameter.range().size()})
             : parameter.shard();
}

/// Collective. The checksum of this rank's whole slice.
uint64_t checksum_of_slice(ShardedParameter& parameter) {
  uint64_t sum = 0;
  for (const std::string& term : parameter.groups().shard.all_gather_object(
           text(parameter.checksum()), "add up the checksum of " + parameter.label()))
    sum += std::stoull(term);
  return sum;
}

}  // namespace

void agree_on_recipes(Parameters parameters) {
  const PlainTensors plain;
  std::vector<ParameterPtr> waiting;
  std::set<const ShardedParameter*> seen;
  for (const ParameterPtr& parameter : parameters) {
    if (!parameter->agreement().is_reached && seen.insert(parameter.get()).second)
      waiting.push_back(parameter);
  }
  // Each round handles the parameters that have the same process groups as the first one.
  while (!waiting.empty()) {
    ProcessGroups& groups = waiting.front()->groups();
    const auto round = std::ranges::stable_partition(
        waiting, [&](const ParameterPtr& parameter) { return &parameter->groups() != &groups; });
    if (groups.all.size() > 1) agree_in(groups, round);
    for (const ParameterPtr& parameter : round) parameter->agreement().is_reached = true;
    waiting.erase(round.begin(), round.end());
  }
}

void materialize(Parameters parameters, const ReadProgress& progress) {
  if (std::ranges::all_of(parameters, &ShardedParameter::is_up_to_date)) return;
  agree_on_recipes(parameters);
  read_in_parallel(parameters, progress ? progress : print_progress());
  for (const ParameterPtr& parameter : parameters) {
    if (!parameter->is_up_to_date()) parameter->materialize();
  }
}

Recipe full_recipe(ShardedParameter& parameter) {
  if (!has_shard(parameter)) return parameter.recipe();
  materialize(std::array{parameter.share()});
  const at::Tensor all = gather_slice(parameter.layout(), own_values(parameter), parameter.label());
  return recipe_reading(parameter, all, 0).cast(parameter.dtype());
}

void change_spec(ShardedParameter& parameter, const ShardingSpec& given) {
  if (parameter.try_keeping_shard(given)) return;
  const PlainTensors plain;
  if (!has_shard(parameter))
    return parameter.reset(given, parameter.shape(), Recipe(parameter.recipe()));
  materialize(std::array{parameter.share()});
  ShardingSpec spec = given;
  spec.dtype = spec.dtype.value_or(parameter.dtype());
  // Decoded values are not those that were loaded, so only another encoding can stand for those.
  const bool was_encoded = parameter.spec().encoding.has_value();
  const uint64_t checksum = was_encoded ? checksum_of_slice(parameter) : 0;
  if (was_encoded && !spec.encoding) parameter.provenance().origin = std::nullopt;
  // If the rank keeps its range, its own shard has all the values that it needs.
  const bool keeps_range =
      spec.groups == &parameter.groups() &&
      ShardLayout::of(spec, parameter.shape()).common_chunk() == parameter.layout().common_chunk();
  const LocalVector own = own_values(parameter);
  parameter.reset(
      spec, parameter.shape(),
      keeps_range
          ? recipe_reading(parameter, own, parameter.range().begin)
          : recipe_reading(parameter, gather_slice(parameter.layout(), own, parameter.label()), 0));
  parameter.materialize();
  if (was_encoded && spec.encoding)
    parameter.set_checksum(spec.groups->shard.rank() == 0 ? checksum : 0);
}

void change_shape(ShardedParameter& parameter, const Shape& shape) {
  if (shape == parameter.shape()) return;
  if (parameter.spec().split)
    fail(parameter.label(), " was given the shape ", at::IntArrayRef(shape),
         " after it was split. Change its shape first.");
  const PlainTensors plain;
  const bool had_shard = has_shard(parameter);
  parameter.reset(parameter.spec(), shape, full_recipe(parameter));
  if (had_shard) parameter.materialize();
}

void note_held_values(ShardedParameter& parameter, int64_t bytes) {
  struct Held {
    std::vector<c10::weak_intrusive_ptr<ManagedStorage>> storages;
    int64_t bytes = 0;
  };
  // Each mesh has its own count. Only the ranks of one mesh see the same parameters, and so only
  // they reach the limit at the same call.
  thread_local std::map<const Group*, Held> held_by_mesh;
  // The entry's own cost bounds the length of the list, even if the tensors are tiny.
  constexpr int64_t kEntryBytes = 1024;
  Held& held = held_by_mesh[&parameter.groups().all];
  held.storages.emplace_back(parameter.storage().share());
  held.bytes += bytes + kEntryBytes;
  if (held.bytes < kMostHeldBytes) return;

  // Later initializers have usually replaced most of those values, so count what is still held.
  std::vector<ParameterPtr> holders;
  for (const auto& weak : std::exchange(held, {}).storages) {
    const ParameterPtr holder(weak.lock());
    RankInputs inputs;
    if (holder) holder->recipe().collect(inputs);
    inputs.values.insert(inputs.values.end(), inputs.unsplit_values.begin(),
                         inputs.unsplit_values.end());
    if (!inputs.values.empty()) holders.push_back(holder);
    for (const at::Tensor& values : inputs.values)
      held.bytes += static_cast<int64_t>(values.nbytes());
  }
  if (held.bytes < kMostHeldBytes / 2 && holders.size() < 1024) {
    for (const ParameterPtr& holder : holders)
      held.storages.emplace_back(holder->storage().share());
  } else {
    held = {};
    materialize(holders);
    // The freed tensors leave holes between long-lived objects, which malloc would not give back.
    ::malloc_trim(0);
  }
}

}  // namespace zeroshard
