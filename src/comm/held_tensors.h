#pragma once

#include "comm/group.h"

namespace zeroshard {

/// A tensor that one rank holds. On the other ranks, `values` is a meta tensor of the same shape.
struct HeldTensor {
  std::string name;
  at::Tensor values;
  int rank;
};

/// Collective. Tells every rank which tensors each one holds, in the order of the ranks.
std::vector<HeldTensor> list_on_all_ranks(
    const std::vector<std::pair<std::string, at::Tensor>>& own, Group& ranks,
    const std::string& label);

}  // namespace zeroshard
