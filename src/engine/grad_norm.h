#pragma once

#include "engine/accumulation.h"
#include "engine/parameter_state.h"

namespace zeroshard {

/// Questions to which the answer is yes if it is yes on any rank.
struct Votes {
  bool save_failed = false;
  bool stop = false;
};

/// What the ranks find out together before an update.
struct StepTotals {
  /// Throws if the tensor-parallel ranks have different gradients for the parameters that are not
  /// split. Their copies of those parameters would otherwise drift apart without any sign.
  void check_copies() const;

  /// The L2 norm of the reduced gradients, which still include the loss scale.
  double norm = 0;
  /// The means over the ranks of `Accumulation::loss`, and of the two weights in their summaries.
  double loss = 0;
  double weight = 0;
  double loss_weight = 0;
  double largest_weight = 0;
  /// Whether the ranks have dropped gradients and used weights alike, and if it is known, a rank
  /// that differs from rank 0.
  bool are_calls_alike = true;
  std::optional<int> odd_rank;
  Votes votes;
  /// For each tensor-parallel rank: the sum of squares of the gradients that are not split.
  std::vector<double> unsplit_squares;
};

/// Collective over `groups.all`. Finds the totals with one collective and one wait for a GPU. The
/// collective also checks that the ranks have made the same calls so far. Marks each parameter as
/// used if any rank has used it. `loss` is this rank's loss, and is undefined if the rank has run
/// no backward pass.
StepTotals reduce_grad_norm(ParameterStates& parameters, const at::Tensor& loss,
                            const Accumulation::Summary& summary, Votes votes,
                            ProcessGroups& groups);

}  // namespace zeroshard
