#pragma once

// Moves whole tensors to single ranks and back, for work that cannot be done on shards. Each call
// is one all-to-all over the ranks of the mesh, which must be the same for all the tensors.

#include <span>

#include "parameter/sharding_spec.h"

namespace zeroshard {

struct Relayed {
  const ShardLayout* layout;
  at::ScalarType dtype;
  int owner;  // The index in `ProcessGroups::all` of the rank that gets the tensor whole.
};

/// Collective. `shards` holds a vector over this rank's range of each tensor. Returns each tensor
/// whole on its owner's device, with any slices joined, and undefined on the other ranks.
std::vector<at::Tensor> send_to_owners(std::span<const Relayed> tensors,
                                       const std::vector<at::Tensor>& shards,
                                       const std::string& label);

/// Collective. The inverse, which also gives every replica its range.
std::vector<at::Tensor> return_from_owners(std::span<const Relayed> tensors,
                                           const std::vector<at::Tensor>& wholes,
                                           const std::string& label);

}  // namespace zeroshard
