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
  // True if the launcher serves the job's TCPStore. Otherwise rank 0 serves it.
  bool launcher_hosts_store = false;
  // True in a rehearsal: this process plays `rank`, and the other ranks do not exist.
  bool rehearses = false;
  std::chrono::milliseconds timeout{};
  // If not empty, the ranks have agreed on this as the result of `job_name`.
  std::string agreed_name;

  /// Reads the variables of torchrun, Slurm, or an MPI launcher. Without a launcher, the result
  /// describes a job of one rank.
  static Environment read();
  /// Like `read`, for a process whose place in the job is known already.
  static Environment read_as(int rank, int size);
  /// A name that this process shares with the other ranks of its job, and with no other running
  /// job.
  std::string job_name() const;
};

/// Returns the first host in a Slurm node list. For "gpu[07-09,12],login", that is "gpu07".
std::string first_host(std::string_view list);

}  // namespace zeroshard
