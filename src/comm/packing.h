#pragma once

#include "comm/host_backend.h"

// Coalesced collectives on a HostTransport. A large tensor gets a call of its own, straight from
// and into its memory. Small tensors are copied into packs, because a call costs more than the
// copy.

namespace zeroshard {

/// One tensor of a coalesced collective, as two host vectors. `own` is one chunk long.
struct Chunked {
  at::Tensor whole;
  at::Tensor own;
};

/// The transport's group, and the signature of the collective.
struct TransportCall {
  HostTransport& transport;
  uint64_t signature;
  int rank;
  int size;
};

void all_gather_packed(const TransportCall& call, const std::vector<Chunked>& tensors);
/// All tensors have one dtype. `whole` may be short, and its missing elements count as zeros.
void reduce_scatter_packed(const TransportCall& call, const std::vector<Chunked>& tensors);

}  // namespace zeroshard
