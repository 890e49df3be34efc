#include <set>

#include <c10/util/ScopeExit.h>

#include <zeroshard/parameters.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "comm/schedule.h"
#include "model/guard_writes.h"
#include "parameter/guarded_region.h"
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
           "Give each its own GatheredParameters guard.");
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
    if (parameter->spec().encoding) {
      fail(parameter->label(),
           " is quantized, and a writable GatheredParameters guard would round it again. Leave "
           "it out of the guard, or change it before it is quantized.");
    }
    const at::Tensor shard = parameter->shard().tensor();
    at::Tensor& copy = copies.emplace_back();
    if (shard.defined() && shard.is_alias_of(parameter->padded_unsharded()))
      copy = allocate(shard.numel(), parameter->dtype(), at::kCPU).copy_(shard);
  }
  return copies;
}

/// Whether a guard has been a part of a training pass before. Such a guard takes its parameters
/// from the prefetcher and leaves the checks that would wait for a GPU to the step, as operations
/// do.
bool is_part_of_training(Parameters parameters) {
  return at::GradMode::is_enabled() && std::ranges::all_of(parameters, &ShardedParameter::owner) &&
         parameters.front()->groups().all.size() == world_size() &&
         parameters.front()->guards().trained_guard == label_of(parameters);
}

/// Collective. Tells the owners of the use, so that they gather ahead for the next guard.
UnshardGuard gather_in_training(Parameters parameters) {
  const std::scoped_lock lock(Schedule::get().mutex());
  const TaskContext context{.is_wanted = true,
                            .in_backward = Schedule::Backward::current() != nullptr,
                            .update_follows = true};
  // Marked as guarded, the first parameters are not dropped to make room for the later ones.
  size_t marked = 0;
  const auto unmark = c10::make_scope_exit([&] {
    for (const ParameterPtr& parameter : parameters.first(marked)) parameter->guards().end(false);
  });
  for (const ParameterPtr& parameter : parameters) {
    const bool is_persistent = parameter->residency() == ShardedParameter::Residency::kPersistent;
    if (!is_persistent && !parameter->guards().any())
      parameter->owner()->start_unshard(*parameter, context);
    parameter->guards().begin(/*writable=*/false);
    ++marked;
  }
  return UnshardGuard::for_region(parameters, Buffers::kRecycled);
}

}  // namespace

struct GatheredParameters::Impl {
  Impl(std::vector<ParameterPtr> guarded, std::optional<int> source_rank, bool in_training)
      : parameters(std::move(guarded)),
        source(source_rank),
        in_training(in_training),
        unsharded(in_training ? gather_in_training(parameters)
                              : UnshardGuard::for_region(parameters, Buffers::kOneOff)),
        shards_before(source ? copy_exposed_shards(parameters) : std::vector<at::Tensor>()) {
    // What is computed under the guard may reach the user before the guard ends.
    if (!in_training)
      parameters.front()->groups().all.confirm("enter the guard of " + names_of(parameters));
    if (!source && (!in_training || parameters.front()->device().is_cpu()))
      pointer_writes.emplace(parameters);
    for (const ParameterPtr& parameter : parameters) parameter->guards().begin(source.has_value());
  }

