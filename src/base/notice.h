#pragma once

#include <iostream>

#include "base/fail.h"

namespace zeroshard {

/// Prints one line for the user on standard error. Everything that the library prints goes through
/// here. The line is written at once, so that the lines of several threads do not mix.
template <typename... Parts>
void print_notice(const Parts&... parts) {
  std::cerr << text("zeroshard: ", parts..., '\n');
}

}  // namespace zeroshard
