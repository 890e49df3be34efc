#pragma once

#include <optional>

#include <ATen/core/Tensor.h>

#include "base/ranges.h"
#include "token_file.h"

namespace zeroshard::cli {

/// The files that `zeroshard train` reads. A list of masks is empty, or has one for each file.
struct DataFlags {
  std::vector<std::string> files;
  std::vector<std::string> masks;
  std::vector<std::string> validation_files;
  std::vector<std::string> validation_masks;
  double validation_fraction = 0.05;
  int64_t validation_sequences = 64;
};

/// Sequences as the model takes them. A target is -100 where a mask leaves its token out.
struct Batch {
  at::Tensor tokens;
  at::Tensor targets;
};

/// Cuts files of tokens into sequences for training and for validation. No sequence spans two
/// files.
class Corpus {
 public:
  /// Opens the files, and checks their formats.
  explicit Corpus(const DataFlags& flags);
  /// Call this once, before the methods below. Without validation files, the end of each file is
  /// held out.
  void divide(int64_t length, int64_t vocabulary);

  /// The training sequences with these numbers. A sequence depends only on its number and the seed,
  /// so the batches are the same at any world size.
  Batch training(Range numbers, uint64_t seed) const;
  int64_t validation_count() const { return std::ssize(validation_); }
  Batch validation(Range numbers) const;

  /// The first file that is raw text, if there is one.
  std::optional<std::string> text_file() const;
  int64_t training_tokens() const;
  /// Identifies the training files and their masks.
  std::string fingerprint() const;

 private:
  struct Source {
    explicit Source(const std::string& path) : name(path), tokens(path) {}

    std::string name;
    TokenFile tokens;
    std::optional<TokenFile> mask;
    int64_t held_out_from = 0;
  };
  struct Place {
    const Source* source;
    int64_t first;
  };

  void open(const std::vector<std::string>& files, const std::vector<std::string>& masks,
            const char* flag);
  void choose_validation();
  Batch read(std::span<const Place> places) const;
  std::span<const Source> training_sources() const {
    return std::span(sources_).first(flags_.files.size());
  }

  DataFlags flags_;
  std::vector<Source> sources_;  // The training files, and then the validation files.
  int64_t length_ = 0;
  int64_t vocabulary_ = 0;
  std::vector<Place> validation_;
};

}  // namespace zeroshard::cli
