#include "corpus.h"

#include <ATen/ops/empty.h>

#include "base/fail.h"
#include "base/hash.h"

namespace zeroshard::cli {

Corpus::Corpus(const DataFlags& flags) : flags_(flags) {
  // A TokenFile may point into itself, and so must not be moved.
  sources_.reserve(flags.files.size() + flags.validation_files.size());
  open(flags.files, flags.masks, "--mask");
  open(flags.validation_files, flags.validation_masks, "--val-mask");
}

void Corpus::open(const std::vector<std::string>& files, const std::vector<std::string>& masks,
                  const char* flag) {
  if (!masks.empty() && masks.size() != files.size())
    fail("there are ", masks.size(), " masks for ", files.size(), " files. Give one ", flag,
         " for each.");
  for (size_t i = 0; i < files.size(); ++i) {
    Source& source = sources_.emplace_back(files[i]);
    if (masks.empty()) continue;
    const TokenFile& mask = source.mask.emplace(masks[i]);
    if (mask.is_text() || mask.size() != source.tokens.size()) {
      fail(masks[i], " is no mask for ", files[i],
           ". Give a .npy file with a 0 or a 1 for each of its ", source.tokens.size(), " tokens.");
    }
  }
}

void Corpus::divide(int64_t length, int64_t vocabulary) {
  length_ = length;
  vocabulary_ = vocabulary;
  const double fraction = flags_.validation_files.empty() ? flags_.validation_fraction : 0;
  for (size_t i = 0; i < sources_.size(); ++i) {
    Source& source = sources_[i];
    const auto held_out =
        static_cast<int64_t>(static_cast<double>(source.tokens.size()) * fraction);
    const int64_t usable = source.tokens.size() - (held_out > length ? held_out : 0);
    const bool trains = i < flags_.files.size();
    if (usable <= length) {
      fail(source.name, " has ", usable, " tokens to ", trains ? "train" : "validate",
           " on, and one sequence needs ", length + 1, ". Use more data or a lower --seq-len.");
    }
    source.held_out_from = trains ? usable : 0;
    int64_t first_target = 1;
    while (source.mask && first_target < usable && source.mask->at(first_target) == 0)
      ++first_target;
    if (first_target == usable)
      fail("the mask of ", source.name,
           " leaves out every token. Mark the tokens to learn with 1.");
  }
  choose_validation();
  // A bad token among these would otherwise end the run after its last step.
  for (const Place& place : validation_) read({&place, 1});
}

/// Takes consecutive sequences from the held-out part of each file in turn.
void Corpus::choose_validation() {
  for (int64_t offset = 0, earlier = -1; earlier < validation_count(); offset += length_) {
    earlier = validation_count();
    for (const Source& source : sources_) {
      const int64_t first = source.held_out_from + offset;
      if (first + length_ < source.tokens.size() &&
          validation_count() < flags_.validation_sequences)
        validation_.push_back({&source, first});
    }
  }
}

Batch Corpus::read(std::span<const Place> places) const {
  const at::Tensor tokens = at::empty({std::ssize(places), length_ + 1}, at::kLong);
  const at::Tensor targets = at::empty({std::ssize(places), length_}, at::kLong);
  auto* row = tokens.data_ptr<int64_t>();
  auto* target = targets.data_ptr<int64_t>();
  for (const auto& [source, first] : places) {
    source->tokens.read(first, {row, static_cast<size_t>(length_ + 1)}, vocabulary_);
    for (int64_t i = 1; i <= length_; ++i)
      *target++ = source->mask && source->mask->at(first + i) == 0 ? -100 : row[i];
    row += length_ + 1;
  }
  return {tokens.slice(1, 0, -1), targets};
}

Batch Corpus::training(Range numbers, uint64_t seed) const {
  const int64_t starts = training_tokens() - length_ * std::ssize(flags_.files);
  std::vector<Place> places;
  for (int64_t number = numbers.begin; number < numbers.end; ++number) {
    Place place{sources_.data(), static_cast<int64_t>(hash_bytes(text(number), seed) % starts)};
    for (; place.first >= place.source->held_out_from - length_; ++place.source)
      place.first -= place.source->held_out_from - length_;
    places.push_back(place);
  }
  return read(places);
}

Batch Corpus::validation(Range numbers) const {
  return read(std::span(validation_).subspan(numbers.begin, numbers.size()));
}

std::optional<std::string> Corpus::text_file() const {
  for (const Source& source : sources_) {
    if (source.tokens.is_text()) return source.name;
  }
  return std::nullopt;
}

int64_t Corpus::training_tokens() const {
  int64_t total = 0;
  for (const Source& source : training_sources()) total += source.held_out_from;
  return total;
}

std::string Corpus::fingerprint() const {
  std::vector<std::string> parts;
  for (const Source& source : training_sources()) {
    parts.push_back(source.tokens.fingerprint());
    if (source.mask) parts.push_back(source.mask->fingerprint());
  }
  return parts.size() == 1 ? parts.front() : text(std::hex, hash_bytes(listing(parts, SIZE_MAX)));
}

}  // namespace zeroshard::cli
