#include "engine/reducer.h"

#include <bit>

#include "base/plain_tensors.h"
#include "parameter/all_gather.h"

namespace zeroshard {

void Reducer::start() {
  // Frozen parameters count too, so that unfreezing one cannot change the divisor in the middle of
  // an accumulation. The divisor is a power of two, so dividing by it changes only the exponents.
  const auto is_half = [](const ParameterState& state) {
    return state.sharded->dtype() == at::kHalf;
  };
  if (std::ranges::any_of(parameters_, is_half) || plan_.communication.reduce_dtype == at::kHalf)
    divisor_ = std::bit_ceil(static_cast<unsigned>(ranks_.size()));
}

void Reducer::begin_pass() {
  if (reductions_.empty()) stream_ = HomeStream(ranks_.device());
  has_gradients_ = true;
  trained_elements_ = 0;
  for (const ParameterState& state : parameters_)
    trained_elements_ += state.is_trained() ? state.sharded->numel() : 0;
}

Extent Reducer::take(ParameterState& state, at::Tensor gradient, double factor) {
  const Stopwatch::Section timed(&stopwatch_, &Stopwatch::reducing);
  const PlainTensors plain;
  // `expert_product` makes such a gradient, and no operator of LibTorch's does.
  const ShardedParameter& parameter = *state.sharded;
  const bool is_for_experts = gradient.is_sparse() && state.is_expert_stack &&
                              parameter.has_own_experts() && gradient.sparse_dim() == 1 &&
                              gradient._nnz() * parameter.spec().expert_size == gradient.size(0);
  const Extent extent = is_for_experts ? Extent::kOwnExperts : Extent::kWhole;
  if (gradient.is_sparse()) gradient = is_for_experts ? gradient._values() : gradient.to_dense();
  gradient = (factor != 1 ? gradient * factor : gradient).reshape(-1).contiguous();
  stream_.borrow(gradient);
  const auto home = stream_.enter();
  at::Tensor& unreduced = state.gradient.unreduced_of(extent);
  if (unreduced.defined()) {
    accumulate(unreduced, plan_.master_dtype(state.sharded->dtype()), gradient);
  } else {
    unreduced = gradient;
  }
  state.gradient.used = true;
  return extent;
}

void Reducer::add_to_bucket(ParameterState& state, Extent extent) {
  const Stopwatch::Section timed(&stopwatch_, &Stopwatch::reducing);
  const PlainTensors plain;
  const auto home = stream_.enter();
  const ShardedParameter& parameter = *state.sharded;
  // A gradient may come in parts, as from nested backward passes.
  if (!added_.insert(&state).second) {
    const auto earlier = std::ranges::find_if(open_buckets_, [&](const Bucket& open) {
      return std::ranges::count(open.members, &state) > 0;
    });
    if (earlier != open_buckets_.end() && earlier->extent == extent) return;
    if (earlier != open_buckets_.end()) close(earlier);
    finish_reductions();
  }
  auto bucket = std::ranges::find_if(open_buckets_, [&](const Bucket& open) {
    return &open.first().groups() == &parameter.groups() &&
           open.first().dtype() == parameter.dtype() && open.extent == extent;
  });
  if (bucket == open_buckets_.end()) bucket = open_buckets_.insert(bucket, {.extent = extent});
  bucket->members.push_back(&state);
  bucket->elements += parameter.numel();
  added_elements_ += parameter.numel();
  // With one rank and no offload, a gradient needs no further work, so it waits for no other.
  const bool is_final = ranks_.size() == 1 && plan_.optimizer_tier == Tier::kDevice;
  const int64_t capacity =
      is_final ? 0 : plan_.bucket_elements(trained_elements_, ranks_.device().is_cpu());
  if (bucket->elements < capacity && bucket->members.size() < kMostCoalesced) return;
  close(bucket);
}

void Reducer::close(std::vector<Bucket>::iterator bucket) {
  Bucket closed = std::move(*bucket);
  open_buckets_.erase(bucket);
  reduce(std::move(closed), /*is_last=*/added_elements_ >= trained_elements_);
}

void Reducer::add_for_others(ParameterState& state, Extent extent) {
  for_others_.insert(&state);
  add_to_bucket(state, extent);
}

at::ScalarType Reducer::reduction_dtype(const ShardedParameter& parameter) const {
  const at::ScalarType dtype = parameter.dtype();
  if (dtype == at::kDouble) return at::kDouble;
  // NCCL rounds a sum after adding each rank's term, whereas the host backends round once. So with
  // more than two GPUs, 16-bit gradients are summed in fp32. fp16 gradients always are, because
  // their sum could overflow, and dividing the terms first could make those underflow.
  const bool rounds_often = !parameter.device().is_cpu() && parameter.groups().data.size() > 2;
  return plan_.communication.reduce_dtype.value_or(rounds_often || dtype == at::kHalf ? at::kFloat
                                                                                      : dtype);
}

// A buffer that is freed after the update leaves room for the activations of the next step. A GPU's
// allocator hands it out again at no cost. On the CPU, new memory is slow, so a shard's buffer
// lasts, unless it is needed only when backward has freed the activations, as the last bucket's is.
// It is also freed if the rank adds up full gradients as well, as at stage 1.
bool Reducer::has_lasting_buffers(const Bucket& bucket, bool is_last) const {
  if (store_.offloaded()) return true;
  const ProcessGroups& groups = bucket.first().groups();
  const bool adds_up_locally = !plan_.reduce_every_micro_batch && plan_.accumulation > 1;
  return groups.device().is_cpu() && bucket.shard_group().size() > 1 &&
         groups.replica.size() == 1 && !adds_up_locally && (!is_last || plan_.accumulation > 1);
}

void Reducer::reduce(Bucket bucket, bool is_last) {
  if (bucket.first().groups().data.size() == 1 && !store_.offloaded()) {
    for (ParameterState* state : bucket.members) store_.add_unreduced(*state);
    return;
  }
  // The members' sums may lie side by side in one buffer. Odd sizes come last, so that they do not
  // misalign the others.
  std::ranges::stable_partition(bucket.members, [](const ParameterState* state) {
    return state->sharded->layout().partition.chunk % 8 == 0;
  });
  const at::ScalarType dtype = reduction_dtype(bucket.first());
  // Below stage 2, a rank's term may be its own sum in fp32, which must not be rounded.
  const bool sends_as_computed =
      plan_.reduce_every_micro_batch && !plan_.communication.reduce_dtype;
  const Reduction::Options options{dtype, sends_as_computed ? bucket.first().dtype() : dtype,
                                   divisor_, has_lasting_buffers(bucket, is_last)};
  std::vector<ParameterPtr> members;
  for (ParameterState*& state : bucket.members) {
    members.push_back(state->sharded);
    if (for_others_.erase(state) > 0) {
      state = &stand_ins_.emplace_back(static_cast<const ModelParameter&>(*state));
    } else {
      options.lasting ? void(lasting_.insert(state)) : void(lasting_.erase(state));
    }
  }
  bucket.label = "reduce the gradients of " + label_of(members);
  // The previous reduce-scatter has had the time of this bucket's computation. Waiting for it now
  // frees its full gradients before this one copies any.
  advance_reductions();
  reductions_.emplace_back(std::move(bucket), options, store_);
  if (!plan_.communication.overlap) finish_reductions();
}

void Reducer::advance_reductions() {
  for (Reduction& reduction : reductions_) reduction.end_stage();
  if (!reductions_.empty() && reductions_.front().has_ended()) reductions_.pop_front();
}

void Reducer::finish_reductions() {
  while (!reductions_.empty()) advance_reductions();
}

void Reducer::end_pass() {
  const Stopwatch::Section timed(&stopwatch_, &Stopwatch::reducing);
  const PlainTensors plain;
  const auto home = stream_.enter();
  for (Bucket& bucket : std::exchange(open_buckets_, {}))
    reduce(std::move(bucket), /*is_last=*/true);
  finish_reductions();
  if (!stand_ins_.empty()) wait_for_downloads();
  stand_ins_.clear();
  added_.clear();
  added_elements_ = 0;
}

void Reducer::wait_for_downloads() const {
  if (store_.offloaded()) Fence(ranks_.device()).block_host();
}

void Reducer::zero(ParameterState& state) const {
  const PlainTensors plain;
  GradientState& gradient = state.gradient;
  gradient.unreduced.reset();
  gradient.unreduced_experts.reset();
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

void Reducer::assign(ParameterState& state, const at::Tensor& gradient) {
  drop(state);
  state.gradient.unreduced = gradient.reshape(-1).contiguous();
  state.gradient.used = has_gradients_ = true;
}

void Reducer::replace(ParameterState& state, const at::Tensor& values) const {
  const PlainTensors plain;
  GradientState& gradient = state.gradient;
  // A sum on the device may share its memory with autograd, and so is not written to.
  gradient = {.unreduced = gradient.unreduced,
              .unreduced_experts = gradient.unreduced_experts,
              .reduced = store_.offloaded() ? gradient.reduced : LocalVector(),
              .used = gradient.used};
  const int64_t padding = state.sharded->layout().partition.chunk - values.numel();
  const at::Tensor piece = padding > 0 ? at::constant_pad_nd(values, {0, padding}) : values;
  if (const auto arrival = store_.expect(state, piece, /*lasting=*/false)) store_.store({*arrival});
}

void Reducer::require_values(ParameterState& state) const {
  if (state.gradient.has_reduced) return;
  const ShardedParameter& parameter = *state.sharded;
  replace(state, at::zeros({parameter.range().size()},
                           at::TensorOptions(parameter.dtype()).device(parameter.device())));
  wait_for_downloads();
}

void Reducer::drop(ParameterState& state) const {
  state.gradient = {.reduced = lasting_.contains(&state) ? state.gradient.reduced : LocalVector()};
}

void Reducer::clear() {
  const PlainTensors plain;
  // No buffer lasts if an abandoned reduction may still write to it.
  const bool abandons = !reductions_.empty();
  reductions_.clear();
  for (ParameterState& state : parameters_) abandons ? void(state.gradient = {}) : drop(state);
  has_gradients_ = false;
}

}  // namespace zeroshard
