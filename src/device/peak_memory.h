#pragma once

#include <sys/resource.h>

#include <ATen/DeviceAccelerator.h>

namespace zeroshard {

/// Returns this process's peak memory use on a GPU, or its peak resident set size if `device` is
/// the CPU. The GPU figure includes freed memory that cannot be reused yet, because another stream
/// may still need it.
inline int64_t peak_memory_bytes(at::Device device) {
  if (!device.is_cpu()) return at::accelerator::getDeviceStats(device.index()).active_bytes[0].peak;
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss << 10;
}

}  // namespace zeroshard
