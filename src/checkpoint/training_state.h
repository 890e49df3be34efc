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

/// The manifest's "training" object.
json::object describe_training(const Engine::State& state);

/// Checks a "training" object, and returns the action that restores it.
std::function<void()> prepare_training(Engine::State& state, const json::object& saved,
                                       const std::string& origin);

}  // namespace zeroshard
