#include <set>

#include <torch/csrc/autograd/graph_task.h>

#include <zeroshard/parameters.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "parameter/owner.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

/// The sharded parameters among `tensors`, each once.
std::vector<ParameterPtr> parameters_among(const std::vector<at::Tensor>& tensors) {
  std::vector<ParameterPtr> parameters;
  std::set<const ShardedParameter*> seen;
  for (const at::Tensor& tensor : tensors) {
    if (!info(tensor)) continue;
    ShardedParameter* parameter = ShardedParameter::of(tensor);
    if (seen.insert(parameter).second) parameters.push_back(parameter->share());
    if (&parameter->groups().all != &parameters.front()->groups().all) {
      fail(parameters.front()->label(), " and ", parameter->label(),
           " belong to different meshes or devices. "
           "Give each its own zs::GatheredParameters guard.");
    }
  }
  return parameters;
}

/// Copies each shard that is a part of its unsharded buffer, because a write under the guard
/// changes such a shard at once, and may have to be undone. The other entries are undefined.
std::vector<at::Tensor> copy_exposed_shards(Parameters parameters) {
  const PlainTensors plain;
  std::vector<at::Tensor> copies;
  for (const ParameterPtr& parameter : parameters) {
    const at::Tensor shard = parameter->shard();
    at::Tensor& copy = copies.emplace_back();
    if (shard.is_alias_of(parameter->padded_unsharded()))
      copy = allocate(shard.numel(), parameter->dtype(), at::kCPU).copy_(shard);
  }
  return copies;
}

}  // namespace

struct GatheredParameters::Impl {
  Impl(std::vector<ParameterPtr> guarded, std::optional<int> source_rank)
      : parameters(std::move(guarded)),
        source(source_rank),
        unsharded(UnshardGuard::for_region(parameters, Buffers::kOneOff)),
        shards_before(source ? copy_exposed_shards(parameters) : std::vector<at::Tensor>()) {
    for (const ParameterPtr& parameter : parameters) parameter->begin_guard(source.has_value());
  }

  /// Collective. Gives every rank the values that the rank `root` has written.
  void broadcast_writes(int root) const {
    const PlainTensors plain;
    for (const ParameterPtr& parameter : parameters) {
      const at::Tensor values = parameter->unsharded();
      const ProcessGroups& groups = parameter->groups();
      const bool is_split = parameter->spec().split.has_value();
      (is_split ? groups.data : groups.all)
          .broadcast(values, is_split ? groups.data_rank_of(root) : root,
                     text("take rank ", root, "'s ", parameter->label()))
          .wait();
      parameter->assign(slice(values, parameter->range()));
      if (ParameterOwner* owner = parameter->owner()) owner->after_guarded_write(*parameter);
    }
  }

  /// Collective. Restores the values from before the guard. A parameter that an enclosing writable
  /// guard also holds is skipped, because that guard keeps or undoes all writes when it ends.
  void undo_writes() const {
    const PlainTensors plain;
    std::vector<ParameterPtr> undone;
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i]->has_writable_guard()) continue;
      if (shards_before[i].defined()) parameters[i]->assign(shards_before[i]);
      undone.push_back(parameters[i]);
    }
    refresh_unsharded(undone);
  }

  /// Whether the values of `rank` are kept. Under tensor parallelism, each rank that takes the same
  /// batch as the source rank supplies its own slices.
  bool is_source(int rank) const {
    if (!source) return false;
    const ProcessGroups& groups = parameters.front()->groups();
    const bool has_slices = std::ranges::any_of(
        parameters, [](const ParameterPtr& each) { return each->spec().split.has_value(); });
    return has_slices ? groups.data_rank_of(rank) == groups.data_rank_of(*source) : rank == *source;
  }

  /// Tells each engine which of its parameters were guarded, and over which autograd nodes.
  /// Backward can then gather those parameters at the same point on every rank, whichever ones a
  /// rank used.
  void report_guarded_region() const {
    const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
    if (!at::GradMode::is_enabled() || in_backward) return;
    std::map<ParameterOwner*, std::shared_ptr<GuardedRegion>> by_owner;
    for (const ParameterPtr& parameter : parameters) {
      if (parameter->owner() == nullptr) continue;
      auto& region = by_owner[parameter->owner()];
      if (!region) {
        region = std::make_shared<GuardedRegion>();
        region->begin = first_node;
        region->opened_at = opened_at;
        region->close();
      }
      region->parameters.push_back(parameter);
    }
    for (const auto& [owner, region] : by_owner) {
      owner->add_guarded_region(region);
      GuardedRegionLog::add(region);
    }
  }

  /// Collective.
  void close() const {
    std::string refused;
    for (const ParameterPtr& parameter : parameters) {
      parameter->end_guard(source.has_value());
      if (parameter->take_refused_write()) refused = parameter->label();
    }
    // A rank's report starts with '!' if an exception is ending its guard. The rest of the report
    // names a parameter that the rank tried to write under a read-only guard.
    const bool unwinding = std::uncaught_exceptions() > exceptions;
    const auto reports = parameters.front()->groups().all.all_gather_object(
        (unwinding ? "!" : " ") + refused, "leave the guard of " + names_of(parameters));
    for (int rank = 0; rank < std::ssize(reports); ++rank) {
      if (!is_source(rank) || !reports[rank].starts_with('!')) continue;
      undo_writes();
      fail("rank ", rank,
           " threw an exception inside the writable zs::GatheredParameters guard of ",
           names_of(parameters),
           ", so its writes were undone. Look in that rank's output for the cause.");
    }
    if (source) broadcast_writes(*source);
    report_guarded_region();
    // A rank whose own write was refused has had this error already, at the write.
    for (const std::string& report : reports) {
      if (report.size() > 1 && refused.empty()) refuse_guarded_write(report.substr(1));
    }
  }

  std::vector<ParameterPtr> parameters;
  std::optional<int> source;
  UnshardGuard unsharded;
  std::vector<at::Tensor> shards_before;  // For a writable guard: see `copy_exposed_shards`.
  uint64_t first_node = at::sequence_number::peek();
  int64_t opened_at = GuardedRegion::now();
  int exceptions = std::uncaught_exceptions();
};

GatheredParameters::GatheredParameters(ModuleRef module, std::optional<int> source_rank)
    : GatheredParameters(module.get().parameters(), source_rank) {}

GatheredParameters::GatheredParameters(const std::vector<at::Tensor>& tensors,
                                       std::optional<int> source_rank) {
  std::vector<ParameterPtr> parameters = parameters_among(tensors);
  if (parameters.empty()) return;
  const int ranks = parameters.front()->groups().all.size();
  if (source_rank && (*source_rank < 0 || *source_rank >= ranks)) {
    fail("the source rank of a zs::GatheredParameters guard is ", *source_rank,
         ". Give one from 0 to ", ranks - 1, ".");
  }
  impl_ = std::make_unique<Impl>(std::move(parameters), source_rank);
}

GatheredParameters::~GatheredParameters() noexcept(false) {
  if (!impl_) return;
  try {
    impl_->close();
  } catch (...) {
    // Throwing while another exception is unwinding the stack would terminate the process.
    if (std::uncaught_exceptions() == impl_->exceptions) throw;
  }
}

}  // namespace zeroshard
