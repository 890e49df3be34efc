#pragma once

// Whether a way of training fits in memory, and which one would.

#include "memory_model.h"

namespace zeroshard::cli {

/// The setting that the flags describe.
Setting setting_of(const SettingFlags& flags, const AutoValues& automatic, const Census& census,
                   int data_ranks, bool on_cpu);

/// What one rank may use, in bytes.
struct Memory {
  int64_t device = 0;
  int64_t host = INT64_MAX;  // For the state that is offloaded from a GPU.
};

struct Proposal {
  /// The setting as flags of `zeroshard train`.
  std::string flags;
  /// The same as a config, except for activation checkpointing, which has no key.
  json::object config;
  bool recomputes = false;
  Peak peak;
};

/// The fastest setting whose peak fits in `memory`. It differs from `present` only in the stage,
/// the offload, the micro-batch size and activation checkpointing, none of which changes what is
/// learned.
std::optional<Proposal> fastest_within(Memory memory, const SettingFlags& flags,
                                       const Setting& present, const Census& census);

/// The most tokens in a sequence with which `present` fits in `memory`.
/// 0 if none fits. The result is a multiple of 1,024 if it is at least that large.
int64_t longest_within(Memory memory, Setting present, const Census& census);

/// A sentence that names `fastest_within(memory, ...)`, or says what else to try.
std::string advice_for(Memory memory, const SettingFlags& flags, const Setting& present,
                       const Census& census);

/// Collective. The ranks of a host get equal parts of that host's memory.
Memory memory_of_rank();

}  // namespace zeroshard::cli
