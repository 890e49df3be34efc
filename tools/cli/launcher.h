#pragma once

#include <string>
#include <vector>

namespace zeroshard::cli {

struct Launch {
  int ranks = 1;
  std::vector<std::string> command;
  /// If true, rank 0 writes straight to the launcher's terminal with no label, so that rank 0 can
  /// draw a progress bar.
  bool rank0_owns_terminal = false;
};

/// Runs the ranks on this host, and ends them all when one fails or on a signal. Returns 0, the
/// exit code of the first rank to fail, or 128 plus the signal that ended that rank or the job.
int launch(const Launch& launch);

}  // namespace zeroshard::cli
