#pragma once

#include "base/json.h"
#include "engine/state.h"

namespace zeroshard {

/// The names that PyTorch's distributed checkpoints give to optimizer state.
inline std::string optimizer_prefix(const std::string& parameter) {
  return "optim.state." + parameter + ".";
}

inline constexpr const char* kHostRandomKey = "random.cpu";
inline constexpr const char* kDeviceRandomKey = "random.cuda";
inline constexpr const char* kOwnBufferPrefix = "buffer.";

/// How the ranks divide the reading and writing of a parameter. Replicas share the work too.
inline Partition file_partition(const Page& page) {
  return Partition::of(page.shape, page.home.topology->all.size());
}

/// This rank's part of that work, counted from the start of its shard.
inline Range file_range_in_shard(const Page& page) {
  const Range range = file_partition(page).range(page.home.topology->all.rank());
  return {range.begin - page.range().begin, range.end - page.range().begin};
}

/// The manifest's "training" object.
json::object describe_training(const Engine::State& state);

/// Checks a "training" object, and returns the action that restores it.
std::function<void()> prepare_training(Engine::State& state, const json::object& saved,
                                       const std::string& origin);

}  // namespace zeroshard
