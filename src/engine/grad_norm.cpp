#include "engine/grad_norm.h"

#include <cstring>

#include "base/fail.h"

namespace zeroshard {
namespace {

/// A rank's message is this struct, followed by one bit for each parameter that says if it was
/// used.
struct RankTotals {
  double split_squares = 0;
  double unsplit_squares = 0;
  double loss = 0;
  double save_failed = 0;
  Accumulation::Summary summary;
};

size_t byte_of_flag(size_t parameter) { return sizeof(RankTotals) + parameter / 8; }

std::string message_of_this_rank(const ParameterStates& parameters, const at::Tensor& loss,
                                 const Accumulation::Summary& summary, bool save_failed,
                                 Group& group) {
  std::string message(sizeof(RankTotals) + ceil_div(std::ssize(parameters), 8), '\0');
  std::vector<at::Tensor> split;
  std::vector<at::Tensor> unsplit;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const ShardedParameter& parameter = *parameters[i].sharded;
    const GradientState& gradient = parameters[i].gradient;
    char& flags = message[byte_of_flag(i)];
    if (gradient.used) flags = static_cast<char>(flags | 1 << i % 8);
    // All replicas hold the same reduced gradient, so only the first one counts it.
    if (gradient.has_reduced && !parameter.range().empty() &&
        parameter.groups().replica.rank() == 0) {
      (parameter.spec().split ? split : unsplit)
          .push_back(gradient.reduced.narrow(0, 0, parameter.range().size()));
    }
  }
  const auto read = [&](const at::Tensor& value) {
    return group.to_host(value, "engine.step").item<double>();
  };
  const RankTotals own{read(sum_of_squares(split)), read(sum_of_squares(unsplit)),
                       loss.defined() ? read(loss) : 0, save_failed ? 1.0 : 0.0, summary};
  std::memcpy(message.data(), &own, sizeof own);
  return message;
}

}  // namespace

StepTotals reduce_grad_norm(ParameterStates& parameters, const at::Tensor& loss,
                            const Accumulation::Summary& summary, bool save_failed,
                            ProcessGroups& groups) {
  const std::string own = message_of_this_rank(parameters, loss, summary, save_failed, groups.all);
  const auto messages = groups.all.all_gather_object(own, "engine.step", std::ssize(own));
  StepTotals totals{.unsplit_squares = std::vector<double>(groups.tensor.size())};
  double split_squares = 0;
  double unsplit_squares = 0;
  uint64_t first_history = 0;
  for (int rank = 0; rank < std::ssize(messages); ++rank) {
    RankTotals theirs;
    std::memcpy(&theirs, messages[rank].data(), sizeof theirs);
    split_squares += theirs.split_squares;
    // Every tensor-parallel rank has a copy of the unsplit gradients, which must count once.
    unsplit_squares += theirs.unsplit_squares / groups.tensor.size();
    totals.unsplit_squares[groups.tensor_rank_of(rank)] += theirs.unsplit_squares;
    totals.loss += theirs.loss / groups.all.size();
    totals.weight += theirs.summary.weight;
    totals.loss_weight += theirs.summary.loss_weight;
    totals.largest_weight = std::max(totals.largest_weight, theirs.summary.largest);
    if (rank == 0) first_history = theirs.summary.history;
    if (theirs.summary.history != first_history) totals.odd_rank = rank;
    totals.save_failed = totals.save_failed || theirs.save_failed > 0;
    for (size_t i = 0; i < parameters.size(); ++i) {
      if ((messages[rank][byte_of_flag(i)] >> i % 8 & 1) != 0) parameters[i].gradient.used = true;
    }
  }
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
        "and the same seed: choose both by mesh.data_rank(), and not by zs::rank().");
  }
}

}  // namespace zeroshard
