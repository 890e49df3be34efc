#include "engine/reduction.h"

#include <numeric>

#include <ATen/ATen.h>

#include "kernels/convert.h"

namespace zeroshard {

Reduction::Reduction(Bucket bucket, const Options& options, const GradientStore& store)
    : bucket_(std::move(bucket)),
      store_(store),
      groups_(bucket_.first().groups()),
      shards_(bucket_.shard_group()),
      divisor_(options.divisor) {
  if (shards_.size() == 1) {
    start_unsharded_sum(options);
  } else if (options.sent_dtype != options.dtype || !shards_.coalesces()) {
    start_packed(options);
  } else {
    start_scatter(options);
  }
  const at::Device device = groups_.device();
  if (device.is_cpu()) return;
  scattering_.emplace(device, groups_.reductions.run([&] { after_scatter(); }));
  try {
    storing_.emplace(device, groups_.reductions.run([&] { after_sum(); }));
  } catch (...) {
    // The disk has failed, but copies that read this reduction's buffers are queued already.
    storing_.emplace(device, groups_.reductions.run([] {}));
    throw;
  }
}

void Reduction::expect(ParameterState& state, const at::Tensor& piece, const Options& options) {
  if (auto arrival = store_.expect(state, piece, options.lasting))
    arrivals_.push_back(std::move(*arrival));
}

std::vector<at::Tensor> Reduction::divide_sum(const std::vector<ParameterState*>& members,
                                              const Options& options) {
  if (members.empty()) return {};
  std::vector<int64_t> chunks;
  chunks.reserve(members.size());
  for (const ParameterState* state : members)
    chunks.push_back(state->sharded->layout().partition.chunk);
  sum_ = groups_.pool->take(std::reduce(chunks.begin(), chunks.end()), options.dtype);
  std::vector<at::Tensor> pieces = sum_.split_with_sizes(chunks);
  for (size_t i = 0; i < members.size(); ++i) expect(*members[i], pieces[i], options);
  return pieces;
}

void Reduction::take_inputs(const Options& options, double divisor) {
  // A reduce-scatter of the host backends needs no padding in the last chunks.
  const bool pads = !groups_.device().is_cpu() || options.sent_dtype != options.dtype;
  std::vector<Conversion> conversions;
  for (ParameterState* state : bucket_.members) {
    const Partition& partition = state->sharded->layout().partition;
    const int64_t padded = partition.chunk * shards_.size();
    const int64_t length = pads ? padded : std::min(padded, partition.numel);
    at::Tensor& input =
        inputs_.emplace_back(std::exchange(state->gradient.unreduced_of(bucket_.extent), {}));
    // A collective only reads its input, so a gradient that needs no change needs no copy.
    if (!input.defined() || input.scalar_type() != options.sent_dtype || input.numel() != length ||
        divisor != 1) {
      conversions.push_back({groups_.pool->take(length, options.sent_dtype), input});
      input = conversions.back().to;
    }
  }
  convert_all(conversions, 1 / divisor);
}

void Reduction::start_packed(const Options& options) {
  const bool sums_here = options.sent_dtype != options.dtype;
  // Dividing the terms could make them underflow, so the sum is divided if it is made here.
  take_inputs(options, sums_here ? 1 : options.divisor);
  for (at::Tensor& input : inputs_)
    input = input.view({shards_.size(), input.numel() / shards_.size()});
  inputs_ = {inputs_.size() > 1 ? at::cat(inputs_, 1) : inputs_.front()};
  const at::Tensor& rows = inputs_.front();
  divide_sum(bucket_.members, options);
  if (!sums_here) {
    pending_ = shards_.reduce_scatter(sum_, rows.view(-1), bucket_.label);
    return;
  }
  terms_ = groups_.pool->take(rows.numel(), options.sent_dtype).view(rows.sizes());
  const std::vector<int64_t> counts(shards_.size(), rows.size(1));
  pending_ = shards_.all_to_all(terms_.view(-1), rows.view(-1), counts, counts, bucket_.label);
}

void Reduction::start_scatter(const Options& options) {
  take_inputs(options, options.divisor);
  std::vector<at::Tensor> outputs;
  std::vector<ParameterState*> unclaimed;
  for (ParameterState* state : bucket_.members) {
    // The sum over the replicas takes all chunks in one buffer.
    outputs.push_back(groups_.replica.size() == 1
                          ? store_.claim(*state, options.dtype, options.lasting)
                          : at::Tensor());
    if (!outputs.back().defined()) unclaimed.push_back(state);
  }
  const std::vector<at::Tensor> pieces = divide_sum(unclaimed, options);
  for (auto piece = pieces.begin(); at::Tensor& output : outputs) {
    if (!output.defined()) output = *piece++;
  }
  pending_ = shards_.reduce_scatter_coalesced(std::move(outputs), inputs_, bucket_.label);
}

void Reduction::start_unsharded_sum(const Options& options) {
  if (groups_.replica.size() == 1 && options.divisor == 1) {
    for (ParameterState* state : bucket_.members) {
      const at::Tensor gradient = std::exchange(state->gradient.unreduced_of(bucket_.extent), {});
      if (gradient.defined()) expect(*state, gradient, options);
    }
    return;
  }
  // An all-reduce needs a copy, because it would write to memory that autograd may still use.
  std::vector<Conversion> conversions;
  for (auto member = bucket_.members.begin();
       const at::Tensor& piece : divide_sum(bucket_.members, options))
    conversions.push_back(
        {piece, std::exchange((*member++)->gradient.unreduced_of(bucket_.extent), {})});
  convert_all(conversions, 1 / options.divisor);
  pending_ = groups_.replica.all_reduce(sum_, bucket_.label);
}

void Reduction::after_scatter() {
  if (shards_.size() == 1) return;
  pending_.wait();
  if (terms_.defined()) {
    at::sum_out(sum_, terms_, 0, /*keepdim=*/false, sum_.scalar_type());
    if (divisor_ != 1) sum_.div_(divisor_);
  }
  if (groups_.replica.size() > 1) pending_ = groups_.replica.all_reduce(sum_, bucket_.label);
}

void Reduction::after_sum() {
  pending_.wait();
  store_.store(arrivals_);
}

void Reduction::end_stage() {
  const bool on_cpu = groups_.device().is_cpu();
  if (stages_ended_++ == 0) {
    on_cpu ? after_scatter() : scattering_.reset();
    inputs_.clear();
    terms_.reset();
  } else {
    on_cpu ? after_sum() : storing_.reset();
  }
}

}  // namespace zeroshard
