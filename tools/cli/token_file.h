#pragma once

#include <memory>
#include <vector>

#include "base/file.h"

namespace zeroshard::cli {

/// A memory-mapped sequence of tokens. A `.npy` file holds a vector of integers, and a `.bin` file
/// holds uint16 values, or has the header of llm.c. Any other file is text, and each byte is a
/// token, except that a byte order mark is dropped and CRLF becomes a line feed.
class TokenFile {
 public:
  explicit TokenFile(const fs::path& path);

  bool is_text() const { return is_text_; }
  int64_t size() const { return std::ssize(bytes_) / width_; }
  /// Throws if a token is outside the vocabulary.
  void read(int64_t first, std::span<int64_t> out, int64_t vocabulary) const;
  int64_t at(int64_t index) const;
  /// A hash of a sample of the tokens, which does not depend on the file's format.
  std::string fingerprint() const;

 private:
  void open_bin();
  void open_npy();
  void open_text();

  fs::path path_;
  std::shared_ptr<const char> mapped_;
  std::string rewritten_;
  std::string_view bytes_;
  int64_t width_ = 1;
  bool is_signed_ = false;
  bool is_text_ = false;
};

}  // namespace zeroshard::cli
