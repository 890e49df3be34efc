#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace zeroshard {

/// What the launcher's environment variables say about this process.
struct Environment {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  std::string master_address = "127.0.0.1";
  uint16_t master_port = 0;
  bool launcher_hosts_store = false;
  int restart = 0;
  std::chrono::milliseconds timeout{};

  /// With no launcher, a world of one.
  static Environment read();
};

/// The value of a variable that is set and not empty.
std::optional<std::string> variable(const char* name);

}  // namespace zeroshard