  /// Collective. Gives every rank the values that the rank `root` has written.
  /// `copies` holds this rank's `GuardState::copies`, and `reports` says which of them each rank
  /// has.
  void broadcast_writes(int root, const std::vector<at::Tensor>& copies,
                        const std::vector<std::string>& reports) const {
    const PlainTensors plain;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const ParameterPtr& parameter = parameters[i];
      const at::Tensor values = parameter->unsharded();
      const ProcessGroups& groups = parameter->groups();
      const bool is_split = parameter->spec().split.has_value();
      Group& group = is_split ? groups.data : groups.all;
      const int sender = is_split ? groups.data_rank_of(root) : root;
      const std::string label = text("take rank ", root, "'s ", parameter->label());
      group.broadcast(values, sender, label).wait();
      parameter->assign(slice(values, parameter->range()));
      if (reports[is_split ? groups.rank_of(sender, groups.tensor.rank()) : root][i] != 0) {
        const at::Tensor given = allocate(parameter->numel(), at::kFloat, group.device());
        if (group.rank() == sender) given.copy_(copies[i]);
        group.broadcast(given, sender, label).wait();
        parameter->unrounded().offer(parameter->shard(), slice(given, parameter->range()));
      }
      if (ParameterOwner* owner = parameter->owner()) owner->after_guarded_write(*parameter);
    }
  }

  /// Collective. Restores the values from before the guard. A parameter that an enclosing writable
  /// guard also holds is skipped, because that guard keeps or undoes all writes when it ends.
  void undo_writes() const {
    const PlainTensors plain;
    std::vector<ParameterPtr> undone;
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i]->guards().any_writable()) continue;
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

  /// Collective. Throws if any rank's report shows a write through a pointer.
  void refuse_pointer_writes(const std::vector<std::string>& reports) const {
    std::vector<ParameterPtr> written;
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (std::ranges::any_of(reports, [&](const std::string& report) { return report[i] != 0; }))
        written.push_back(parameters[i]);
    }
    if (written.empty()) return;
    // The write may have reached one rank's shard. At least all ranks then have the same values.
    refresh_unsharded(written);
    refuse_guarded_write(names_of(written));
  }

  /// Collective.
  void close() const {
    // Other ranks may still need other weights, and this guard's count as held until they have
    // come.
    std::optional<Together> together;
    const at::Tensor written = pointer_writes ? pointer_writes->find(parameters) : at::Tensor();
    const bool has_news = !in_training || (written.defined() && written.any().item<bool>()) ||
                          std::ranges::any_of(parameters, [](const ParameterPtr& each) {
                            return each->guards().has_refused_write();
                          });
    const auto failure = failure_of([&] {
      together.emplace(parameters.front()->groups().all,
                       "leave the guard of " + names_of(parameters), /*vote=*/has_news);
    });
    std::string refused;
    std::string reshaped;
    std::string marks;
    std::vector<at::Tensor> copies;
    for (const ParameterPtr& parameter : parameters) {
      if (source && !take_assigned_data(*parameter)) reshaped = parameter->label();
      marks += copies.emplace_back(source ? parameter->guards().copies() : at::Tensor()).defined()
                   ? '\1'
                   : '\0';
      parameter->guards().end(source.has_value());
      if (parameter->guards().take_refused_write()) refused = parameter->label();
    }
    if (failure) fail(*failure);
    if (!together->any()) return region.end(parameters);
    // A rank's report starts with one byte for each parameter. Under a writable guard it says if
    // the rank has copied fp32 values into the parameter, and otherwise if a pointer has written to
    // it. Then comes '!' if an exception is ending the rank's guard. The rest of the report names a
    // parameter that an operation tried to write under a read-only guard.
    const bool unwinding = std::uncaught_exceptions() > exceptions || !reshaped.empty();
    const size_t count = parameters.size();
    const auto reports = parameters.front()->groups().all.all_gather_object(
        marks + (unwinding ? "!" : " ") + refused, "leave the guard of " + names_of(parameters),
        std::ssize(marks) + 48, written);
    for (int rank = 0; rank < std::ssize(reports); ++rank) {
      if (!is_source(rank) || reports[rank][count] != '!') continue;
      undo_writes();
      if (!reshaped.empty())
        fail("the data that was assigned to ", reshaped, " has another shape. Keep its shape.");
      fail("rank ", rank, " threw an exception inside the writable GatheredParameters guard of ",
           names_of(parameters),
           ", so its writes were undone. Look in that rank's output for the cause.");
    }
    if (source) broadcast_writes(*source, copies, reports);
    region.end(parameters);
    if (!source) refuse_pointer_writes(reports);
    // A rank whose own write was refused has had this error already, at the write.
    for (const std::string& report : reports) {
      const std::string name = report.substr(count + 1);
      if (!name.empty() && refused.empty()) refuse_guarded_write(name);
    }
  }

  std::vector<ParameterPtr> parameters;
  std::optional<int> source;
  bool in_training;
  UnshardGuard unsharded;
  std::vector<at::Tensor> shards_before;        // For a writable guard: see `copy_exposed_shards`.
  std::optional<PointerWrites> pointer_writes;  // For a read-only guard.
  GuardedRegionStart region;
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
    fail("the source rank of a GatheredParameters guard is ", *source_rank, ". Give one from 0 to ",
         ranks - 1, ".");
  }
  const Together together(parameters.front()->groups().all,
                          "enter the guard of " + label_of(parameters),
                          /*vote=*/source_rank || !is_part_of_training(parameters));
  impl_ = std::make_unique<Impl>(std::move(parameters), source_rank, !together.any());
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
