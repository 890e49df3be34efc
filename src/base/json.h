#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include <boost/json.hpp>

namespace zeroshard {

namespace json = boost::json;

/// Parses JSON that a program wrote. Errors name `origin` and the line. Nesting is limited to 64.
json::value parse_json(std::string_view source, std::string_view origin);

/// Parses an object that a person wrote. Allows a BOM, comments, trailing commas, unquoted keys and
/// words, single quotes, and Python's True, False and None. A key given twice is an error.
json::object parse_relaxed_json(std::string_view source, std::string_view origin);

/// `parse_relaxed_json` on a file of at most 16 MiB.
json::object read_relaxed_json(const std::filesystem::path& path);

/// Serializes a value on one line. Like `pretty_json`, and like Python, it writes the numbers that
/// are not finite as Infinity and NaN, which `parse_json` reads back.
std::string compact_json(const json::value& value);

/// Serializes a value with indentation, for files that people read.
std::string pretty_json(const json::value& value);

}  // namespace zeroshard
