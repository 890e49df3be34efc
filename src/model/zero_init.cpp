#include "model/zero_init.h"

#include "dispatch/scope.h"
#include "model/placement.h"

namespace zeroshard {

ShardingSpec scope_spec(const Settings& settings, const InitOptions& options) {
  const ShardingSpec* outer = Scope::enclosing();
  return place(outer != nullptr ? *outer : ShardingSpec{},
               Placement::of_scope(settings, options, outer));
}

ZeroInit::ZeroInit(const Config& config, const InitOptions& options)
    : scope_(std::make_unique<Scope>(scope_spec(config.settings(), options))) {}

ZeroInit::ZeroInit(const InitOptions& options)
    : scope_(std::make_unique<Scope>(scope_spec(Settings{}, options))) {}

ZeroInit::~ZeroInit() = default;

Mesh ZeroInit::current_mesh() {
  const ShardingSpec* spec = Scope::current();
  return spec != nullptr ? spec->groups->mesh.handle(spec->sequences.parallel_size.value_or(1))
                         : Mesh::solo();
}

ZeroInit::Pause::Pause() : scope_(std::make_unique<Scope>(std::nullopt)) {}

ZeroInit::Pause::~Pause() = default;

}  // namespace zeroshard
