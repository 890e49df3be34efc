#include "model/zero_init.h"

#include "base/fail.h"
#include "config/settings.h"
#include "device/swap_file.h"
#include "dispatch/scope.h"

namespace zeroshard {

ShardingSpec scope_spec(const Settings& settings, const InitOptions& options) {
  const ShardingSpec* outer = Scope::enclosing();
  ShardingSpec spec = outer != nullptr ? *outer : ShardingSpec{};
  Mesh::Impl& mesh = options.mesh       ? options.mesh->impl()
                     : outer != nullptr ? outer->groups->mesh
                                        : Mesh().impl();
  std::optional<int> shard_size = settings.shard_size;
  if (!shard_size && outer != nullptr && &outer->groups->mesh == &mesh) {
    shard_size = outer->groups->shard.size();
  }
  spec.groups = &mesh.groups(
      options.device || outer == nullptr ? resolve_device(options.device) : outer->groups->device(),
      shard_size);
  spec.offloaded = settings.offload_parameters.value_or(spec.offloaded);
  if (const auto& folder = settings.disk.weight_folder; settings.offload_parameters)
    spec.swap = folder ? SwapFile::in(*folder, settings.disk.window_bytes) : nullptr;
  spec.quantize_frozen = settings.quantize_frozen.value_or(spec.quantize_frozen);
  if (settings.optimizer.has_8bit_moments) spec.granule = kMomentBlock;
  spec.expects_masters = spec.expects_masters && settings.master_weights;
  if (options.dtype) {
    if (!at::isFloatingType(*options.dtype) || at::elementSize(*options.dtype) < 2) {
      fail("ZeroInit cannot build ", *options.dtype, " parameters. Use fp32, bf16, fp16 or fp64.");
    }
    spec.dtype = options.dtype;
    spec.keeps_dtype = true;
  } else if (const auto stated = settings.precision()) {
    // If a nested scope names another precision than the enclosing scope, pin that dtype, so that
    // the engine does not convert these parameters.
    const bool differs = outer != nullptr && outer->dtype.value_or(at::kFloat) != *stated;
    spec.keeps_dtype = spec.keeps_dtype || differs;
    if (differs || *stated != at::kFloat) spec.dtype = stated;
  }
  return spec;
}

ZeroInit::ZeroInit(const Config& config, const InitOptions& options)
    : scope_(std::make_unique<Scope>(scope_spec(config.settings(), options))) {}

ZeroInit::ZeroInit(const InitOptions& options)
    : scope_(std::make_unique<Scope>(scope_spec(Settings{}, options))) {}

ZeroInit::~ZeroInit() = default;

Mesh ZeroInit::current_mesh() {
  const ShardingSpec* spec = Scope::current();
  return spec != nullptr ? spec->groups->mesh.handle() : Mesh::solo();
}

ZeroInit::Pause::Pause() : scope_(std::make_unique<Scope>(std::nullopt)) {}

ZeroInit::Pause::~Pause() = default;

}  // namespace zeroshard
