#include "parameter/unshard.h"

#include <mutex>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "parameter/owner.h"

namespace zeroshard {

/// One all-gather in flight, for one page or a pack of them.
class Gather {
 public:
  explicit Gather(at::Device device) : stream_(device) {}

  /// The pages of a pack share one gather, so a second call does nothing.
  void finish() {
    const auto home = stream_.enter();
    upload.reset();
    pending.wait();
    if (!places.empty()) at::_foreach_copy_(places, received);
    sent.reset();
    received.clear();
    places.clear();
  }

  Pending pending;
  at::Tensor sent;  // It keeps the buffer of an upload alive.
  /// For a pack: each page's columns of the received buffer, and the same shape in its `whole`.
  std::vector<at::Tensor> received;
  std::vector<at::Tensor> places;
  /// Of offloaded shards. Even an abandoned gather waits for it, before the buffer is reused.
  std::optional<SideWork> upload;

 private:
  HomeStream stream_;
};

namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kLargestPack = int64_t{16} << 20;

// Several threads may run a model whose parameters a guard holds.
std::recursive_mutex& residency_mutex() {
  static auto* const kMutex = new std::recursive_mutex;
  return *kMutex;
}

int64_t chunk_bytes(const Page& page) { return static_cast<int64_t>(page.shard.nbytes()); }

at::Tensor buffer(ProcessGroups& groups, int64_t numel, at::ScalarType dtype, Buffers buffers) {
  return buffers == Buffers::kRecycled ? groups.pool->take(numel, dtype)
                                       : allocate(numel, dtype, groups.device());
}

template <typename Launch>
void launch(Gather& gather, const Page& page, const Launch& work) {
  if (!page.home.offloaded) return work();
  gather.upload.emplace(page.device(), page.home.groups->copies.run(work));
}

void start_direct(Page& page) {
  page.arriving = std::make_shared<Gather>(page.device());
  launch(*page.arriving, page, [&] {
    at::Tensor& own = page.arriving->sent = page.shard;
    if (page.home.offloaded) {
      own = page.whole.narrow(0, page.group().rank() * own.numel(), own.numel());
      own.copy_(page.shard, /*non_blocking=*/true);
    }
    page.arriving->pending = page.group().all_gather(page.whole, own, "gather " + page.label());
  });
}

void start_packed(Pages pack, Buffers buffers) {
  ProcessGroups& groups = *pack.front()->home.groups;
  const int ranks = groups.shard.size();
  int64_t width = 0;
  for (const PagePtr& page : pack) width += round_up(chunk_bytes(*page), kAlignment);

  const auto gather = std::make_shared<Gather>(groups.device());
  const at::Tensor all = buffer(groups, width * ranks, at::kByte, buffers);
  const at::Tensor rows = all.view({ranks, width});
  gather->sent = rows[groups.shard.rank()];
  std::vector<at::Tensor> slots;
  std::vector<at::Tensor> shards;
  int64_t offset = 0;
  uint64_t ids = 0;
  for (const PagePtr& page : pack) {
    const int64_t bytes = chunk_bytes(*page);
    slots.push_back(gather->sent.narrow(0, offset, bytes));
    shards.push_back(page->shard.view(at::kByte));
    gather->received.push_back(rows.narrow(1, offset, bytes));
    gather->places.push_back(page->whole.view(at::kByte).view({ranks, bytes}));
    page->arriving = gather;
    offset += round_up(bytes, kAlignment);
    ids = (ids * 31 + page->id) % 999983;
  }
  launch(*gather, *pack.front(), [&] {
    at::_foreach_copy_(slots, shards, /*non_blocking=*/true);
    gather->pending =
        groups.shard.all_gather(all, gather->sent, text("gather ", names_of(pack), " #", ids));
  });
}

void fill_wholes(Pages pages, Buffers buffers) {
  std::vector<PagePtr> pack;
  int64_t packed_bytes = 0;
  const auto flush = [&] {
    if (pack.size() == 1) start_direct(*pack.front());
    if (pack.size() > 1) start_packed(pack, buffers);
    pack.clear();
    packed_bytes = 0;
  };
  for (const PagePtr& page : pages) {
    if (page->numel() == 0 || page->whole.is_same(page->shard)) continue;
    const int64_t bytes = chunk_bytes(*page) * page->partition.ranks;
    if (!worth_packing(chunk_bytes(*page), page->device())) {
      // The small pages met so far may be needed first, so they must not queue behind this one.
      flush();
      start_direct(*page);
      continue;
    }
    const bool fits = pack.empty() || (pack.front()->home.groups == page->home.groups &&
                                       pack.front()->home.offloaded == page->home.offloaded &&
                                       packed_bytes < kLargestPack);
    if (!fits) flush();
    pack.push_back(page);
    packed_bytes += bytes;
  }
  flush();
}

}  // namespace

