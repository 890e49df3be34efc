#include "engine/grad_norm.h"

#include <cstring>

#include "base/fail.h"
#include "kernels/squares.h"

namespace zeroshard {
namespace {

/// The sums that a rank computes from tensors, as indices into an array.
enum Sum : uint8_t { kSplitSquares, kUnsplitSquares, kLoss, kSums };

/// A rank's message is this struct, followed by one bit for each parameter that says if it was
/// used.
struct RankTotals {
  double total(Sum sum) const { return on_gpu.at(sum) + on_host.at(sum); }

  // The GPU writes this first member straight into the message.
  std::array<double, kSums> on_gpu{};
  std::array<double, kSums> on_host{};
  Accumulation::Summary summary;
  Votes votes;
};

size_t byte_of_flag(size_t parameter) { return sizeof(RankTotals) + parameter / 8; }

/// This rank's message, of which `on_gpu` is still on its way.
struct OwnMessage {
  /// Adds an fp64 tensor of one element, without waiting for the engine's GPU.
  void add(Sum sum, const at::Tensor& value) {
    if (value.is_cpu() || value.device() != device) {
      totals.on_host.at(sum) += value.item<double>();
      return;
    }
    if (!on_gpu.defined()) on_gpu = at::zeros({kSums}, value.options());
    on_gpu[sum].add_(value.reshape({}));
  }

  void add_squares(const ParameterStates& parameters, bool split) {
    std::vector<at::Tensor> vectors;
    std::multimap<at::ScalarType, at::Tensor> known;
    for (const ParameterState& state : parameters) {
      const ShardedParameter& parameter = *state.sharded;
      const GradientState& gradient = state.gradient;
      // All replicas hold the same reduced gradient, so only the first one counts it.
      if (!gradient.has_reduced || parameter.spec().split.has_value() != split ||
          parameter.groups().replica.rank() != 0)
        continue;
      // The padding of a reduced gradient is zeros.
      if (gradient.squares.defined()) {
        known.emplace(gradient.reduced.dtype(), gradient.squares);
      } else {
        vectors.push_back(gradient.reduced.tensor());
      }
    }
    const Sum sum = split ? kSplitSquares : kUnsplitSquares;
    if (!vectors.empty()) add(sum, sum_of_squares(vectors));
    std::vector<at::Tensor> terms;
    for (const auto& [dtype, squares] : known) terms.push_back(squares);
    if (!terms.empty()) add(sum, add_up_squares(at::cat(terms)));
  }

  at::Device device;
  RankTotals totals;
  at::Tensor on_gpu;
};

std::vector<std::string> exchange_totals(const ParameterStates& parameters, const at::Tensor& loss,
                                         const Accumulation::Summary& summary, Votes votes,
                                         Group& group) {
  OwnMessage own{.device = group.device(), .totals = {.summary = summary, .votes = votes}};
  own.add_squares(parameters, /*split=*/true);
  own.add_squares(parameters, /*split=*/false);
  if (loss.defined()) own.add(kLoss, loss);
  std::string message(sizeof(RankTotals) + ceil_div(std::ssize(parameters), 8), '\0');
  std::memcpy(message.data(), &own.totals, sizeof own.totals);
  for (size_t i = 0; i < parameters.size(); ++i) {
    char& flags = message[byte_of_flag(i)];
    if (parameters[i].gradient.used) flags = static_cast<char>(flags | 1 << i % 8);
  }
  return group.all_gather_object(message, "engine.step", std::ssize(message), own.on_gpu);
}

}  // namespace

StepTotals reduce_grad_norm(ParameterStates& parameters, const at::Tensor& loss,
                            const Accumulation::Summary& summary, Votes votes,
                            ProcessGroups& groups) {
  const auto messages = exchange_totals(parameters, loss, summary, votes, groups.all);
  StepTotals totals{.unsplit_squares = std::vector<double>(groups.tensor.size())};
  double split_squares = 0;
  double unsplit_squares = 0;
  uint64_t first_history = 0;
  std::vector<RankTotals> all(messages.size());
  bool is_weighted = false;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    std::memcpy(&all[rank], messages[rank].data(), sizeof(RankTotals));
    is_weighted = is_weighted || all[rank].summary.has_weighted_loss;
  }
  for (int rank = 0; rank < std::ssize(messages); ++rank) {
    const RankTotals& theirs = all[rank];
    split_squares += theirs.total(kSplitSquares);
    // Every tensor-parallel rank has a copy of the unsplit gradients, which must count once.
    unsplit_squares += theirs.total(kUnsplitSquares) / groups.tensor.size();
    totals.unsplit_squares[groups.tensor_rank_of(rank)] += theirs.total(kUnsplitSquares);
    totals.loss += theirs.total(kLoss) / groups.all.size();
    // Among losses with weights, a rank that has had none counts for nothing.
    if (theirs.summary.has_weighted_loss == is_weighted) {
      totals.weight += theirs.summary.weight;
      totals.loss_weight += theirs.summary.loss_weight;
    }
    if (is_weighted && theirs.summary.has_unweighted_loss) totals.odd_rank = std::max(rank, 1);
    totals.largest_weight = std::max(totals.largest_weight, theirs.summary.largest);
    if (rank == 0) first_history = theirs.summary.history;
    if (theirs.summary.history != first_history) totals.odd_rank = rank;
    totals.votes.save_failed = totals.votes.save_failed || theirs.votes.save_failed;
    totals.votes.stop = totals.votes.stop || theirs.votes.stop;
    for (size_t i = 0; i < parameters.size(); ++i) {
      if ((messages[rank][byte_of_flag(i)] >> i % 8 & 1) != 0) parameters[i].gradient.used = true;
    }
  }
  totals.are_calls_alike = !totals.odd_rank;
  totals.weight /= groups.all.size();
  totals.loss_weight /= groups.all.size();
  totals.norm = std::sqrt(split_squares + unsplit_squares);
  return totals;
}

void StepTotals::check_copies() const {
  // The margin allows for GPU kernels whose rounding differs from run to run.
  constexpr double kMargin = 0.01;
  for (size_t rank = 1; rank < unsplit_squares.size(); ++rank) {
    if (std::abs(unsplit_squares[rank] - unsplit_squares[0]) <= kMargin * unsplit_squares[0])
      continue;
    fail(
        "tensor-parallel ranks 0 and ", rank,
        " have different gradients for the parameters that are not split. Give them the same batch "
        "and the same seed: choose both by mesh.data_rank(), and not by rank().");
  }
}

}  // namespace zeroshard
