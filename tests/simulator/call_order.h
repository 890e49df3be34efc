#pragma once

// NCCL needs any two ranks to make the same calls in the same order, across all the communicators
// that they share, and does not check it. Each process logs its calls where its peers can read
// them, so that the simulator can report a difference. The calls themselves go ahead regardless.

#include <cstdint>
#include <string>

namespace zeroshard::simulator {

/// What a peer needs in order to read this process's log.
std::string call_log_address();

/// `communicator` is the same on all members. Call this before any member can use the communicator.
void add_peer(uint64_t communicator, const std::string& log_address);

/// `call` describes everything that the members must agree on.
void log_call(uint64_t communicator, const std::string& call);

}  // namespace zeroshard::simulator
