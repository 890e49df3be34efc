#include <zeroshard/zero_init.h>

#include "base/fail.h"
#include "config/settings.h"
#include "dispatch/scope.h"

namespace zeroshard {
namespace {

ShardingSpec home_for(const Settings& settings, const InitOptions& options) {
  const ShardingSpec* outer = Scope::enclosing();
  ShardingSpec home = outer != nullptr ? *outer : ShardingSpec{};
  Mesh::Impl& mesh = options.mesh       ? options.mesh->impl()
                     : outer != nullptr ? outer->groups->mesh
                                        : Mesh().impl();
  std::optional<int> shard_size = settings.shard_size;
  if (!shard_size && outer != nullptr && &outer->groups->mesh == &mesh) {
    shard_size = outer->groups->shard.size();
  }
  home.groups = &mesh.groups(
      options.device || outer == nullptr ? resolve_device(options.device) : outer->groups->device(),
      shard_size);
  home.offloaded = settings.offload_parameters.value_or(home.offloaded);
  if (options.dtype) {
    if (!at::isFloatingType(*options.dtype) || at::elementSize(*options.dtype) < 2) {
      fail("ZeroInit cannot build ", *options.dtype, " parameters. Use fp32, bf16, fp16 or fp64.");
    }
    home.dtype = options.dtype;
    home.keeps_dtype = true;
  } else if (const auto stated = settings.precision()) {
    // An inner config that departs from the outer one means it.
    const bool departs = outer != nullptr && outer->dtype.value_or(at::kFloat) != *stated;
    home.keeps_dtype = home.keeps_dtype || departs;
    if (departs || *stated != at::kFloat) home.dtype = stated;
  }
  return home;
}

}  // namespace

ZeroInit::ZeroInit(const Config& config, const InitOptions& options)
    : scope_(std::make_unique<Scope>(home_for(config.settings(), options))) {}

ZeroInit::ZeroInit(const InitOptions& options)
    : scope_(std::make_unique<Scope>(home_for(Settings{}, options))) {}

ZeroInit::~ZeroInit() = default;

Mesh ZeroInit::current_mesh() {
  const ShardingSpec* home = Scope::current();
  return home != nullptr ? home->groups->mesh.handle() : Mesh::solo();
}

ZeroInit::Pause::Pause() : scope_(std::make_unique<Scope>(std::nullopt)) {}

ZeroInit::Pause::~Pause() = default;

}  // namespace zeroshard
