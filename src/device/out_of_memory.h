#pragma once

#include <new>
#include <string_view>

#include <c10/util/Exception.h>

namespace zeroshard {

/// Whether an allocation has failed. Only a GPU's allocator has an exception type for that.
inline bool is_out_of_memory(const std::exception& error) {
  const std::string_view message = error.what();
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         message.find("can't allocate memory") != std::string_view::npos ||
         message.find("out of host memory") != std::string_view::npos;
}

}  // namespace zeroshard
