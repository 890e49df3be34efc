#include "model/placement.h"

#include "base/fail.h"
#include "device/swap_file.h"

namespace zeroshard {
namespace {

void choose_dtype(ShardingSpec& spec, const Placement& wanted, const ParameterRole& role) {
  if (wanted.dtype && !(wanted.respects_pins && spec.keeps_dtype)) spec.dtype = wanted.dtype;
  spec.keeps_dtype = spec.keeps_dtype || wanted.pins_dtype;
  if (role.parameter == nullptr) return;
  const at::ScalarType narrow = wanted.dtype.value_or(spec.dtype.value_or(at::kFloat));
  if (role.stays_fp32 || role.parameter->stays_fp32(narrow)) {
    spec.dtype = at::kFloat;
    spec.keeps_dtype = spec.keeps_dtype || wanted.respects_pins;
  }
  if (role.parameter->beside_statistics &&
      (wanted.statistics_dtype || at::isReducedFloatingType(narrow)))
    spec.dtype = wanted.statistics_dtype.value_or(at::kFloat);
}

void choose_sequences(SequenceSettings& present, const SequenceSettings& wanted) {
  if (wanted.parallel_size) present.parallel_size = wanted.parallel_size;
  if (wanted.tiled_loss) present.tiled_loss = wanted.tiled_loss;
  if (wanted.tiled_mlp) present.tiled_mlp = wanted.tiled_mlp;
  if (wanted.offload_activations) present.offload_activations = wanted.offload_activations;
}

}  // namespace

std::optional<int> stated_sequence_size(const Settings& settings, const std::optional<Mesh>& mesh) {
  const std::optional<int> stated = settings.sequences.parallel_size;
  if (!mesh || mesh->sequence_size() == 1) return stated;
  if (stated && stated != mesh->sequence_size()) {
    fail(settings.origin, ": \"sequence_parallel_size\" is ", *stated, ", but the mesh has ",
         mesh->sequence_size(), ". Change one of them.");
  }
  return mesh->sequence_size();
}

void check_experts(const std::string& stack, int64_t experts, int expert_size) {
  if (experts % expert_size == 0) return;
  fail("\"expert_parallel.autoep_size\" is ", expert_size, ", which does not divide the ", experts,
       " experts of ", stack, ". Choose a degree that does.");
}

Placement Placement::of_scope(const Settings& settings, const InitOptions& options,
                              const ShardingSpec* outer) {
  Mesh::Impl& mesh = options.mesh       ? options.mesh->impl()
                     : outer != nullptr ? outer->groups->mesh
                                        : Mesh().impl();
  std::optional<int> shard_size = settings.shard_size;
  if (!shard_size && outer != nullptr && &outer->groups->mesh == &mesh)
    shard_size = outer->groups->shard.size();
  const at::Device device =
      options.device || outer == nullptr ? resolve_device(options.device) : outer->groups->device();
  Placement wanted{.groups = &mesh.groups(device, shard_size),
                   .expert_size = settings.expert_size,
                   .sequences = settings.sequences,
                   .offloaded = settings.offload_parameters,
                   .quantize_frozen = settings.quantize_frozen,
                   .generation_bytes = settings.generation_bytes,
                   .has_8bit_moments = settings.optimizer.has_8bit_moments};
  std::optional<int>& sequence_size = wanted.sequences.parallel_size;
  sequence_size = stated_sequence_size(settings, options.mesh);
  // A nested scope on other ranks has no part in the outer one's parallelism.
  if (!sequence_size && outer != nullptr && &outer->groups->mesh != &mesh) sequence_size = 1;
  check_sequence_size(sequence_size.value_or(1), wanted.groups->data.size());
  if (!wanted.expert_size && outer != nullptr && outer->groups != wanted.groups)
    wanted.expert_size = 1;
  check_expert_size(wanted.expert_size.value_or(1), wanted.groups->shard.size());
  if (const auto& folder = settings.disk.weight_folder; folder && settings.offload_parameters)
    wanted.swap = SwapFile::in(*folder, settings.disk.window_bytes);
  if (!settings.master_weights) wanted.expects_masters = false;
  if (options.dtype) {
    if (!at::isFloatingType(*options.dtype) || at::elementSize(*options.dtype) < 2)
      fail("ZeroInit cannot build ", *options.dtype, " parameters. Use fp32, bf16, fp16 or fp64.");
    wanted.dtype = options.dtype;
    wanted.pins_dtype = true;
  } else if (const auto stated = settings.precision()) {
    // If a nested scope names another precision than the enclosing scope, pin that dtype, so that
    // the engine does not convert these parameters.
    wanted.pins_dtype = outer != nullptr && outer->dtype.value_or(at::kFloat) != *stated;
    if (wanted.pins_dtype || *stated != at::kFloat) wanted.dtype = stated;
  }
  return wanted;
}

Placement Placement::of_engine(const TrainingPlan& plan, ProcessGroups& groups,
                               std::shared_ptr<SwapFile> swap) {
  return {
      .groups = &groups,
      .reshards = plan.reshard_weights,
      .expert_size = plan.expert_size,
      .sequences = plan.sequences,
      .offloaded = plan.weight_tier != Tier::kDevice,
      .swap = std::move(swap),
      .dtype = plan.compute_dtype != at::kFloat ? std::optional(plan.compute_dtype) : std::nullopt,
      .respects_pins = true,
      .statistics_dtype = plan.buffer_dtype,
      .quantize_frozen = plan.quantize_frozen,
      .generation_bytes = plan.generation_bytes,
      .expects_masters = plan.master_weights,
      .has_8bit_moments = plan.optimizer.has_8bit_moments};
}

ShardingSpec place(ShardingSpec present, const Placement& wanted, const ParameterRole& role) {
  ShardingSpec spec = std::move(present);
  if (wanted.groups != nullptr) spec.groups = wanted.groups;
  spec.expert_size = wanted.expert_size.value_or(spec.expert_size);
  choose_sequences(spec.sequences, wanted.sequences);
  if (wanted.offloaded) {
    spec.offloaded = *wanted.offloaded;
    spec.swap = wanted.swap;
  }
  spec.quantize_frozen = wanted.quantize_frozen.value_or(spec.quantize_frozen);
  if (wanted.generation_bytes) spec.generation_bytes = wanted.generation_bytes;
  spec.expects_masters = wanted.expects_masters.value_or(spec.expects_masters);
  if (wanted.has_8bit_moments) spec.granule = kMomentBlock;
  choose_dtype(spec, wanted, role);
  if (role.parameter == nullptr) return spec;

  // A weight that is quantized or has an adapter cannot be persistent, because a pointer to it
  // would not show the values that operations see. Below stage 3, every rank keeps all of it as its
  // shard.
  const bool is_encoded = encoding_for(*role.parameter, spec).has_value();
  const bool is_hidden = is_encoded || role.parameter->adapter() != nullptr;
  // Experts that are divided among the ranks stay sharded at every stage.
  const bool is_divided = role.parameter->is_expert_stack && spec.expert_size > 1;
  if (is_divided)
    check_experts(role.parameter->names.front(), role.parameter->leaves.front().size(0),
                  spec.expert_size);
  if (is_hidden && !is_divided && !wanted.reshards)
    spec.groups = &spec.groups->mesh.groups(spec.groups->device(), 1);
  if (!role.is_persistent) return spec;
  if (!is_hidden && !is_divided && role.is_persistent()) {
    spec.offloaded = false;
    spec.swap = nullptr;
  }
  spec.has_frozen_master = role.keeps_given_values && spec.expects_masters && !is_encoded &&
                           at::isReducedFloatingType(spec.dtype.value_or(at::kFloat));
  return spec;
}

}  // namespace zeroshard
