#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <random>
#include <string>

namespace zeroshard {

/// Returns the value of an environment variable, or nullopt if the variable is unset or empty.
inline std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

/// Returns a random string of digits for naming something uniquely among processes. The digits come
/// from the system's entropy source, so ranks that set the same seed still get different names.
inline std::string unique_name() {
  std::random_device source;
  return std::to_string(std::uniform_int_distribution<uint64_t>()(source));
}

/// Remembers the process that made an object. A forked child has a copy of the object but none of
/// its threads, and must leave the object's files and connections alone when it exits.
class Creator {
 public:
  bool is_forked() const { return ::getpid() != process_; }

 private:
  pid_t process_ = ::getpid();
};

/// Makes the process end with a failure, whatever `main` returns. This is for an error that no
/// caller is left to receive.
inline void fail_at_exit() {
  std::atexit([] {
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
}

}  // namespace zeroshard
