#pragma once

#include <stdexcept>

#include <zeroshard/export.h>

namespace zeroshard {

/// What zeroshard throws. The message names the file, key, parameter or rank, and the remedy.
class ZEROSHARD_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace zeroshard
