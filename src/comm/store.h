#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "comm/environment.h"

namespace zeroshard {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

struct StoreServer {
  StorePtr store;
  uint16_t port = 0;
};

/// Starts a TCPStore server. If `address` is a loopback address, the server listens only on that
/// address. Port 0 picks a free port.
StoreServer serve_store(const std::string& address, uint16_t port);

/// Opens a new connection to the job's store. Operations on the connection give up after `timeout`.
StorePtr connect_store(const Environment& environment, std::chrono::milliseconds timeout);

/// Waits until every rank has made this call, and returns a key prefix that is unique to this
/// attempt at running the job. On a timeout, throws an error that names the missing ranks.
std::string meet_ranks(c10d::Store& store, const Environment& environment);

bool is_loopback(const std::string& address);

/// Returns the local address that this host would use to reach `peer`. Returns nullopt if that
/// address is a loopback address or there is no route.
std::optional<std::string> address_facing(const std::string& peer);

}  // namespace zeroshard
