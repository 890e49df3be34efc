#pragma once

#include "comm/host_backend.h"
#include "comm/store.h"

namespace zeroshard {

/// What the members of a new group need in order to find each other.
struct Rendezvous {
  StorePtr store;            // Private to the group.
  std::vector<int> members;  // Job ranks.
  int rank = 0;              // This process's index in `members`.
  const Environment& environment;
  /// Returns when every member has called it with this name, or throws with one that has not.
  std::function<void(const std::string& name)> barrier;

  int size() const { return static_cast<int>(members.size()); }
};

BackendPtr connect_gloo(const Rendezvous& rendezvous);

/// Null on every member unless all are on one host, and it has enough shared memory.
BackendPtr connect_shared_memory(const Rendezvous& rendezvous);

/// Behaves as if every other rank passed what this one does.
BackendPtr rehearsal_backend(int rank, int size, at::Device device);

}  // namespace zeroshard
