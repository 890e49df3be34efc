#pragma once

// JSON allows integers of any size, but the parser would round those that pass 64 bits. So they
// are wrapped in an object, as in {"zeroshard.integer": "18446744073709551616"}.

#include <optional>

#include "base/json.h"

namespace zeroshard {

/// Both take and return valid JSON text.
std::string wrap_long_integers(std::string_view source);
std::string unwrap_long_integers(std::string source);

/// The sign and digits, if `value` is a wrapped integer.
std::optional<std::string> long_integer_in(const json::value& value);

}  // namespace zeroshard
