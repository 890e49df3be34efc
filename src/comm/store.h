#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "comm/environment.h"

namespace zeroshard {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

struct StoreServer {
  StorePtr store;
  uint16_t port = 0;
};

/// Serves a TCPStore, on loopback alone if `address` is loopback. Port 0 picks a free one.
StoreServer serve_store(const std::string& address, uint16_t port);

/// A new connection to the job's store, whose operations give up after `timeout`.
StorePtr connect_store(const Environment& environment, std::chrono::milliseconds timeout);

/// Returns once every rank has called it, with a name that only this attempt at the job has, or
/// throws with the ranks that never did.
std::string meet_ranks(c10d::Store& store, const Environment& environment);

bool is_loopback(const std::string& address);

/// This host's address on its route to `peer`, unless that is a loopback one.
std::optional<std::string> address_facing(const std::string& peer);

}  // namespace zeroshard
