#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <c10/util/Exception.h>

#include "base/fail.h"

namespace zeroshard::simulator {

/// Zeroed memory that the processes of one host share. It has no name that could outlive them, and
/// stays mapped until the process exits.
struct SharedFile {
  static SharedFile create(size_t bytes) {
    const int file = ::memfd_create("simulator", MFD_CLOEXEC);
    TORCH_CHECK(file >= 0 && ::ftruncate(file, static_cast<off_t>(bytes)) == 0,
                "NCCL error: cannot create shared memory");
    return open(text("/proc/", ::getpid(), "/fd/", file), bytes);
  }

  static SharedFile open(std::string path, size_t bytes) {
    const int file = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
    void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    TORCH_CHECK(data != MAP_FAILED, "NCCL error: cannot map ", path,
                ". A peer has ended, or is on another host.");
    ::close(file);
    return {std::move(path), data};
  }

  std::string path;
  void* data = nullptr;
};

}  // namespace zeroshard::simulator
