#include "engine/reducer.h"

#include <bit>
#include <map>

#include "base/plain_tensors.h"
#include "parameter/unshard.h"

namespace zeroshard {

Reducer::Reducer(std::deque<ParameterState>& slots, ProcessGroups& groups, const Settings& settings)
    : slots_(slots), groups_(groups), settings_(settings), store_(groups, settings) {}

// The order in which rank 0's first backward pass completes the gradients.
void Reducer::plan(const Graph& graph) {
  std::vector<std::pair<int64_t, int64_t>> order;
  int64_t total = 0;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (!slots_[i].trainable) continue;
    const Graph::Leaf* leaf = graph.find(slots_[i].leaves.front());
    order.emplace_back(leaf != nullptr ? static_cast<int64_t>(leaf->last_use) : -1, i);
    total += slots_[i].page->numel();
    // A power of two, which changes no digit of what it divides.
    if (slots_[i].page->dtype() == at::kHalf || settings_.reduce_dtype == at::kHalf)
      divisor_ = std::bit_ceil(static_cast<unsigned>(groups_.data.size()));
  }
  groups_.data.broadcast_coalesced(
      {at::from_blob(order.data(), {2 * std::ssize(order)}, at::kLong)},
      "plan the gradient buckets");
  groups_.data.confirm("plan the gradient buckets");
  std::ranges::sort(order, std::greater<>());

  const int64_t capacity = settings_.bucket_elements.value_or(
      std::min<int64_t>(groups_.device().is_cpu() ? 2'000'000 : 25'000'000, total / 4));
  const auto close = [&](Bucket bucket) {
    std::vector<PagePtr> pages;
    for (const ParameterState* slot : bucket.slots) {
      progress_[slot].bucket = buckets_.size();
      pages.push_back(slot->page);
    }
    bucket.label = "reduce the gradients of " + names_of(pages);
    if (!pages.empty()) buckets_.push_back(std::move(bucket));
  };
  std::map<at::ScalarType, Bucket> open;
  for (const auto& [last_use, index] : order) {
    ParameterState& slot = slots_[index];
    const Page& page = *slot.page;
    const int64_t share = ceil_div(page.numel(), groups_.data.size());
    if (groups_.data.size() == 1 ||
        !worth_packing(share * static_cast<int64_t>(at::elementSize(page.dtype())),
                       page.device())) {
      close({.slots = {&slot}, .width = page.partition.chunk});
      continue;
    }
    Bucket& pack = open[page.dtype()];
    pack.slots.push_back(&slot);
    pack.width += page.partition.chunk;
    if (pack.width * page.partition.ranks >= capacity) close(std::exchange(pack, {}));
  }
  for (auto& [dtype, pack] : open) close(std::move(pack));
}

void Reducer::begin(const Graph& graph, bool sends) {
  const PlainTensors plain;
  if (buckets_.empty()) plan(graph);
  stream_ = HomeStream(groups_.device());
  sends_ = sends;
  unsent_ = has_gradients_ = true;
  next_bucket_ = 0;
  for (Bucket& bucket : buckets_) {
    bucket.waiting = 0;
    for (const ParameterState* slot : bucket.slots) {
      Progress& progress = progress_[slot];
      progress.held = false;
      progress.missing = static_cast<int>(std::ranges::count_if(
          slot->leaves, [&](const at::Tensor& leaf) { return graph.find(leaf) != nullptr; }));
      if (progress.missing > 0) ++bucket.waiting;
    }
  }
}

void Reducer::hold(ParameterState& slot) {
  if (!slot.trainable) return;
  Progress& progress = progress_[&slot];
  if (progress.missing == 0) ++buckets_[progress.bucket].waiting;
  progress.missing = std::exchange(progress.held, true) ? progress.missing + 1 : 1;
}

void Reducer::release(ParameterState& slot) {
  if (slot.trainable) count_down(progress_[&slot]);
}

void Reducer::count_down(Progress& progress) {
  if (progress.missing == 1) --buckets_[progress.bucket].waiting;
  progress.missing = std::max(0, progress.missing - 1);
  send_ready();
}

void Reducer::arrive(ParameterState& slot, at::Tensor gradient) {
  const Stopwatch::Section timed(groups_.stopwatch, &Stopwatch::reducing);
  const PlainTensors plain;
  gradient = (gradient.is_sparse() ? gradient.to_dense() : gradient).reshape(-1).contiguous();
  stream_.borrow(gradient);
  const auto home = stream_.enter();
  if (slot.local_sum.defined()) {
    accumulate(slot.local_sum, slot.master_dtype, gradient);
  } else {
    slot.local_sum = gradient;
  }
  gradient.reset();
  slot.used = true;
  Progress& progress = progress_[&slot];
  if (!progress.held) count_down(progress);
}

void Reducer::send_ready() {
  const PlainTensors plain;
  const auto home = stream_.enter();
  while (sends_ && next_bucket_ < buckets_.size() && buckets_[next_bucket_].waiting == 0) {
    send(buckets_[next_bucket_++]);
  }
}

at::ScalarType Reducer::reduction_dtype(at::ScalarType gradient_dtype) const {
  if (gradient_dtype == at::kDouble) return at::kDouble;
  // NCCL rounds a sum after every rank's term, where the host's transports round it once. An fp16
  // sum has no room either: the terms would overflow if left whole, and underflow if divided first.
  const bool rounds_often = !groups_.device().is_cpu() && groups_.data.size() > 2;
  return settings_.reduce_dtype.value_or(
      rounds_often || gradient_dtype == at::kHalf ? at::kFloat : gradient_dtype);
}

