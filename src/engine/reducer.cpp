#include "engine/reducer.h"

#include <bit>

#include "base/plain_tensors.h"

namespace zeroshard {

void Reducer::plan_from_graph(const Graph& graph) {
  std::vector<Delivery> own;
  for (const ParameterState& state : parameters_) {
    const Graph::Leaf* leaf = graph.find(state.leaves.front());
    own.push_back(leaf != nullptr ? Delivery{static_cast<int64_t>(leaf->last_use), 1} : Delivery{});
  }
  const std::vector<Delivery> agreed = first_ranks_deliveries(std::move(own), ranks_);
  make_buckets(agreed);
  watches_ = false;
  for (size_t i = 0; i < agreed.size(); ++i)
    watches_ = watches_ || (parameters_[i].is_trained() && agreed[i].parts == 0);
}

void Reducer::plan_from_watched_pass() {
  std::vector<Delivery> own(parameters_.size());
  const auto was_hidden = [](const auto& entry) {
    return entry.second.seen.parts > 0 && !entry.second.is_in_graph;
  };
  // Without nested passes the first plan is right, and a rank says so by reporting no delivery.
  if (std::ranges::any_of(readiness_, was_hidden)) {
    for (size_t i = 0; i < own.size(); ++i) {
      if (parameters_[i].is_trained()) own[i] = readiness_[&parameters_[i]].seen;
    }
  }
  const std::vector<Delivery> agreed = first_ranks_deliveries(std::move(own), ranks_);
  watches_ = false;
  if (std::ranges::none_of(agreed, &Delivery::parts)) return;
  make_buckets(agreed);
  for (size_t i = 0; i < agreed.size(); ++i) {
    if (parameters_[i].is_trained())
      readiness_[&parameters_[i]].learned = static_cast<int>(agreed[i].parts);
  }
}

void Reducer::make_buckets(std::span<const Delivery> deliveries) {
  buckets_ = plan_buckets(parameters_, deliveries, plan_, ranks_);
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
  if (std::exchange(lacks_plan_, false) || buckets_.empty()) plan_from_graph(graph);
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
    readiness.is_in_graph = readiness.missing > 0;
    readiness.seen = {};
    if (readiness.learned > 0 && state->requires_grad())
      readiness.missing = std::max(readiness.missing, readiness.learned);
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
  readiness.seen = {.turn = INT64_MAX - ++deliveries_, .parts = readiness.seen.parts + 1};
  if (readiness.held) return;
  // A hidden gradient has no place in the first plan, and would stay whole until the pass ends. Its
  // reduction can start now if the weight is gathered for each use, because all ranks then use it
  // alike.
  if (watches_ && !readiness.is_in_graph &&
      state.sharded->residency() != ShardedParameter::Residency::kPersistent)
    reduce_alone(state);
  count_down(readiness);
}

void Reducer::reduce_alone(ParameterState& state) {
  const PlainTensors plain;
  const auto home = stream_.enter();
  const Bucket bucket{
      {&state}, state.sharded->numel(), "reduce the gradient of " + state.sharded->label()};
  finish_reductions();
  reduce(bucket);
  finish_reductions();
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

// A buffer that is freed after the update leaves room for the activations of the next step. A GPU's
// allocator hands it out again at no cost. On the CPU, new memory is slow, so a shard's buffer
// lasts, unless it is needed only when backward has freed the activations, as the last bucket's is.
// It is also freed if the rank adds up full gradients as well, as at stage 1.
bool Reducer::has_lasting_buffers(const Bucket& bucket) const {
  if (store_.offloaded()) return true;
  const ProcessGroups& groups = bucket.first().groups();
  const bool adds_up_locally = !plan_.reduce_every_micro_batch && plan_.accumulation > 1;
  return groups.device().is_cpu() && groups.shard.size() > 1 && groups.replica.size() == 1 &&
         !adds_up_locally && (&bucket != &buckets_.back() || plan_.accumulation > 1);
}

void Reducer::reduce(const Bucket& bucket) {
  if (bucket.first().groups().data.size() == 1 && !store_.offloaded()) {
    for (ParameterState* state : bucket.members) store_.add_unreduced(*state);
    return;
  }
  // The previous reduce-scatter has had the time of this bucket's computation. Waiting for it now
  // frees its full gradients before this one copies any.
  advance_reductions();
  reductions_.emplace_back(
      bucket,
      Reduction::Options{reduction_dtype(bucket.first()), divisor_, has_lasting_buffers(bucket)},
      store_);
  if (!plan_.communication.overlap) finish_reductions();
}

void Reducer::advance_reductions() {
  for (Reduction& reduction : reductions_) reduction.end_stage();
  if (!reductions_.empty() && reductions_.front().has_ended()) reductions_.pop_front();
}

void Reducer::finish_reductions() {
  while (!reductions_.empty()) advance_reductions();
}

void Reducer::end_backward() {
  if (reduces_) reduce_remaining();
  const PlainTensors plain;
  if (watches_) plan_from_watched_pass();
}

void Reducer::reduce_remaining() {
  const Stopwatch::Section timed(&stopwatch_, &Stopwatch::reducing);
  const PlainTensors plain;
  const auto is_late = [](const ParameterState* state) {
    return state->gradient.unreduced.defined();
  };
  for (size_t i = 0; i < buckets_.size(); ++i) {
    if (i < next_bucket_) {
      // A bucket is reduced again if a gradient came after its first reduction, as one from a
      // nested backward pass can.
      if (std::ranges::none_of(buckets_[i].members, is_late)) continue;
      finish_reductions();
    }
    reduce(buckets_[i]);
  }
  finish_reductions();
  reduces_ = has_unreduced_ = false;
}

void Reducer::flush() {
  if (!has_unreduced_) return;
  if (buckets_.empty()) {
    // A gradient has been assigned before any backward pass. The first pass will plan again.
    make_buckets(std::vector<Delivery>(parameters_.size()));
    lacks_plan_ = true;
  }
  next_bucket_ = 0;
  reduce_remaining();
}

void Reducer::wait_for_downloads() const {
  if (store_.offloaded()) Fence(ranks_.device()).block_host();
}

void Reducer::zero(ParameterState& state) const {
  const PlainTensors plain;
  GradientState& gradient = state.gradient;
  gradient.unreduced.reset();
  gradient.factor = 1;
  gradient.device_factor.reset();
  if (!gradient.has_reduced) return;
  if (store_.offloaded()) {
    wait_for_downloads();
    gradient.reduced.zero();
    gradient.squares = at::zeros({1}, at::TensorOptions(at::kDouble).device(ranks_.device()));
    return;
  }
  // A gradient that came straight from autograd may share its memory with another parameter's.
  const at::Tensor sum = gradient.reduced.tensor();
  gradient.reduced = sum.storage().use_count() == 1 ? sum.zero_() : at::zeros_like(sum);
}

bool Reducer::has_lasting_buffer(const ParameterState& state) const {
  const auto found = readiness_.find(&state);
  return !buckets_.empty() && found != readiness_.end() &&
         has_lasting_buffers(buckets_[found->second.bucket]);
}

void Reducer::assign(ParameterState& state, const at::Tensor& gradient) {
  drop(state);
  state.gradient.unreduced = gradient.reshape(-1).contiguous();
  state.gradient.used = has_unreduced_ = has_gradients_ = true;
}

void Reducer::replace(ParameterState& state, const at::Tensor& values) const {
  const PlainTensors plain;
  GradientState& gradient = state.gradient;
  // A sum on the device may share its memory with autograd, and so is not written to.
  gradient = {.reduced = store_.offloaded() ? gradient.reduced : LocalVector(),
              .used = gradient.used};
  const int64_t padding = state.sharded->layout().partition.chunk - values.numel();
  const at::Tensor piece = padding > 0 ? at::constant_pad_nd(values, {0, padding}) : values;
  if (const auto arrival = store_.expect(state, piece, /*lasting=*/false)) store_.store({*arrival});
}

void Reducer::drop(ParameterState& state) const {
  state.gradient = {.reduced = has_lasting_buffer(state) ? state.gradient.reduced : LocalVector()};
}

void Reducer::clear() {
  const PlainTensors plain;
  // No buffer lasts if an abandoned reduction may still write to it.
  const bool abandons = !reductions_.empty();
  reductions_.clear();
  for (ParameterState& state : parameters_) abandons ? void(state.gradient = {}) : drop(state);
  reduces_ = has_unreduced_ = has_gradients_ = false;
}

}  // namespace zeroshard
