#include "parameter/materialize.h"

#include <malloc.h>

#include <map>
#include <ranges>
#include <set>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/hash.h"
#include "base/plain_tensors.h"
#include "parameter/init_ops.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

constexpr int64_t kMostHeldBytes = int64_t{4} << 20;

void take_keys(Group& group, const std::vector<uint64_t*>& keys) {
  std::vector<uint64_t> values;
  values.reserve(keys.size());
  for (const uint64_t* key : keys) values.push_back(*key);
  group.broadcast_coalesced({at::from_blob(values.data(), {std::ssize(values)}, at::kLong)},
                            "take rank 0's random keys");
  for (size_t i = 0; i < keys.size(); ++i) *keys[i] = values[i];
}

void agree_in(ProcessGroups& groups, Pages pages) {
  std::vector<std::string> lines;
  std::vector<uint64_t*> keys;
  std::vector<at::Tensor> common_values;
  std::vector<at::Tensor> slice_values;
  const auto append = [](auto& to, const auto& from) {
    to.insert(to.end(), from.begin(), from.end());
  };
  for (const PagePtr& page : pages) {
    lines.push_back(text(page->label(), " (ID ", page->id, ", ", page->dtype(), " ",
                         at::IntArrayRef(page->split().shape), ") written by ",
                         page->recipe.describe()));
    RankInputs inputs;
    page->recipe.collect(inputs);
    if (inputs.sliced && !page->home.split) {
      fail(page->label(),
           " was computed from a split parameter, and so differs between the "
           "tensor-parallel ranks. Compute it from the unsplit one, and then split both.");
    }
    if (inputs.random_unsliced && page->home.split) {
      fail(page->label(),
           " is split, and was given a random tensor of the size of one slice, which would make "
           "all slices alike. Initialize it before it is split, or with normal_ or uniform_.");
    }
    append(keys, inputs.keys);
    append(common_values, inputs.unsplit_values);
    append(page->home.split ? slice_values : common_values, inputs.values);
  }
  groups.all.agree(
      lines, pages.size() == 1 ? "initialize " + pages[0]->label() : "initialize parameters",
      "Build and initialize the model alike on every rank. For a write on one rank alone, "
      "use a writable zs::GatheredParameters guard.");
  if (!keys.empty()) take_keys(groups.all, keys);
  groups.all.broadcast_coalesced(common_values, "take rank 0's initial values");
  groups.data.broadcast_coalesced(slice_values, "take the first rank's initial slices");
}

void run_recipe(Page& page) {
  const Range range = page.range();
  const at::Device device = page.home.groups->device();
  if (page.shard.defined()) {
    page.recipe.apply(page.local(), range.begin);
  } else {
    const at::Tensor shard = (page.home.offloaded ? allocate_pinned : allocate)(
        page.partition.chunk, page.dtype(), device);
    page.recipe.evaluate(shard.narrow(0, 0, range.size()), range.begin);
    slice(shard, {range.size(), shard.numel()}).zero_();
    page.shard = shard;
  }
  page.recipe = Recipe(page.dtype(), page.numel());
}

}  // namespace

std::string names_of(Pages pages) {
  return listing(pages | std::views::transform([](const PagePtr& page) { return page->label(); }),
                 4);
}

void agree_on(Pages pages) {
  const PlainTensors plain;
  std::vector<PagePtr> waiting;
  std::set<Page*> seen;
  for (const PagePtr& page : pages) {
    if (!page->agreed && seen.insert(page.get()).second) waiting.push_back(page);
  }
  while (!waiting.empty()) {
    ProcessGroups& groups = *waiting.front()->home.groups;
    const auto same = std::ranges::stable_partition(
        waiting, [&](const PagePtr& page) { return page->home.groups != &groups; });
    if (groups.all.size() > 1) agree_in(groups, same);
    for (const PagePtr& page : same) page->agreed = true;
    waiting.erase(same.begin(), same.end());
  }
}

void settle(Pages pages) {
  if (std::ranges::all_of(pages, &Page::settled)) return;
  const PlainTensors plain;
  agree_on(pages);
  for (const PagePtr& page : pages) {
    if (!page->settled()) run_recipe(*page);
  }
}

void rehome(Page& page, const ShardingSpec& home) {
  const PlainTensors plain;
  const at::ScalarType dtype = home.dtype.value_or(page.dtype());
  const bool same_cut = home.groups == page.home.groups;
  if (same_cut && dtype == page.dtype() && home.offloaded == page.home.offloaded) {
    page.home = home;
    return;
  }
  const std::array self{page.share()};
  const bool had_shard = page.shard.defined();
  Recipe values = page.recipe;
  if (had_shard) {
    settle(self);
    const at::Tensor held = same_cut ? page.local() : gather_whole(page, page.shard, page.label());
    const int64_t held_from = same_cut ? page.range().begin : 0;
    values = Recipe(page.dtype(), page.numel(),
                    read_op("its earlier values", [=](const at::Tensor& out, int64_t first) {
                      out.copy_(held.narrow(0, first - held_from, out.numel()));
                    }));
  }
  page.home = home;
  page.reset(values.cast(dtype));
  if (had_shard) run_recipe(page);
}

void note_held_values(Page& page, int64_t bytes) {
  struct Held {
    std::vector<c10::weak_intrusive_ptr<Page>> pages;
    int64_t bytes = 0;
  };
  // By group, because only the ranks of one group see the same parameters.
  thread_local std::map<const Group*, Held> held_by_group;
  Held& held = held_by_group[&page.home.groups->all];
  held.pages.emplace_back(page.share());
  held.bytes += bytes + static_cast<int64_t>(sizeof(Page));
  if (held.bytes < kMostHeldBytes) return;

  // Most of those values have been overwritten since, and are gone.
  std::vector<PagePtr> holders;
  for (const auto& weak : std::exchange(held, {}).pages) {
    const PagePtr holder = weak.lock();
    RankInputs inputs;
    if (holder && holder->sharded()) holder->recipe.collect(inputs);
    inputs.values.insert(inputs.values.end(), inputs.unsplit_values.begin(),
                         inputs.unsplit_values.end());
    if (!inputs.values.empty()) holders.push_back(holder);
    for (const at::Tensor& values : inputs.values)
      held.bytes += static_cast<int64_t>(values.nbytes());
  }
  if (held.bytes < kMostHeldBytes / 2 && holders.size() < 1024) {
    held.pages = {holders.begin(), holders.end()};
  } else {
    held = {};
    settle(holders);
    // malloc would keep the holes that whole temporaries leave between long-lived objects.
    ::malloc_trim(0);
  }
}

void make_resident(Pages pages) {
  const PlainTensors plain;
  agree_on(pages);
  std::vector<PagePtr> allocated;
  for (const PagePtr& page : pages) {
    if (page->shard.defined()) {
      allocated.push_back(page);
      continue;
    }
    // Each rank computes all of it from the recipe, so nothing crosses the network.
    page->whole = allocate(page->partition.padded(), page->dtype(), page->device());
    page->recipe.evaluate(slice(page->whole, {0, page->numel()}), 0);
    slice(page->whole, {page->numel(), page->whole.numel()}).zero_();
    page->recipe = Recipe(page->dtype(), page->numel());
  }
  const UnshardGuard lease = UnshardGuard::for_guard(allocated, Buffers::kOneOff);
  for (const PagePtr& page : pages) {
    const int64_t chunk = page->partition.chunk;
    page->shard = page->group().size() == 1
                      ? page->whole
                      : page->whole.narrow(0, page->group().rank() * chunk, chunk);
    page->resident = true;
    page->open();
  }
}

}  // namespace zeroshard
