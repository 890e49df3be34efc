#include "simulator/report.h"

#include <execinfo.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <iostream>

#include <c10/util/Exception.h>

namespace zeroshard::simulator {
namespace {

std::optional<std::string> log_folder() { return variable("ZEROSHARD_SIMULATOR_LOG"); }

}  // namespace

const Environment& place() {
  static const Environment* const kPlace = [] {
    try {
      return new Environment(Environment::read());
    } catch (const Error&) {
      return new Environment;  // The library explains a bad variable when it reads the same one.
    }
  }();
  return *kPlace;
}

void report(const std::string& fault) {
  const std::string line = text("simulator: rank ", place().rank, ": ", fault, '\n');
  std::cerr << line;
  if (const auto folder = log_folder()) std::ofstream(*folder + "/faults", std::ios::app) << line;
}

void report_and_abort(const std::string& fault) {
  report(fault);
  std::array<void*, 24> frames{};
  ::backtrace_symbols_fd(frames.data(), ::backtrace(frames.data(), frames.size()), STDERR_FILENO);
  std::abort();
}

Counts& counts() {
  static Counts* const kCounts = [] {
    const auto folder = log_folder();
    if (!folder || (place().rank != 0 && !place().rehearses)) return new Counts;
    // The totals live in a mapped file, so that they survive a process that is killed.
    const std::string path = text(*folder, "/counts-", unique_name());
    const int file = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    TORCH_CHECK(file >= 0 && ::ftruncate(file, sizeof(Counts)) == 0, "cannot create ", path);
    void* mapped = ::mmap(nullptr, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    TORCH_CHECK(mapped != MAP_FAILED, "cannot map ", path);
    ::close(file);
    return new (mapped) Counts;
  }();
  return *kCounts;
}

}  // namespace zeroshard::simulator
