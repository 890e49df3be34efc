#include "metrics.h"

#include <cmath>

#include "base/fail.h"

namespace zeroshard::cli {

Metrics::Metrics(const fs::path& folder, int64_t last_step) : path_(folder / "metrics.jsonl") {
  fs::create_directories(folder);
  std::string kept;
  std::ifstream earlier(path_);
  for (std::string line; std::getline(earlier, line);) {
    boost::system::error_code error;
    const json::value entry = json::parse(line, error);
    const json::value* step = entry.find_pointer("/step", error);
    if (step != nullptr && step->is_int64() && step->get_int64() <= last_step) kept += line + '\n';
  }
  replace_file(path_, kept);
  out_.open(path_, std::ios::app);
}

void Metrics::write(json::object entry) {
  for (auto& [key, value] : entry) {
    if (value.is_double() && !std::isfinite(value.get_double())) value = nullptr;
    if (key.ends_with("_bytes")) value = value.to_number<int64_t>();
  }
  if (!(out_ << entry << '\n' << std::flush))
    fail("cannot write ", path_, ". Check the disk's space.");
}

}  // namespace zeroshard::cli
