#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace zeroshard {

/// Divides tensors among turns, so that no rank holds many of them whole at a time.
class Turns {
 public:
  /// A rank takes tensors into a turn until it has this many elements.
  static constexpr int64_t kUsualElements = int64_t{1} << 25;

  explicit Turns(int ranks, int64_t most_elements = kUsualElements)
      : places_(ranks), most_elements_(most_elements) {}

  void add(size_t index, int rank, int64_t numel) {
    Place& place = places_[rank];
    if (place.elements >= most_elements_) place = {place.turn + 1, 0};
    place.elements += numel;
    if (place.turn == all_.size()) all_.emplace_back();
    all_[place.turn].push_back(index);
  }
  /// The indices in each turn.
  const std::vector<std::vector<size_t>>& all() const { return all_; }

 private:
  struct Place {
    size_t turn = 0;
    int64_t elements = 0;
  };

  std::vector<Place> places_;
  int64_t most_elements_;
  std::vector<std::vector<size_t>> all_;
};

}  // namespace zeroshard