void start_gathers(Pages pages, Buffers buffers) {
  const PlainTensors plain;
  std::vector<PagePtr> missing;
  for (const PagePtr& page : pages) {
    if (page->whole.defined()) continue;
    const bool alone = page->group().size() == 1 && !page->home.offloaded;
    page->whole =
        alone ? page->shard
              : buffer(*page->home.groups, page->partition.padded(), page->dtype(), buffers);
    page->gathered_on = alone ? HomeStream() : HomeStream(page->device());
    missing.push_back(page);
  }
  fill_wholes(missing, buffers);
}

void start_refresh(Pages pages) {
  const PlainTensors plain;
  fill_wholes(pages, Buffers::kRecycled);
}

void await_gather(Page& page) {
  if (page.arriving) {
    const PlainTensors plain;
    std::exchange(page.arriving, nullptr)->finish();
  }
  if (page.whole.defined() && !page.resident) page.gathered_on.lend(page.whole);
}

void evict(Page& page) {
  if (page.is_open()) return;
  await_gather(page);
  page.whole.reset();
}

at::Tensor gather_whole(const Page& page, const at::Tensor& local, const std::string& what) {
  const PlainTensors plain;
  const int64_t chunk = page.partition.chunk;
  const at::Tensor whole = allocate(page.partition.padded(), local.scalar_type(), page.device());
  const at::Tensor own = whole.narrow(0, page.group().rank() * chunk, chunk);
  own.narrow(0, 0, local.numel()).copy_(local);
  slice(own, {local.numel(), chunk}).zero_();
  page.group().all_gather(whole, own, "gather " + what).wait();
  return whole.narrow(0, 0, page.numel());
}

at::Tensor gather_unsplit(const Page& page, const at::Tensor& local, const std::string& what) {
  const PlainTensors plain;
  const at::Tensor whole = gather_whole(page, local, what).view(page.shape);
  return page.home.split ? join(*page.home.split, page.home.groups->tensor, whole, what) : whole;
}

at::Tensor join(const Split& split, Group& group, const at::Tensor& own, const std::string& what) {
  const PlainTensors plain;
  const at::Tensor slices = at::empty({split.ranks, split.chunk(1)}, own.options());
  slices[split.rank].narrow(0, 0, own.numel()).view_as(own).copy_(own);
  slice(slices[split.rank], {own.numel(), slices.size(1)}).zero_();
  group.all_gather(slices.view(-1), slices[split.rank], "join the slices of " + what).wait();
  const at::Tensor unsplit = at::empty(split.shape, own.options());
  for (int rank = 0; rank < split.ranks && unsplit.numel() > 0; ++rank) {
    const at::Tensor place = view_of_slice(split.for_rank(rank), unsplit);
    place.copy_(slices[rank].narrow(0, 0, place.numel()).view_as(place));
  }
  return unsplit;
}

at::Tensor view_of_slice(const Split& split, const at::Tensor& unsplit) {
  if (split.ranks == 1) return unsplit;
  return unsplit.view({-1, split.width()}).narrow(1, split.columns().begin, split.columns().size());
}

void UnshardGuard::hold(const PagePtr& page) {
  await_gather(*page);
  page->open();
  pages_.push_back(page);
}

UnshardGuard UnshardGuard::for_operation(Pages pages) {
  const std::scoped_lock lock(residency_mutex());
  settle(pages);
  const Stopwatch::Section timed(pages.front()->home.groups->stopwatch, &Stopwatch::gathering);
  UnshardGuard lease;
  std::vector<PagePtr> unowned;
  for (const PagePtr& page : pages) {
    if (page->owner == nullptr && !page->is_open()) unowned.push_back(page);
  }
  if (!unowned.empty()) start_gathers(unowned, Buffers::kRecycled);
  for (const PagePtr& page : pages) {
    if (page->owner != nullptr && !page->is_open()) page->owner->fault(*page);
    lease.hold(page);
  }
  return lease;
}

UnshardGuard UnshardGuard::for_guard(Pages pages, Buffers buffers) {
  const std::scoped_lock lock(residency_mutex());
  settle(pages);
  start_gathers(pages, buffers);
  UnshardGuard lease;
  for (const PagePtr& page : pages) lease.hold(page);
  return lease;
}

UnshardGuard::~UnshardGuard() {
  const std::scoped_lock lock(residency_mutex());
  for (const PagePtr& page : pages_) {
    page->close();
    if (page->owner == nullptr || !page->owner->expects(*page)) evict(*page);
  }
}

}  // namespace zeroshard
