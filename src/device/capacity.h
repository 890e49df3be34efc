#pragma once

#include <sys/sysinfo.h>

#include <ATen/DeviceAccelerator.h>

#include "base/memory_limit.h"

namespace zeroshard {

/// A device's memory, in bytes.
struct Capacity {
  int64_t total;
  /// What this process could still allocate. On the CPU, the page cache counts as free.
  int64_t free;
};

inline Capacity capacity_of(at::Device device) {
  if (device.is_cpu()) {
    struct sysinfo system{};
    ::sysinfo(&system);
    const int64_t total =
        std::min(static_cast<int64_t>(system.totalram * system.mem_unit), cgroup_memory_limit());
    std::ifstream lines("/proc/meminfo");
    int64_t kibibytes = total >> 10;
    for (std::string word; lines >> word;) {
      if (word == "MemAvailable:" && lines >> kibibytes) break;
    }
    return {total, std::min(total, kibibytes << 10)};
  }
  const auto [free, total] = at::accelerator::getMemoryInfo(device.index());
  const auto stats = at::accelerator::getDeviceStats(device.index());
  const int64_t cached = stats.reserved_bytes[0].current - stats.active_bytes[0].current;
  return {static_cast<int64_t>(total), static_cast<int64_t>(free) + cached};
}

/// How many bytes of whole weights generation may keep, unless the config says.
inline int64_t default_generation_bytes(int64_t memory_of_rank) { return memory_of_rank / 4; }

}  // namespace zeroshard
