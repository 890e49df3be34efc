#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>

#include "base/fail.h"
#include "comm/environment.h"

namespace zeroshard::simulator {

/// One object for each type, made at its first use and never destroyed: tensors and detached
/// threads outlive static destructors.
template <typename T>
T& lasting() {
  static T* const kObject = new T;
  return *kObject;
}

/// Guards all of the simulator's state. Nobody holds it while a kernel runs or a collective waits.
inline std::recursive_mutex& state_mutex() { return lasting<std::recursive_mutex>(); }

/// The place of this process in its job.
const Environment& place();

/// Prints what would go wrong on a GPU, and logs it for `tools/dev simulate`. The process goes on,
/// so use it where a real GPU would raise an error or hang, which the program may handle.
void report(const std::string& fault);
/// Reports a fault that a real GPU would not notice, and aborts, so that a debugger stops there.
[[noreturn]] void report_and_abort(const std::string& fault);

/// This process's totals. tools/devtool/simulate.py reads them in this layout.
struct Counts {
  std::atomic<int64_t> collectives = 0;
  std::atomic<int64_t> launches = 0;
  std::atomic<int64_t> host_syncs = 0;
  std::atomic<int64_t> peak_bytes = 0;
  std::atomic<int64_t> overlapped_collectives = 0;
  std::atomic<int64_t> overlapped_copies = 0;
  std::atomic<int64_t> peak_pinned_bytes = 0;
};
Counts& counts();

}  // namespace zeroshard::simulator
