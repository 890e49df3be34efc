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

  int size() const { return static_cast<int>(members.size()); }
};

BackendPtr connect_gloo(const Rendezvous& rendezvous);

/// CMake picks nccl.cpp or no_nccl.cpp.
BackendPtr connect_nccl(const Rendezvous& rendezvous, c10::Device device);

}  // namespace zeroshard
