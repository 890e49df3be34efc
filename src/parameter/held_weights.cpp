#include "parameter/held_weights.h"

#include "comm/job.h"
#include "comm/schedule.h"
#include "device/capacity.h"

namespace zeroshard {
namespace {

int64_t budget_for(const ShardedParameter& parameter) {
  if (const auto stated = parameter.spec().generation_bytes) return *stated;
  const Capacity memory = capacity_of(parameter.device());
  // The ranks of one host share its memory.
  const int sharers = parameter.device().is_cpu() ? Job::get().ranks_on_host() : 1;
  const int64_t usual = default_generation_bytes(memory.total / sharers);
  // Tensor-parallel ranks must ask for the same gathers, whatever memory each has free.
  return parameter.groups().tensor.size() > 1 ? usual : std::min(usual, memory.free / sharers / 2);
}

}  // namespace

HeldWeights& HeldWeights::get() {
  static auto* const kHeld = new HeldWeights;
  return *kHeld;
}

bool HeldWeights::has(ShardedParameter& parameter) const {
  return parameter.residency() == ShardedParameter::Residency::kUnsharded &&
         (kept_.contains(&parameter) || std::ranges::count(latest_, &parameter) > 0);
}

void HeldWeights::begin_operation(Parameters operands) {
  for (ShardedParameter* earlier : std::exchange(latest_, {})) {
    if (std::ranges::count(operands, earlier, &ParameterPtr::get) > 0) {
      latest_.push_back(earlier);
    } else {
      reshard_if_unheld(*earlier);
    }
  }
}

void HeldWeights::add(ShardedParameter& parameter) {
  if (std::ranges::count(latest_, &parameter) == 0) latest_.push_back(&parameter);
  if (keeping_ == 0 || kept_.contains(&parameter)) return;
  has_gathered_ = has_gathered_ || parameter.groups().shard.size() > 1;
  if (!budget_) budget_ = budget_for(parameter);
  const auto bytes = static_cast<int64_t>(parameter.padded_unsharded().nbytes());
  if (kept_bytes_ + bytes > *budget_) return;
  kept_.emplace(&parameter, bytes);
  kept_bytes_ += bytes;
}

void HeldWeights::reshard_if_unheld(ShardedParameter& parameter) const {
  if (!parameter.is_unsharded_everywhere() && !has(parameter)) parameter.reshard();
}

void HeldWeights::forget(ShardedParameter& parameter) {
  const std::scoped_lock lock(Schedule::get().mutex());
  std::erase(latest_, &parameter);
  if (const auto entry = kept_.extract(&parameter)) kept_bytes_ -= entry.mapped();
}

bool HeldWeights::end_keeping() {
  if (--keeping_ > 0) return false;
  release_latest();
  for (const auto& [parameter, bytes] : std::exchange(kept_, {})) {
    reshard_if_unheld(*parameter);
    parameter->groups().pool->trim();
  }
  kept_bytes_ = 0;
  budget_.reset();
  return std::exchange(has_gathered_, false);
}

}  // namespace zeroshard
