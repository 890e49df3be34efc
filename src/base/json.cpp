#include "base/json.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include <boost/algorithm/string.hpp>

#include "base/fail.h"
#include "base/file.h"
#include "base/file_kinds.h"

namespace zeroshard {
namespace {

constexpr size_t kDeepest = 64;

int64_t line_at(std::string_view source, size_t position) {
  return 1 + std::ranges::count(source.substr(0, position), '\n');
}

json::value parse(std::string_view source, std::string_view origin, bool relaxed) {
  json::parse_options options;
  options.max_depth = kDeepest;
  options.numbers = json::number_precision::precise;
  options.allow_trailing_commas = relaxed;
  options.allow_infinity_and_nan = true;
  json::stream_parser parser({}, options);
  boost::system::error_code error;
  const size_t used = parser.write(source, error);
  if (!error) parser.finish(error);
  if (error == json::error::too_deep) {
    fail(origin, " nests deeper than the limit of ", kDeepest, " levels. Flatten it.");
  }
  if (error) {
    fail(origin, ", line ", line_at(source, used), ": not valid JSON (", error.message(),
         "). Check the commas, quotes and brackets there and on the line before.");
  }
  return parser.release();
}

/// Translates the subset of Hjson that DeepSpeed configs use into JSON. Line breaks are preserved,
/// so that parse errors report the line numbers of the original text.
class Normalizer {
 public:
  Normalizer(std::string_view source, std::string_view origin) : source_(source), origin_(origin) {}

  std::string run() && {
    while (position_ < source_.size()) {
      const std::string_view rest = source_.substr(position_);
      if (rest.starts_with('#') || rest.starts_with("//")) {
        take(rest.find('\n'));
      } else if (rest.starts_with("/*")) {
        const size_t end = rest.find("*/", 2);
        if (end == std::string_view::npos) refuse("this comment never ends. Close it with */.");
        out_.append(std::ranges::count(take(end + 2), '\n'), '\n');
      } else if (rest.starts_with('"') || rest.starts_with('\'')) {
        quoted(rest);
      } else if (kSeparators.find(rest.front()) == std::string_view::npos) {
        word(take(rest.find_first_of(kSeparators)));
      } else {
        punctuation(take(1).front());
      }
    }
    return std::move(out_);
  }

 private:
  static constexpr std::string_view kSeparators = "{}[]:, \t\r\n#/";

  [[noreturn]] void refuse(const std::string& why) const {
    fail(origin_, ", line ", line_at(source_, position_), ": ", why);
  }

  std::string_view take(size_t count) {
    const std::string_view taken = source_.substr(position_, count);
    position_ += taken.size();
    return taken;
  }

  void quoted(std::string_view rest) {
    size_t end = 1;
    while (end < rest.size() && rest[end] != rest.front()) end += rest[end] == '\\' ? 2 : 1;
    if (end >= rest.size()) refuse("this string never ends. Close its quotes.");
    last_string_ = take(end + 1).substr(1, end - 1);
    out_ += text('"', last_string_, '"');
  }

  void word(std::string_view word) {
    const std::string lower = boost::to_lower_copy(std::string(word));
    last_string_ = word;
    if (lower == "true" || lower == "false" || lower == "null") {
      out_ += lower;
    } else if (lower == "none") {
      out_ += "null";
    } else if (std::isalpha(static_cast<unsigned char>(word.front())) != 0 && word != "NaN" &&
               word != "Infinity") {
      out_ += text('"', word, '"');
    } else {
      out_ += word;
    }
  }

  void punctuation(char mark) {
    if (mark == '{' && keys_.size() <= kDeepest) keys_.emplace_back();
    if (mark == '}' && !keys_.empty()) keys_.pop_back();
    if (mark == ':' && !keys_.empty() && !keys_.back().insert(last_string_).second) {
      refuse(text("the key '", last_string_, "' is given twice. Remove one."));
    }
    out_ += mark;
  }

  std::string_view source_;
  std::string_view origin_;
  size_t position_ = 0;
  std::string out_;
  std::string_view last_string_;
  std::vector<std::set<std::string_view>> keys_;
};

void print(std::string& out, const json::value& value, const std::string& indent) {
  if (value.is_double() && std::isfinite(value.get_double())) {
    // Format doubles with `to_chars`, because Boost would write 0.1 as 1E-1.
    std::array<char, 32> digits{};
    std::to_chars(digits.begin(), digits.end(), value.get_double());
    const std::string_view number = digits.data();
    out += number;
    if (number.find_first_of(".e") == std::string_view::npos) out += ".0";
  } else if (value.is_object() && !value.get_object().empty()) {
    const char* separator = "{\n";
    for (const auto& [key, member] : value.get_object()) {
      out += text(std::exchange(separator, ",\n"), indent, "  ", json::serialize(key), ": ");
      print(out, member, indent + "  ");
    }
    out += text('\n', indent, '}');
  } else {
    out += compact_json(value);
  }
}

}  // namespace

json::value parse_json(std::string_view source, std::string_view origin) {
  return parse(source, origin, false);
}

json::object parse_relaxed_json(std::string_view source, std::string_view origin) {
  json::value value = parse(Normalizer(utf8_text(source, origin), origin).run(), origin, true);
  if (!value.is_object()) fail(origin, " must hold one JSON object, in braces.");
  return std::move(value.get_object());
}

json::object read_relaxed_json(const std::filesystem::path& path) {
  return parse_relaxed_json(read_file(path, int64_t{16} << 20), path.string());
}

std::string compact_json(const json::value& value) {
  json::serialize_options options;
  options.allow_infinity_and_nan = true;
  return json::serialize(value, options);
}

std::string pretty_json(const json::value& value) {
  std::string out;
  print(out, value, "");
  return out + '\n';
}

}  // namespace zeroshard
