#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <string>

#include <c10/util/Exception.h>

namespace zeroshard {

/// Runs `work` and returns the message of the exception that it throws, or nullopt if it succeeds.
/// The message omits PyTorch's backtrace, so that it is short enough to send to other ranks.
inline std::optional<std::string> failure_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  }
  return std::nullopt;
}

}  // namespace zeroshard
