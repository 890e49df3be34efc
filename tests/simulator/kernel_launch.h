#pragma once

#include <array>
#include <cstddef>
#include <memory>

#include <c10/util/FunctionRef.h>

#include "simulator/streams.h"

namespace zeroshard::simulator {

/// CUDA's built-in variables, for the thread of the kernel that is running.
struct KernelState {
  struct Dimensions {
    unsigned x = 0;
  };
  Dimensions thread, block, threads, blocks;
  alignas(16) std::array<std::byte, 64> shared_memory{};
};
extern KernelState kernel_state;

/// A kernel's name, followed by what stands between <<< and >>>.
struct Grid {
  const char* name;
  int64_t blocks;
  int64_t threads;
  int64_t shared_bytes;
  c10::Stream stream;
};

/// Runs one of the library's own kernels on the host. The compiler reports each of the kernel's
/// loads and stores, which gives the exact bytes that the kernel uses, and finds any overrun.
class KernelLaunch {
 public:
  explicit KernelLaunch(const Grid& grid);
  ~KernelLaunch();

  /// Replaces each device pointer in an argument, which may be a struct, with its shadow. Does
  /// the same in a table that the argument points to.
  void point_at_shadows(void* argument, size_t bytes);
  /// Calls `thread` once for each thread of the grid.
  void run(c10::function_ref<void()> thread);

  struct Running;

 private:
  std::unique_ptr<Running> running_;
};

}  // namespace zeroshard::simulator
