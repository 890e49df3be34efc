#pragma once

#include "comm/host_backend.h"
#include "comm/store.h"

namespace zeroshard {

/// What the members of a new group need in order to find each other.
struct Rendezvous {
  StorePtr store;            // A view of the store whose keys only this group uses.
  std::vector<int> members;  // The members' ranks in the whole job.
  int rank = 0;              // This process's index in `members`.
  const Environment& environment;
  /// Blocks until every member has called it with the same name. On a timeout, it throws an error
  /// that names a missing member.
  std::function<void(const std::string& name)> barrier;

  int size() const { return static_cast<int>(members.size()); }
};

/// Connects the members over TCP with Gloo.
BackendPtr connect_gloo(const Rendezvous& rendezvous);

/// Connects the members through shared memory. Returns null on every member if they are not all on
/// one host, if the host has too little shared memory, or if the group is too large.
BackendPtr connect_shared_memory(const Rendezvous& rendezvous);

/// Returns the backend for a rehearsal, in which one process plays one rank of a larger job. Each
/// collective behaves as if every other rank had passed the same input as this rank.
BackendPtr rehearsal_backend(int rank, int size, at::Device device);

}  // namespace zeroshard
