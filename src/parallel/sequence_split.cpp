#include <atomic>
#include <numeric>

#include <torch/csrc/autograd/graph_task.h>

#include <zeroshard/long_sequences.h>

#include "base/fail.h"
#include "base/hash.h"
#include "base/plain_tensors.h"
#include "device/upload.h"
#include "dispatch/scope.h"
#include "parallel/all_to_all.h"

namespace zeroshard {
namespace {

/// Collective. Returns a rank whose batch differs from that of its group's first rank, if any does.
std::optional<int> find_other_batch(ProcessGroups& groups, int degree, int64_t length,
                                    const std::vector<at::Tensor>& tokens) {
  const PlainTensors plain;
  const Together in_step;
  at::Tensor checksum = at::zeros({1}, at::TensorOptions(at::kLong).device(groups.device()));
  std::string shapes = text(length);
  for (const at::Tensor& each : tokens) {
    const at::Tensor flat = upload(each, groups.device(), at::kLong).flatten();
    checksum += (flat * at::arange(flat.numel(), flat.options()).square_().add_(1)).sum();
    shapes += text(each.sizes());
  }
  const std::vector<std::string> batches =
      groups.all.all_gather_object(std::string(sizeof(int64_t), ' ') + text(hash_bytes(shapes)),
                                   "compare the batches", 48, checksum);
  for (int rank = 0; rank < groups.all.size(); ++rank) {
    const int first =
        groups.rank_of(groups.data_rank_of(rank) / degree * degree, groups.tensor_rank_of(rank));
    if (batches[rank] != batches[first]) return rank;
  }
  return std::nullopt;
}

/// How many of a tensor's heads each rank takes, when the heads may be cut after every `unit`.
std::vector<int64_t> heads_by_rank(int64_t heads, int ranks, int64_t unit = 1) {
  std::vector<int64_t> counts;
  counts.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    counts.push_back((heads * (rank + 1) / ranks - heads * rank / ranks) / unit);
  return counts;
}

}  // namespace

LongSequences LongSequences::of(const at::Tensor& parameter) {
  const ManagedStorage* storage = ManagedStorage::of(parameter);
  if (storage == nullptr || storage->kind() == ManagedStorage::Kind::kOrdinary) return {};
  const SequenceSettings& given = storage->spec().sequences;
  return {given.parallel_size.value_or(1), given.tiled_loss == true, given.tiled_mlp == true,
          given.offload_activations == true};
}

struct SequenceSplit::Impl {
  /// Exchanges all heads at this rank's positions for its own heads at all positions.
  at::Tensor scatter_heads(const at::Tensor& x, const std::vector<int64_t>& heads) const {
    const int64_t own = heads[ranks.rank()];
    return all_to_all(x.transpose(0, 1).flatten(1), heads, std::vector(ranks.size(), own), ranks,
                      "send the heads of " + name)
        .view({ranks.size(), own, x.size(0), chunk, x.size(3)})
        .permute({2, 0, 3, 1, 4})
        .flatten(1, 2)
        .slice(1, 0, length)
        .transpose(1, 2);
  }

  /// The inverse of `scatter_heads`.
  at::Tensor gather_heads(const at::Tensor& x, const std::vector<int64_t>& heads) const {
    const int64_t missing = chunk * ranks.size() - length;
    const at::Tensor rows = (missing > 0 ? at::constant_pad_nd(x, {0, 0, 0, missing}) : x)
                                .unflatten(2, {ranks.size(), chunk})
                                .permute({2, 1, 0, 3, 4})
                                .reshape({ranks.size() * x.size(1), -1});
    return all_to_all(rows, std::vector(ranks.size(), x.size(1)), heads, ranks,
                      "return the heads of " + name)
        .view({-1, x.size(0), chunk, x.size(3)})
        .transpose(0, 1);
  }

