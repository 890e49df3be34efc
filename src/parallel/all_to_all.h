#pragma once

#include <string>
#include <vector>

#include "comm/group.h"
#include "comm/schedule.h"

namespace zeroshard {

/// For collectives inside a pass that a rank cannot run for the others, because they need its own
/// activations. Serves the other ranks until all have come here, and fails the job if they do not.
class InStep {
 public:
  InStep(const Group& ranks, const std::string& label);

 private:
  std::optional<Together> together_;
};

/// Sends `sent[r]` rows of `rows` to each rank r in turn, and returns the `received[r]` rows that
/// each rank sends to this one. Backward sends the gradients the other way. The host never waits
/// for a GPU.
at::Tensor all_to_all(const at::Tensor& rows, const std::vector<int64_t>& sent,
                      const std::vector<int64_t>& received, Group& ranks, const std::string& label);

/// Returns every rank's `own`, stacked along a new first dimension. Backward sums the ranks'
/// gradients for it.
at::Tensor stack_ranks(const at::Tensor& own, Group& ranks, const std::string& label);

/// Returns the sum of the ranks' `term`. Backward sums their gradients for it.
at::Tensor sum_ranks(const at::Tensor& term, Group& ranks, const std::string& label);

}  // namespace zeroshard
