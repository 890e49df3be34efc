#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "base/process.h"

namespace zeroshard {

/// What the launcher's environment variables say about this process.
struct Environment {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  std::string master_address = "127.0.0.1";
  uint16_t master_port = 0;
  bool launcher_hosts_store = false;
  bool rehearses = false;  // This process plays `rank`, and the other ranks do not exist.
  std::chrono::milliseconds timeout{};

  /// With no launcher, a world of one.
  static Environment read();
};

/// The first host in one of Slurm's lists, such as "gpu[07-09,12],login".
std::string first_host(std::string_view list);

}  // namespace zeroshard
