#include "model/direct_access.h"

#include <zeroshard/parameters.h>

#include "comm/schedule.h"
#include "dispatch/scope.h"
#include "parameter/guarded_region.h"
#include "parameter/held_weights.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

/// The parameters among `tensors` that are not open, each once.
std::vector<ParameterPtr> closed_among(const std::vector<at::Tensor>& tensors) {
  std::vector<ParameterPtr> closed;
  for (const at::Tensor& tensor : tensors) {
    const DataAccess access = prepare_access(tensor);
    ShardedParameter* parameter = ShardedParameter::of(tensor);
    if (parameter != nullptr && parameter->storage().adapter() != nullptr) {
      fail("compiled code, an autograd Function or a kernel is given ", parameter->label(),
           ", and would leave out its adapter. Leave that layer out of add_lora's targets, or use "
           "PEFT's adapters.");
    }
    if (access == DataAccess::kSharded &&
        std::ranges::count(closed, parameter, &ParameterPtr::get) == 0)
      closed.push_back(parameter->share());
  }
  return closed;
}

}  // namespace

DataAccess prepare_access(const at::Tensor& tensor) {
  ManagedStorage* storage = ManagedStorage::of(tensor);
  if (storage == nullptr) return DataAccess::kOrdinary;
  if (storage->kind() == ManagedStorage::Kind::kGradientMarker) return DataAccess::kGradient;
  recognize_parameter(tensor, *storage);
  storage->materialize_if_deferred();
  const ShardedParameter* parameter = storage->parameter();
  if (parameter == nullptr) return DataAccess::kOrdinary;
  return parameter->is_open() ? DataAccess::kGathered : DataAccess::kSharded;
}

struct OneOperation::Impl {
  UnshardGuard unsharded;
};

OneOperation::OneOperation(const std::vector<at::Tensor>& tensors)
    : impl_(std::make_unique<Impl>(UnshardGuard::for_operation(closed_among(tensors)))) {}

OneOperation::~OneOperation() = default;

struct HoldWeights::Impl {
  std::vector<ParameterPtr> parameters;
  GuardedRegionStart region;
  UnshardGuard unsharded = UnshardGuard::for_operation(parameters);
};

HoldWeights::HoldWeights(ModuleRef module) : HoldWeights(module.get().parameters()) {}

HoldWeights::HoldWeights(const std::vector<at::Tensor>& tensors)
    : impl_(std::make_unique<Impl>(closed_among(tensors))) {}

HoldWeights::~HoldWeights() { impl_->region.end(impl_->parameters); }

KeepWeights::KeepWeights() {
  const std::scoped_lock lock(Schedule::get().mutex());
  HeldWeights::get().begin_keeping();
}

KeepWeights::~KeepWeights() noexcept(false) {
  const std::scoped_lock lock(Schedule::get().mutex());
  if (HeldWeights::get().end_keeping() && std::uncaught_exceptions() == exceptions_)
    Schedule::get().rest("end generation");
}

}  // namespace zeroshard
