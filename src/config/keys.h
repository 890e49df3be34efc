#pragma once

#include <span>
#include <string_view>

namespace zeroshard {

/// A DeepSpeed config key that zeroshard recognizes but does not implement.
struct ForeignKey {
  std::string_view path;
  /// If empty, the key only affects speed or logging, and any value is ignored. Otherwise the key
  /// would change the results of training, and this is the JSON value that turns the feature off,
  /// or a list of such values. Other values are errors, except null and "auto". For a section, the
  /// value refers to the section's `enabled` key. If keys inside the section are listed too, a
  /// section that is not off is judged by those.
  std::string_view harmless;
};

std::span<const ForeignKey> foreign_keys();

/// Returns the current spelling of a dotted path for which DeepSpeed also accepts another spelling.
/// Any other path is returned unchanged.
std::string_view canonical_key(std::string_view path);

}  // namespace zeroshard
