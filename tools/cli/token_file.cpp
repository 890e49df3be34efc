#include "token_file.h"

#include <cstring>
#include <regex>

#include <boost/algorithm/string.hpp>

#include "base/file_kinds.h"

namespace zeroshard::cli {

TokenFile::TokenFile(const fs::path& path) : path_(path) {
  const File file = File::open(path);
  const int64_t size = file.size();
  mapped_ = file.map(0, size);
  bytes_ = {mapped_.get(), static_cast<size_t>(size)};
  const std::string suffix = boost::to_lower_copy(path.extension().string());
  refuse_lfs_pointer(bytes_, path.string());
  if (suffix == ".npy" || bytes_.starts_with("\x93NUMPY")) {
    open_npy();
  } else if (suffix == ".bin") {
    width_ = sizeof(uint16_t);
    if (size % width_ != 0)
      fail(path, " has an odd number of bytes, so it is not uint16 tokens. Copy it again.");
  } else {
    open_text();
  }
}

void TokenFile::open_npy() {
  constexpr size_t kLongestHeader = 4096;
  const size_t end = bytes_.substr(0, kLongestHeader).find('\n', 10);
  const std::string header(bytes_.substr(0, end == std::string_view::npos ? 0 : end));
  std::smatch type;
  std::smatch shape;
  if (!header.starts_with("\x93NUMPY") ||
      !std::regex_search(header, type, std::regex("'descr': *'[<|]([iu])([1248])'")) ||
      !std::regex_search(header, shape, std::regex(R"('shape': *\((\d{1,15}),\))"))) {
    fail(path_,
         " is not a NumPy vector of little-endian integers. Save the tokens as one, of one "
         "dimension.");
  }
  is_signed_ = type[1] == "i";
  width_ = std::stoi(type[2]);
  bytes_.remove_prefix(end + 1);
  if (std::ssize(bytes_) != std::stoll(shape[1]) * width_) {
    fail(path_, " should hold ", shape[1], " tokens but has room for ", size(),
         ": it is truncated or damaged. Copy it again.");
  }
}

void TokenFile::open_text() {
  is_text_ = true;
  bytes_ = utf8_text(bytes_, path_.string());
  // Only the start is examined, so that a large file with plain line feeds is never read whole.
  const std::string_view start = bytes_.substr(0, 1 << 20);
  if (start.find('\0') != std::string_view::npos) {
    fail(path_,
         " has zero bytes, so it is not UTF-8 text. Name a file of uint16 tokens .bin, or save the "
         "text as UTF-8.");
  }
  if (start.find("\r\n") == std::string_view::npos) return;
  boost::replace_all_copy(std::back_inserter(rewritten_), bytes_, "\r\n", "\n");
  bytes_ = rewritten_;
}

void TokenFile::read(int64_t first, std::span<int64_t> out, int64_t vocabulary) const {
  for (int64_t& token : out) {
    const char* start = &bytes_[first * width_];
    token = is_signed_ && static_cast<int8_t>(start[width_ - 1]) < 0 ? -1 : 0;
    std::memcpy(&token, start, width_);
    if (token < 0 || token >= vocabulary) {
      fail(path_, ": token ", first, " is ", token, ", outside the model's vocabulary of ",
           vocabulary, ". Make the file with this model's tokenizer.");
    }
    ++first;
  }
}

}  // namespace zeroshard::cli
