#include "comm/environment.h"

#include <charconv>
#include <cstdlib>

#include <boost/algorithm/string/predicate.hpp>

#include "base/fail.h"

namespace zeroshard {
namespace {

constexpr int kMostRanks = 1 << 20;

std::string required(const char* name) {
  if (auto value = variable(name)) return *value;
  fail("the environment describes a job of several ranks but does not set ", name,
       ". Set it, or start the program with `zeroshard launch` or `torchrun --no-python`.");
}

template <typename Number>
Number number(const char* name, Number least, Number most, std::optional<Number> fallback = {}) {
  if (fallback && !variable(name)) return *fallback;
  const std::string digits = required(name);
  Number value{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || *end != '\0' || !(value >= least && value <= most)) {
    fail(name, " is '", digits, "'. Set it to a number from ", least, " to ", most, ".");
  }
  return value;
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

Environment Environment::read() {
  Environment found;
  found.timeout = std::chrono::milliseconds(
      static_cast<int64_t>(1000 * number<double>("ZEROSHARD_TIMEOUT", 1, 1e6, 600)));
  if (!variable("WORLD_SIZE") && !variable("RANK")) return found;

  found.size = number("WORLD_SIZE", 1, kMostRanks);
  found.rank = number("RANK", 0, found.size - 1);
  found.local_size = number<int>("LOCAL_WORLD_SIZE", 1, found.size, found.size);
  found.local_rank = number<int>("LOCAL_RANK", 0, found.size - 1, found.rank);
  if (found.size == 1) return found;

  found.master_address = required("MASTER_ADDR");
  found.master_port = number("MASTER_PORT", 1, UINT16_MAX);
  found.launcher_hosts_store =
      boost::iequals(variable("TORCHELASTIC_USE_AGENT_STORE").value_or(""), "true");
  found.restart = number<int>("TORCHELASTIC_RESTART_COUNT", 0, INT32_MAX, 0);
  return found;
}

}  // namespace zeroshard
