#pragma once

#include <string>
#include <vector>

namespace zeroshard::cli {

struct Launch {
  int ranks = 1;
  std::vector<std::string> command;
  /// Rank 0 writes straight to the launcher's terminal, with no label, so that it can draw there.
  bool rank0_owns_terminal = false;
};

/// Runs the ranks on this host, and ends them all when one fails or on a signal. Returns 0, the
/// exit code of the first to fail, or 128 plus the signal that ended it.
int launch(const Launch& launch);

}  // namespace zeroshard::cli
