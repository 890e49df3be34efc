#include "config/keys.h"

#include <array>
#include <utility>

namespace zeroshard {
namespace {

// docs/configuration.md lists these keys, and a test checks that the list there matches this table.
constexpr auto kForeignKeys = std::to_array<ForeignKey>({
    {"dump_state"},
    {"memory_breakdown"},
    {"wandb"},
    {"comet"},
    {"csv_monitor"},
    {"comms_logger"},
    {"flops_profiler"},
    {"timers"},
    {"activation_checkpointing"},
    {"aio"},
    {"autotuning"},
    {"checkpoint"},
    {"compile"},
    {"dataloader_drop_last"},
    {"disable_allgather"},
    {"graph_harvesting"},
    {"gradient_predivide_factor"},
    {"prescale_gradients"},
    {"sparse_gradients"},
    {"use_node_local_storage"},
    {"zero_allow_untested_optimizer"},
    {"zero_force_ds_cpu_optimizer"},
    {"use_data_before_expert_parallel_"},
    {"seq_parallel_communication_data_type"},
    {"log_level"},
    {"bf16.immediate_grad_update"},
    {"bf16.check_grad_overflow"},
    {"optimizer.legacy_fusion"},
    {"optimizer.params.fused"},
    {"optimizer.params.foreach"},
    {"optimizer.params.set_grad_none"},
    {"zero_optimization.allgather_partitions"},
    {"zero_optimization.allgather_bucket_size"},
    {"zero_optimization.contiguous_gradients"},
    {"zero_optimization.reduce_scatter"},
    {"zero_optimization.use_multi_rank_bucket_allreduce"},
    {"zero_optimization.sub_group_size"},
    {"zero_optimization.round_robin_gradients"},
    {"zero_optimization.load_from_fp32_weights"},
    {"zero_optimization.elastic_checkpoint"},
    {"zero_optimization.ignore_unused_parameters"},
    {"zero_optimization.legacy_stage1"},
    {"zero_optimization.cpu_offload_use_pin_memory"},
    {"zero_optimization.memory_efficient_linear"},
    {"zero_optimization.pipeline_loading_checkpoint"},
    {"zero_optimization.override_module_apply"},
    {"zero_optimization.log_trace_cache_warnings"},
    {"zero_optimization.enable_sanity_checks"},
    {"zero_optimization.leaf_module"},
    {"zero_optimization.zero_hpz_partition_size"},
    {"zero_optimization.mics_hierarchical_params_gather"},
    {"zero_optimization.stage3_max_live_parameters"},
    {"zero_optimization.stage3_max_reuse_distance"},
    {"zero_optimization.stage3_gather_16bit_weights_on_model_save"},
    {"zero_optimization.stage3_module_granularity_threshold"},
    {"zero_optimization.stage3_use_all_reduce_for_fetch_params"},
    {"zero_optimization.stage3_allgather_sequential"},
    {"zero_optimization.offload_param.pin_memory"},
    {"zero_optimization.offload_param.nvme_path"},
    {"zero_optimization.offload_param.buffer_count"},
    {"zero_optimization.offload_param.buffer_size"},
    {"zero_optimization.offload_param.max_in_cpu"},
    {"zero_optimization.offload_optimizer.pin_memory"},
    {"zero_optimization.offload_optimizer.nvme_path"},
    {"zero_optimization.offload_optimizer.buffer_count"},
    {"zero_optimization.offload_optimizer.pipeline_read"},
    {"zero_optimization.offload_optimizer.pipeline_write"},
    {"zero_optimization.offload_optimizer.fast_init"},
    {"zero_optimization.offload_optimizer.ratio"},
    {"fp16.fp16_master_weights_and_grads", "false"},
    {"fp16.auto_cast", "false"},
    {"bf16.bf16_master_weights_and_grads", "false"},
    {"bf16.bf16_optimizer_states", "false"},
    {"optimizer.params.fp32_optimizer_states", "true"},
    {"optimizer.params.amsgrad", "false"},
    {"optimizer.params.maximize", "false"},
    {"optimizer.params.max_grad_norm", "0"},
    {"scheduler.params.last_batch_iteration", "-1"},
    {"amp", "false"},
    {"torch_autocast", "false"},
    {"curriculum_learning", "false"},
    {"data_efficiency", "false"},
    {"progressive_layer_drop", "false"},
    {"eigenvalue", "false"},
    {"elasticity", "false"},
    {"hybrid_engine", "false"},
    {"nebula", "false"},
    {"quantize_training", "false"},
    {"compression_training", "null"},
    {"sparse_attention", "null"},
    {"pipeline", "null"},
    {"tensor_parallel", "null"},
    {"weight_quantization", "null"},
    {"sequence_parallel_size", "1"},
    {"zero_optimization.zero_quantized_weights", "false"},
    {"zero_optimization.zero_quantized_nontrainable_weights", "false"},
    {"zero_optimization.zero_quantized_gradients", "false"},
    {"zero_optimization.zeropp_loco_param", "null"},
    {"zero_optimization.zenflow", "null"},
});

constexpr auto kOlderSpellings = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"bfloat16", "bf16"},
    {"zero_optimization.stage3_gather_fp16_weights_on_model_save",
     "zero_optimization.stage3_gather_16bit_weights_on_model_save"},
    {"zero_optimization.prefetch_bucket_size", "zero_optimization.stage3_prefetch_bucket_size"},
    {"zero_optimization.param_persistence_threshold",
     "zero_optimization.stage3_param_persistence_threshold"},
    {"zero_optimization.model_persistence_threshold",
     "zero_optimization.stage3_model_persistence_threshold"},
    {"zero_optimization.max_live_parameters", "zero_optimization.stage3_max_live_parameters"},
    {"zero_optimization.max_reuse_distance", "zero_optimization.stage3_max_reuse_distance"},
    {"zero_optimization.gather_16bit_weights_on_model_save",
     "zero_optimization.stage3_gather_16bit_weights_on_model_save"},
});

}  // namespace

std::span<const ForeignKey> foreign_keys() { return kForeignKeys; }

std::string_view canonical_key(std::string_view path) {
  for (const auto& [older, current] : kOlderSpellings) {
    if (path == older) return current;
  }
  return path;
}

}  // namespace zeroshard
