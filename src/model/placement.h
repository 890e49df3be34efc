#pragma once

// The one rule for how a parameter is kept. A scope applies it to tensors that are yet to be made,
// and an engine to the parameters of its model. A new mesh axis needs a member in Placement, and
// its choice of groups in `place`.

#include <zeroshard/zero_init.h>

#include "model/model_parameter.h"

namespace zeroshard {

/// What a scope or an engine asks for. An empty member leaves the present spec as it is.
struct Placement {
  /// Collective, if it connects the groups. What the config and the options do not state comes from
  /// the `outer` scope, if there is one.
  static Placement of_scope(const Settings& settings, const InitOptions& options,
                            const ShardingSpec* outer);
  /// `swap` is the file for shards on disk.
  static Placement of_engine(const TrainingPlan& plan, ProcessGroups& groups,
                             std::shared_ptr<SwapFile> swap);

  ProcessGroups* groups = nullptr;
  /// False below stage 3, where a parameter must be usable without communication.
  bool reshards = true;
  std::optional<int> expert_size;
  SequenceSettings sequences;
  std::optional<bool> offloaded;
  std::shared_ptr<SwapFile> swap;
  std::optional<at::ScalarType> dtype;
  /// Whether `dtype` replaces even a pinned one, and is pinned in turn.
  bool pins_dtype = false;
  /// Whether `dtype` is an engine's precision, which leaves a pinned dtype alone.
  bool respects_pins = false;
  std::optional<at::ScalarType> statistics_dtype;
  std::optional<Quantization> quantize_frozen;
  std::optional<int64_t> generation_bytes;
  std::optional<bool> expects_masters;
  bool has_8bit_moments = false;
};

/// What is known of the parameter to be placed. A scope knows nothing.
struct ParameterRole {
  const ModelParameter* parameter = nullptr;
  bool stays_fp32 = false;  // Whether the program has pinned it.
  /// Whether its fp32 values must survive although it is not trained.
  bool keeps_given_values = false;
  /// Asked at most once: whether the parameter stays whole on the device.
  std::function<bool()> is_persistent;
};

/// Throws unless the expert-parallel degree divides the number of experts in a stack.
void check_experts(const std::string& stack, int64_t experts, int expert_size);

/// The sequence-parallel degree that the config or the program's mesh states. They may not differ.
std::optional<int> stated_sequence_size(const Settings& settings, const std::optional<Mesh>& mesh);

/// Returns the spec of a parameter that has the spec `present` now.
ShardingSpec place(ShardingSpec present, const Placement& wanted, const ParameterRole& role = {});

}  // namespace zeroshard
