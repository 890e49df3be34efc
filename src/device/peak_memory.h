#pragma once

#include <fstream>
#include <string>

#include <ATen/DeviceAccelerator.h>

namespace zeroshard {

/// Returns this process's peak memory use on a GPU, or its peak resident set size if `device` is
/// the CPU. The GPU figure includes freed memory that cannot be reused yet, because another stream
/// may still need it.
inline int64_t peak_memory_bytes(at::Device device) {
  if (!device.is_cpu()) return at::accelerator::getDeviceStats(device.index()).active_bytes[0].peak;
  // getrusage would report the peak of the process that started this one, if that was higher.
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> kibibytes) break;
  }
  return kibibytes << 10;
}

}  // namespace zeroshard
