#pragma once

// Whether a way of training fits in memory, and which one would.

#include "memory_model.h"

namespace zeroshard::cli {

/// The setting that the flags describe.
Setting setting_of(const SettingFlags& flags, const AutoValues& automatic, const Census& census,
                   int data_ranks, bool on_cpu);

struct Proposal {
  /// The setting as flags of `zeroshard train`.
  std::string flags;
  /// The same as a config, except for activation checkpointing, which has no key.
  json::object config;
  bool recomputes = false;
  Peak peak;
};

/// The fastest setting whose peak is at most `memory`. It differs from `present` only in the stage,
/// the offload, the micro-batch size and activation checkpointing, none of which changes what is
/// learned.
std::optional<Proposal> fastest_within(int64_t memory, const SettingFlags& flags,
                                       const Setting& present, const Census& census);

/// A sentence that names `fastest_within(memory, ...)`, or says what else to try.
std::string advice_for(int64_t memory, const SettingFlags& flags, const Setting& present,
                       const Census& census);

/// Collective. The memory of this rank's GPU, or this rank's part of its host's memory.
int64_t memory_of_rank();

}  // namespace zeroshard::cli