/// A reduction in fp16 divides its terms, here. Any other divides its sum, in `land`.
at::Tensor Reducer::take_local_sum(ParameterState& slot, at::ScalarType dtype) const {
  const at::Tensor sum = std::exchange(slot.local_sum, {});
  return dtype == at::kHalf && sum.defined() ? sum / divisor_ : sum;
}

at::Tensor Reducer::pack(const Bucket& bucket, at::ScalarType dtype) {
  const int ranks = groups_.shard.size();
  // A reduce-scatter only reads its input. An all-reduce would write to memory that autograd
  // shares.
  ParameterState& only = *bucket.slots.front();
  if (ranks > 1 && bucket.slots.size() == 1 && only.local_sum.defined()) {
    return take_local_sum(only, dtype).to(dtype);
  }
  const at::Tensor packed = groups_.pool->take(bucket.width * ranks, dtype);
  const at::Tensor rows = packed.view({ranks, bucket.width});
  int64_t offset = 0;
  for (ParameterState* slot : bucket.slots) {
    const Partition& partition = slot->page->partition;
    const at::Tensor columns = rows.narrow(1, offset, partition.chunk);
    offset += partition.chunk;
    if (const at::Tensor sum = take_local_sum(*slot, dtype); sum.defined()) {
      const int64_t missing = partition.padded() - partition.numel;
      columns.copy_((missing > 0 ? at::constant_pad_nd(sum, {0, missing}) : sum).view_as(columns));
    } else {
      columns.zero_();
    }
  }
  // As long as the gradient that other ranks send in its place.
  return bucket.slots.size() == 1 ? packed.narrow(0, 0, bucket.slots.front()->page->numel())
                                  : packed;
}

void Reducer::send(const Bucket& bucket) {
  ParameterState& first = *bucket.slots.front();
  if (groups_.data.size() == 1) {
    if (first.local_sum.defined()) store_.add(first, std::exchange(first.local_sum, {}), true);
    return;
  }
  const at::ScalarType dtype = reduction_dtype(first.page->dtype());
  // One reduction runs while the next is prepared. More would only hold more whole gradients.
  land(1);
  Flight flight{.bucket = &bucket, .sum = pack(bucket, dtype)};
  if (groups_.shard.size() > 1) {
    const at::Tensor whole = std::exchange(flight.sum, {});
    const bool direct = bucket.slots.size() == 1 && groups_.replica.size() == 1;
    if (direct) flight.sum = store_.claim(first, dtype);
    if (!flight.sum.defined()) flight.sum = groups_.pool->take(bucket.width, dtype);
    flight.pending = groups_.shard.reduce_scatter(flight.sum, whole, bucket.label);
  }
  if (groups_.replica.size() > 1) {
    flight.pending.wait();
    flight.pending = groups_.replica.all_reduce(flight.sum, bucket.label);
  }
  flights_.push_back(std::move(flight));
  if (!settings_.overlap) land(0);
}

void Reducer::land(size_t left) {
  for (; flights_.size() > left; flights_.pop_front()) {
    Flight& flight = flights_.front();
    flight.pending.wait();
    if (divisor_ > 1 && flight.sum.scalar_type() != at::kHalf) flight.sum.div_(divisor_);
    const std::vector<ParameterState*>& slots = flight.bucket->slots;
    if (slots.size() == 1) {
      store_.add(*slots.front(), flight.sum, /*disposable=*/groups_.shard.size() == 1);
      continue;
    }
    int64_t offset = 0;
    for (ParameterState* slot : slots) {
      const int64_t chunk = slot->page->partition.chunk;
      store_.add(*slot, flight.sum.narrow(0, offset, chunk), /*disposable=*/false);
      offset += chunk;
    }
  }
}

void Reducer::end() {
  if (!sends_) return;
  const Stopwatch::Section timed(groups_.stopwatch, &Stopwatch::reducing);
  const PlainTensors plain;
  const size_t sent = next_bucket_;
  for (size_t i = 0; i < buckets_.size(); ++i) {
    // A bucket goes again if a gradient came after it had left.
    const auto late = [](const ParameterState* slot) { return slot->local_sum.defined(); };
    if (i >= sent || std::ranges::any_of(buckets_[i].slots, late)) send(buckets_[i]);
  }
  land(0);
  store_.finish();
  sends_ = unsent_ = false;
}

void Reducer::flush() {
  if (!unsent_) return;
  sends_ = true;
  next_bucket_ = 0;
  end();
}

void Reducer::clear() {
  const PlainTensors plain;
  store_.finish();
  // A shard buffer is reused. A whole gradient, or a shard beside one, would only add to the peak.
  const bool keep =
      settings_.offload_optimizer ||
      (groups_.shard.size() > 1 && (settings_.stage >= 2 || settings_.accumulation == 1));
  for (ParameterState& slot : slots_) {
    if (!keep || !flights_.empty()) slot.gradient.reset();
    slot.local_sum.reset();
    slot.has_gradient = slot.used = false;
  }
  flights_.clear();
  sends_ = unsent_ = has_gradients_ = false;
}

}  // namespace zeroshard