  Group& ranks;
  int64_t length;
  int64_t chunk;
  std::string name;
};

SequenceSplit::SequenceSplit(const at::Tensor& parameter, int64_t length,
                             const std::vector<at::Tensor>& tokens) {
  const int degree = LongSequences::of(parameter).parallel_size;
  if (degree == 1 || length == 0) return;
  const bool records = at::GradMode::is_enabled();
  const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  const ShardedParameter* sharded = ShardedParameter::of(parameter);
  if (!Schedule::get().offer_in_pass(
          text("divide sequences for ", sharded != nullptr ? sharded->id() : -1, " ", records),
          /*waits=*/in_backward))
    return;
  ProcessGroups& groups = *ManagedStorage::of(parameter)->spec().groups;
  if (const auto odd = find_other_batch(groups, degree, length, tokens)) {
    if (!records) return;
    fail("\"sequence_parallel_size\" is ", degree, ", but rank ", *odd,
         " has another batch than the first rank of its group. Give a group's ranks the same "
         "batch: choose it by mesh.data_rank(), and not by rank().");
  }
  // The number keeps one rank's backward pass from meeting another's for a different forward pass.
  static std::atomic<int64_t> passes = 0;
  impl_ = std::make_shared<Impl>(Impl{groups.sequence(degree), length, ceil_div(length, degree),
                                      text("divided sequence #", ++passes)});
}

int SequenceSplit::size() const { return impl_ ? impl_->ranks.size() : 1; }

at::Tensor SequenceSplit::cut(const at::Tensor& whole, int64_t dim,
                              const std::optional<at::Scalar>& padding) const {
  if (!impl_) return whole;
  const auto& [ranks, length, chunk, name] = *impl_;
  if (whole.size(dim) != length) {
    fail("a SequenceSplit of ", length, " positions cannot cut dimension ", dim, " of ",
         whole.sizes(), ". Name the dimension that has the positions.");
  }
  const Scope pause(std::nullopt);
  const at::Tensor own = whole.slice(dim, ranks.rank() * chunk, (ranks.rank() + 1) * chunk);
  Shape missing = whole.sizes().vec();
  missing[at::maybe_wrap_dim(dim, whole.dim())] = chunk - own.size(dim);
  const at::Tensor filler = whole.narrow(dim, length - 1, 1).detach().expand(missing);
  // The result is a copy, which does not keep the other ranks' parts alive.
  return at::cat({own, padding ? at::full_like(filler, *padding) : filler}, dim);
}

at::Tensor SequenceSplit::join(const at::Tensor& part, int64_t dim) const {
  if (!impl_) return part;
  const Scope pause(std::nullopt);
  dim = at::maybe_wrap_dim(dim, part.dim());
  return stack_ranks(part, impl_->ranks, "join " + impl_->name)
      .movedim(0, dim)
      .flatten(dim, dim + 1)
      .slice(dim, 0, impl_->length)
      .contiguous();
}

at::Tensor SequenceSplit::sum(const at::Tensor& term) const {
  if (!impl_) return term;
  const Scope pause(std::nullopt);
  return sum_ranks(term, impl_->ranks, "add up " + impl_->name);
}

at::Tensor SequenceSplit::attend(const at::Tensor& query, const at::Tensor& keys,
                                 const at::Tensor& values, const Attention& attention) const {
  if (!impl_) return attention(query, keys, values, 0);
  const auto fits = [&](const at::Tensor& x) {
    return x.dim() == 4 && x.size(2) == impl_->chunk && x.size(1) > 0 &&
           query.size(1) % x.size(1) == 0;
  };
  if (!fits(query) || !fits(keys) || !fits(values)) {
    fail("sequence parallelism needs self-attention with [batch, heads, ", impl_->chunk,
         " positions, head size], but has the query ", query.sizes(), ", the keys ", keys.sizes(),
         " and the values ", values.sizes(), ".");
  }
  const int64_t heads = query.size(1);
  if (heads < size()) {
    fail("\"sequence_parallel_size\" is ", size(), ", but the model has only ", heads,
         " attention heads on a rank. Lower it.");
  }
  const Scope pause(std::nullopt);
  const std::vector<int64_t> counts = heads_by_rank(heads, size());
  const auto send = [&](const at::Tensor& x) {
    // A head of keys is repeated just so often that no copy serves the queries of two ranks.
    const int64_t served = heads / x.size(1);
    const int64_t unit = std::accumulate(counts.begin(), counts.end(), served,
                                         [](int64_t a, int64_t b) { return std::gcd(a, b); });
    return impl_->scatter_heads(unit < served ? x.repeat_interleave(served / unit, 1) : x,
                                heads_by_rank(heads, size(), unit));
  };
  std::vector<at::Tensor> own;
  {
    const InStep in_step(impl_->ranks, "attend in " + impl_->name);
    own = {send(query), send(keys), send(values)};
  }
  return impl_->gather_heads(
      attention(own[0], own[1], own[2], heads * impl_->ranks.rank() / size()), counts);
}

}  // namespace zeroshard
