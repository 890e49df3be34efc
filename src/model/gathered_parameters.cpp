#include <set>

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/graph_task.h>

#include <zeroshard/parameters.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "parameter/owner.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

std::vector<PagePtr> sharded_pages(const std::vector<at::Tensor>& tensors) {
  std::vector<PagePtr> pages;
  std::set<Page*> seen;
  for (const at::Tensor& tensor : tensors) {
    if (!info(tensor)) continue;
    Page* page = Page::of(tensor);
    if (seen.insert(page).second) pages.push_back(page->share());
    if (&page->home.groups->all != &pages.front()->home.groups->all) {
      fail(pages.front()->label(), " and ", page->label(),
           " belong to different meshes or devices. "
           "Give each its own zs::GatheredParameters guard.");
    }
  }
  return pages;
}

std::vector<at::Tensor> copy_exposed_shards(const std::vector<PagePtr>& pages) {
  const PlainTensors plain;
  std::vector<at::Tensor> copies;
  for (const PagePtr& page : pages) {
    at::Tensor& copy = copies.emplace_back();
    if (page->shard.is_alias_of(page->whole))
      copy = allocate(page->shard.numel(), page->dtype(), at::kCPU).copy_(page->shard);
  }
  return copies;
}

}  // namespace

struct GatheredParameters::Impl {
  std::vector<PagePtr> pages;
  std::optional<int> source;
  UnshardGuard lease;
  uint64_t first_node = at::sequence_number::peek();
  int64_t opened_at = GuardedRegion::now();
  int exceptions = std::uncaught_exceptions();

  // For each page: a copy of the shard, if writes to `whole` reach the shard directly.
  std::vector<at::Tensor> shards_before =
      source ? copy_exposed_shards(pages) : std::vector<at::Tensor>();

  Group& group() const { return pages.front()->home.groups->all; }

  void count(int change) const {
    for (const PagePtr& page : pages) {
      page->guards += change;
      if (source) page->writable_guards += change;
    }
  }

  void take_source_values(int root) const {
    const PlainTensors plain;
    for (const PagePtr& page : pages) {
      const at::Tensor values = page->whole.narrow(0, 0, page->numel());
      const ProcessGroups& groups = *page->home.groups;
      (page->home.split ? groups.data : groups.all)
          .broadcast(values, page->home.split ? root / groups.tensor.size() : root,
                     text("take rank ", root, "'s ", page->label()))
          .wait();
      const at::Tensor own = slice(values, page->range());
      if (own.data_ptr() != page->local().data_ptr()) page->local().copy_(own);
      if (page->owner != nullptr) page->owner->rewritten(*page);
    }
  }

  /// Collective. An enclosing writable guard decides about its own pages when it ends.
  void undo_writes() const {
    const PlainTensors plain;
    std::vector<PagePtr> undone;
    for (size_t i = 0; i < pages.size(); ++i) {
      if (pages[i]->writable_guards > 0) continue;
      if (shards_before[i].defined()) pages[i]->shard.copy_(shards_before[i]);
      undone.push_back(pages[i]);
    }
    start_refresh(undone);
    for (const PagePtr& page : undone) await_gather(*page);
  }

  /// Under tensor parallelism, every rank that takes the source's batch supplies its slices.
  bool is_source(int rank) const {
    const int degree = pages.front()->home.groups->tensor.size();
    const bool sliced = std::ranges::any_of(
        pages, [](const PagePtr& page) { return page->home.split.has_value(); });
    return source && (sliced ? rank / degree == *source / degree : rank == *source);
  }

  // Backward will need these pages at the same point on every rank, whichever of them it used.
  void report_divergence() const {
    const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
    if (!at::GradMode::is_enabled() || in_backward) return;
    std::map<ParameterOwner*, std::shared_ptr<GuardedRegion>> by_owner;
    for (const PagePtr& page : pages) {
      if (page->owner == nullptr) continue;
      auto& divergence = by_owner[page->owner];
      if (!divergence) {
        divergence = std::make_shared<GuardedRegion>();
        divergence->begin = first_node;
        divergence->opened_at = opened_at;
        divergence->close();
      }
      divergence->pages.push_back(page);
    }
    for (const auto& [owner, divergence] : by_owner) {
      owner->diverged(divergence);
      GuardedRegionLog::add(divergence);
    }
  }

  void close() const {
    count(-1);
    std::string written;
    for (const PagePtr& page : pages) {
      if (std::exchange(page->write_refused, false)) written = page->label();
    }
    // The first character tells whether an exception is ending the guard on this rank.
    const bool unwinding = std::uncaught_exceptions() > exceptions;
    const auto reports = group().all_gather_object((unwinding ? "!" : " ") + written,
                                                   "leave the guard of " + names_of(pages));
    for (int rank = 0; rank < std::ssize(reports); ++rank) {
      if (!is_source(rank) || !reports[rank].starts_with('!')) continue;
      undo_writes();
      fail("rank ", rank,
           " threw an exception inside the writable zs::GatheredParameters guard of ",
           names_of(pages),
           ", so its writes were undone. Look in that rank's output for the cause.");
    }
    if (source) take_source_values(*source);
    report_divergence();
    // A rank that wrote has had its error already.
    for (const std::string& report : reports) {
      if (report.size() > 1 && written.empty()) refuse_guarded_write(report.substr(1));
    }
  }
};

GatheredParameters::GatheredParameters(ModuleRef module, std::optional<int> source_rank)
    : GatheredParameters(module.get().parameters(), source_rank) {}

GatheredParameters::GatheredParameters(const std::vector<at::Tensor>& tensors,
                                       std::optional<int> source_rank) {
  std::vector<PagePtr> pages = sharded_pages(tensors);
  if (pages.empty()) return;
  const int ranks = pages.front()->home.groups->all.size();
  if (source_rank && (*source_rank < 0 || *source_rank >= ranks)) {
    fail("the source rank of a zs::GatheredParameters guard is ", *source_rank,
         ". Give one from 0 to ", ranks - 1, ".");
  }
  UnshardGuard lease = UnshardGuard::for_guard(pages, Buffers::kOneOff);
  impl_ = std::make_unique<Impl>(Impl{std::move(pages), source_rank, std::move(lease)});
  impl_->count(+1);
}

GatheredParameters::~GatheredParameters() noexcept(false) {
  if (!impl_) return;
  try {
    impl_->close();
  } catch (...) {
    if (std::uncaught_exceptions() == impl_->exceptions) throw;
  }
}

}  // namespace zeroshard
