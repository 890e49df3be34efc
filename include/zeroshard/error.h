#pragma once

#include <stdexcept>

#include <zeroshard/export.h>

namespace zeroshard {

/// The exception that zeroshard throws. Its message names the file, key, parameter or rank
/// concerned, and says how to fix the problem.
class ZEROSHARD_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace zeroshard
