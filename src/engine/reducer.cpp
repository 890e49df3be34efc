#include "engine/reducer.h"

#include <bit>

#include "base/plain_tensors.h"

namespace zeroshard {

void Reducer::make_buckets(const Graph& graph) {
  buckets_ = plan_buckets(parameters_, graph, plan_, ranks_);
  for (size_t i = 0; i < buckets_.size(); ++i) {
    for (const ParameterState* state : buckets_[i].members) readiness_[state].bucket = i;
  }
  // Frozen parameters count too, so that unfreezing one cannot change the divisor in the middle of
  // an accumulation. The divisor is a power of two, so dividing by it changes only the exponents.
  const auto is_half = [](const ParameterState& state) {
    return state.sharded->dtype() == at::kHalf;
  };
  if (std::ranges::any_of(parameters_, is_half) || plan_.communication.reduce_dtype == at::kHalf)
    divisor_ = std::bit_ceil(static_cast<unsigned>(ranks_.size()));
}

void Reducer::begin_backward(const Graph& graph, bool last_micro_batch) {
  const PlainTensors plain;
  if (buckets_.empty()) make_buckets(graph);
  stream_ = HomeStream(ranks_.device());
  // With one rank, a reduction only hands the gradient to the store, so there is no reason to wait.
  reduces_ = plan_.reduce_every_micro_batch || last_micro_batch || ranks_.size() == 1;
  has_unreduced_ = has_gradients_ = true;
  next_bucket_ = 0;
  unready_members_.assign(buckets_.size(), 0);
  for (auto& [state, readiness] : readiness_) {
    readiness.held = false;
    readiness.missing = static_cast<int>(std::ranges::count_if(
        state->leaves, [&](const at::Tensor& leaf) { return graph.find(leaf) != nullptr; }));
    if (readiness.missing > 0) ++unready_members_[readiness.bucket];
  }
}

void Reducer::hold(ParameterState& state) {
  if (!state.is_trained()) return;
  Readiness& readiness = readiness_[&state];
  if (readiness.missing == 0) ++unready_members_[readiness.bucket];
  readiness.missing = std::exchange(readiness.held, true) ? readiness.missing + 1 : 1;
}

void Reducer::release(ParameterState& state) {
  if (state.is_trained()) count_down(readiness_[&state]);
}

void Reducer::post_backward(ParameterState& state, at::Tensor gradient) {
  const Stopwatch::Section timed(&stopwatch_, &Stopwatch::reducing);
  const PlainTensors plain;
  gradient = (gradient.is_sparse() ? gradient.to_dense() : gradient).reshape(-1).contiguous();
  stream_.borrow(gradient);
  const auto home = stream_.enter();
  at::Tensor& unreduced = state.gradient.unreduced;
  if (unreduced.defined()) {
    accumulate(unreduced, plan_.master_dtype(state.sharded->dtype()), gradient);
  } else {
    unreduced = gradient;
  }
  // Drop this reference now, so that the full gradient can be freed as soon as it has been reduced.
  gradient.reset();
  state.gradient.used = true;
  note_delivered(state);
}

void Reducer::note_delivered(ParameterState& state) {
  Readiness& readiness = readiness_[&state];
  if (!readiness.held) count_down(readiness);
}

void Reducer::count_down(Readiness& readiness) {
  if (readiness.missing == 1) --unready_members_[readiness.bucket];
  readiness.missing = std::max(0, readiness.missing - 1);
  const PlainTensors plain;
  const auto home = stream_.enter();
  while (reduces_ && next_bucket_ < buckets_.size() && unready_members_[next_bucket_] == 0)
    reduce(buckets_[next_bucket_++]);
}

at::ScalarType Reducer::reduction_dtype(const ShardedParameter& parameter) const {
  const at::ScalarType dtype = parameter.dtype();
  if (dtype == at::kDouble) return at::kDouble;
  // NCCL rounds a sum after adding each rank's term, whereas the host backends round once. So with
  // more than two GPUs, 16-bit gradients are reduced in fp32. fp16 gradients always are, because
  // their sum could overflow, and dividing the terms first could make those underflow.
  const bool rounds_often = !parameter.device().is_cpu() && parameter.groups().data.size() > 2;
  return plan_.communication.reduce_dtype.value_or(rounds_often || dtype == at::kHalf ? at::kFloat
                                                                                      : dtype);
}

/// For a reduction in fp16, the terms are divided here. For any other dtype, the sum is divided in
/// `wait_for_reductions`.
at::Tensor Reducer::take_unreduced(ParameterState& state, at::ScalarType dtype) const {
  const at::Tensor gradient = std::exchange(state.gradient.unreduced, {});
  return dtype == at::kHalf && gradient.defined() ? gradient / divisor_ : gradient;
}

/// Returns the input of the bucket's reduction. It has a row for each rank of the shard group, in
/// which that rank's chunks of all members lie side by side.
at::Tensor Reducer::pack(const Bucket& bucket, at::ScalarType dtype) {
  ProcessGroups& groups = bucket.first().groups();
  const int ranks = groups.shard.size();
  const bool single = bucket.members.size() == 1;
  // A reduce-scatter only reads its input, so a single gradient needs no copy. An all-reduce does
  // need one, because it would write to memory that autograd may still use.
  if (ranks > 1 && single && bucket.members.front()->gradient.unreduced.defined())
    return take_unreduced(*bucket.members.front(), dtype).to(dtype);
  const at::Tensor packed = groups.pool->take(bucket.width * ranks, dtype);
  const at::Tensor rows = packed.view({ranks, bucket.width});
  int64_t offset = 0;
  for (ParameterState* state : bucket.members) {
    const Partition& partition = state->sharded->layout().partition;
    const at::Tensor columns = rows.narrow(1, offset, partition.chunk);
    offset += partition.chunk;
    if (const at::Tensor gradient = take_unreduced(*state, dtype); gradient.defined()) {
      const int64_t padding = partition.padded() - partition.numel;
      columns.copy_(
          (padding > 0 ? at::constant_pad_nd(gradient, {0, padding}) : gradient).view_as(columns));
    } else {
      columns.zero_();
    }
  }
  // For a single parameter, drop the padding. A rank with no gradient sends zeros, and must send as
  // many elements as the ranks that send the unpadded gradient.
  return single ? packed.narrow(0, 0, bucket.first().numel()) : packed;
}

void Reducer::reduce(const Bucket& bucket) {
  ParameterState& first = *bucket.members.front();
  ProcessGroups& groups = first.sharded->groups();
  if (groups.data.size() == 1) {
    if (first.gradient.unreduced.defined())
      store_.add(first, std::exchange(first.gradient.unreduced, {}), /*disposable=*/true);
    return;
  }
  const at::ScalarType dtype = reduction_dtype(*first.sharded);
  // Let one reduction run while the next is prepared. More would hold more full gradients in
  // memory, and would be no faster.
  wait_for_reductions(1);
  Reduction reduction{.bucket = &bucket, .sum = pack(bucket, dtype)};
  if (groups.shard.size() > 1) {
    const at::Tensor input = std::exchange(reduction.sum, {});
    const bool direct = bucket.members.size() == 1 && groups.replica.size() == 1;
    if (direct) reduction.sum = store_.claim(first, dtype);
    if (!reduction.sum.defined()) reduction.sum = groups.pool->take(bucket.width, dtype);
    reduction.pending = groups.shard.reduce_scatter(reduction.sum, input, bucket.label);
  }
  if (groups.replica.size() > 1) {
    reduction.pending.wait();
    reduction.pending = groups.replica.all_reduce(reduction.sum, bucket.label);
  }
  reductions_.push_back(std::move(reduction));
  if (!plan_.communication.overlap) wait_for_reductions(0);
}

void Reducer::wait_for_reductions(size_t left) {
  for (; reductions_.size() > left; reductions_.pop_front()) {
    auto& [bucket, sum, pending] = reductions_.front();
    pending.wait();
    if (divisor_ > 1 && sum.scalar_type() != at::kHalf) sum.div_(divisor_);
    if (bucket->members.size() == 1) {
      // An unsharded sum is the full gradient, and copying it would double that memory.
      store_.add(*bucket->members.front(), sum,
                 /*disposable=*/bucket->first().groups().shard.size() == 1);
      continue;
    }
    int64_t offset = 0;
    for (ParameterState* state : bucket->members) {
      const int64_t chunk = state->sharded->layout().partition.chunk;
      store_.add(*state, sum.narrow(0, offset, chunk), /*disposable=*/false);
      offset += chunk;
    }
  }
}

void Reducer::end_backward() {
  if (!reduces_) return;
  const Stopwatch::Section timed(&stopwatch_, &Stopwatch::reducing);
  const PlainTensors plain;
  for (size_t i = 0; i < buckets_.size(); ++i) {
    // A bucket is reduced again if a gradient came after its first reduction, as one from a nested
    // backward pass can.
    const auto is_late = [](const ParameterState* state) {
      return state->gradient.unreduced.defined();
    };
    if (i >= next_bucket_ || std::ranges::any_of(buckets_[i].members, is_late)) reduce(buckets_[i]);
  }
  wait_for_reductions(0);
  store_.finish();
  reduces_ = has_unreduced_ = false;
}

void Reducer::flush() {
  if (!has_unreduced_) return;
  reduces_ = true;
  next_bucket_ = 0;
  end_backward();
}

void Reducer::zero(ParameterState& state) {
  const PlainTensors plain;
  GradientState& gradient = state.gradient;
  gradient.unreduced.reset();
  if (!gradient.has_reduced) return;
  // A gradient that came straight from autograd may share its memory with another parameter's.
  gradient.reduced = gradient.reduced.storage().use_count() == 1 ? gradient.reduced.zero_()
                                                                 : at::zeros_like(gradient.reduced);
}

void Reducer::clear() {
  const PlainTensors plain;
  store_.finish();
  // Free a reduced gradient's buffer if it is full-sized, or if the rank also accumulates a
  // full-sized local gradient, as at stage 1. Keeping it would raise the device's peak memory. Also
  // free it if an abandoned reduction may still write to it. Otherwise keep it for the next step.
  const bool adds_up_locally = !plan_.reduce_every_micro_batch && plan_.accumulation > 1;
  for (ParameterState& state : parameters_) {
    const bool small = state.sharded->groups().shard.size() > 1 && !adds_up_locally;
    const bool keep = (plan_.optimizer_tier == Tier::kHost || small) && reductions_.empty();
    state.gradient = {.reduced = keep ? state.gradient.reduced : at::Tensor()};
  }
  reductions_.clear();
  reduces_ = has_unreduced_ = has_gradients_ = false;
}

}  // namespace zeroshard
