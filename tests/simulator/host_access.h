#pragma once

// The processor's page protection catches the host where it touches device memory, or pinned memory
// that a copy is using. Callers hold the state mutex.

#include "simulator/memory.h"

namespace zeroshard::simulator {

/// Reserves addresses that the host cannot use. No address is ever given out twice, so that a
/// stale pointer is always recognized.
char* reserve_device_addresses(int64_t bytes);
bool is_device_address(const void* address);

/// Lets the host do to a pinned block only what no copy in flight conflicts with.
void close_to_host(Block& block);
/// Opens what was closed for copies that the host has now waited for.
void reopen_to_host(const Clock& host);

}  // namespace zeroshard::simulator
