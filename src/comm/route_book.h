#pragma once

#include <map>
#include <optional>

#include "comm/group.h"
#include "comm/route.h"

namespace zeroshard {

/// What tells one kind of pass from another.
struct PassKind {
  bool is_backward = false;
  /// Whether the pass began because a rank came back to a weight, as in a loop over the model.
  bool repeats = false;
  int64_t variant = 0;  // The grad mode of a forward pass, or the models of a backward pass.
  TaskId first = 0;

  auto operator<=>(const PassKind&) const = default;
};

/// The route of each kind of pass. All ranks have the same book, because they change it together.
class RouteBook {
 public:
  /// What the ranks have found out about a pass that has ended.
  struct Report {
    int64_t longest_trace = 0;
    std::optional<int> straying_rank;  // The first rank whose trace the route does not cover.
  };

  /// Returns the route for a pass that begins. It is empty for a new kind of pass.
  Route& begin(const PassKind& kind);
  /// Collective, unless the route has suited the pass. `trace` is this rank's.
  void learn(const Report& report, std::span<const TaskId> trace, Group& ranks);
  void clear() { *this = {}; }

 private:
  std::map<PassKind, Route> routes_;
  std::optional<PassKind> present_;
  std::optional<PassKind> previous_;
};

/// A number whose maximum over the ranks names the first rank for which `holds` is true.
inline int64_t vote_if(bool holds, const Group& ranks) {
  return holds ? ranks.size() - ranks.rank() : 0;
}
inline std::optional<int> first_voter(int64_t maximum, const Group& ranks) {
  return maximum > 0 ? std::optional(ranks.size() - static_cast<int>(maximum)) : std::nullopt;
}

}  // namespace zeroshard
