#include "token_file.h"

#include <array>
#include <cstring>
#include <regex>

#include <boost/algorithm/string.hpp>

#include "base/file_kinds.h"
#include "base/hash.h"

namespace zeroshard::cli {

TokenFile::TokenFile(const fs::path& path) : path_(path) {
  const File file = File::open(path);
  const int64_t size = file.size();
  mapped_ = file.map(0, size);
  bytes_ = {mapped_.get(), static_cast<size_t>(size)};
  const std::string suffix = boost::to_lower_copy(path.extension().string());
  refuse_lfs_pointer(bytes_, path.string());
  if (bytes_.starts_with("PK\x03\x04"))
    fail(path,
         " is a zip file, as torch.save and numpy.savez write. Save the tokens with numpy.save.");
  if (suffix == ".npy" || bytes_.starts_with("\x93NUMPY")) {
    open_npy();
  } else if (suffix == ".bin") {
    open_bin();
  } else {
    open_text();
  }
}

void TokenFile::open_bin() {
  // llm.c's header is 256 integers. The first names the format, and the third is the number of
  // tokens.
  constexpr size_t kHeaderBytes = 1024;
  constexpr int32_t kWith16Bits = 20240520;
  constexpr int32_t kWith32Bits = 20240801;
  std::array<int32_t, 3> header{};
  bytes_.copy(reinterpret_cast<char*>(header.data()), sizeof header);
  width_ = header[0] == kWith32Bits ? sizeof(uint32_t) : sizeof(uint16_t);
  if (header[0] == kWith16Bits || header[0] == kWith32Bits) {
    bytes_.remove_prefix(std::min(kHeaderBytes, bytes_.size()));
    if (std::ssize(bytes_) == header[2] * width_) return;
    fail(path_, " should hold ", header[2], " tokens but has room for ", size(),
         ": it is truncated or damaged. Copy it again.");
  }
  if (std::ssize(bytes_) % width_ != 0)
    fail(path_, " has an odd number of bytes, so it is not uint16 tokens. Copy it again.");

  // No vocabulary has 2^20 tokens, so the upper half of a wider token is tiny. In real uint16
  // tokens, odd and even positions look alike.
  constexpr int64_t kSample = 1 << 16;
  std::array<int64_t, 2> largest{};
  for (int64_t i = 0; i < std::min(size(), kSample); ++i)
    largest.at(i % 2) = std::max(largest.at(i % 2), at(i));
  if (size() % 2 == 0 && largest[1] < 16 && largest[0] > 8 * largest[1]) {
    fail(path_,
         " seems to hold tokens of 32 or 64 bits, and a .bin file without a header is read as "
         "uint16. Save the tokens with numpy.save, which records their type.");
  }
}

void TokenFile::open_npy() {
  constexpr size_t kLongestHeader = 4096;
  const size_t end = bytes_.substr(0, kLongestHeader).find('\n', 10);
  const std::string header(bytes_.substr(0, end == std::string_view::npos ? 0 : end));
  std::smatch type;
  std::smatch shape;
  if (!header.starts_with("\x93NUMPY") ||
      !std::regex_search(header, type, std::regex("'descr': *'[<|]([iub])([1248])'")) ||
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

int64_t TokenFile::at(int64_t index) const {
  const char* start = &bytes_[index * width_];
  int64_t token = is_signed_ && static_cast<int8_t>(start[width_ - 1]) < 0 ? -1 : 0;
  std::memcpy(&token, start, width_);
  return token;
}

std::string TokenFile::fingerprint() const {
  constexpr int64_t kPlaces = 256;
  constexpr int64_t kTokensAtEach = 1024;
  uint64_t hash = 0;
  const int64_t stride = std::max(kTokensAtEach, size() / kPlaces);
  for (int64_t first = 0; first < size(); first += stride) {
    std::vector<int64_t> tokens;
    for (int64_t i = first; i < std::min(size(), first + kTokensAtEach); ++i)
      tokens.push_back(at(i));
    hash = hash_bytes(
        {reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(int64_t)}, hash);
  }
  return text(std::hex, hash);
}

void TokenFile::read(int64_t first, std::span<int64_t> out, int64_t vocabulary) const {
  for (int64_t& token : out) {
    token = at(first);
    if (token < 0 || token >= vocabulary) {
      fail(path_, ": token ", first, " is ", token, ", outside the model's vocabulary of ",
           vocabulary, ". Make the file with this model's tokenizer.");
    }
    ++first;
  }
}

}  // namespace zeroshard::cli
