#include "dispatch/scope.h"

#include <ranges>

#include <ATen/ATen.h>

#include <zeroshard/error.h>

#include "base/plain_tensors.h"
#include "parameter/init_ops.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

// Buffers stay watched to the end of the scope, so each factory call looks only at the newest.
constexpr size_t kRecentlyMade = 16;

bool is_parameter(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.requires_grad() || !tensor.is_leaf()) return false;
  // A view taken under NoGradGuard is a leaf too, and inherits requires_grad from its base.
  return !tensor.is_view() || !tensor._base().requires_grad();
}

void promote(Page& page, const at::Tensor& tensor, std::optional<int64_t> id = std::nullopt) {
  const bool held_values = page.kind() == Page::Kind::kOrdinary;
  if (tensor.is_contiguous() && tensor.numel() == page.numel()) page.shape = tensor.sizes().vec();
  page.first_tensor = tensor.getIntrusivePtr();
  page.make_sharded(id);
  page.refresh(tensor);
  if (held_values) note_held_values(page, static_cast<int64_t>(page.nbytes()));
}

void promote_if_parameter(Page& page, const at::Tensor& tensor) {
  if (!page.sharded() && page.undecided && Page::of(tensor) == &page && is_parameter(tensor)) {
    promote(page, tensor);
  }
}

at::Tensor first_tensor(const Page& page) { return at::Tensor(page.first_tensor.lock()); }

void sweep_last(std::vector<c10::weak_intrusive_ptr<Page>>& watched, size_t count) {
  const auto begin = watched.end() - static_cast<ptrdiff_t>(std::min(count, watched.size()));
  const std::vector recent(begin, watched.end());
  watched.erase(begin, watched.end());
  for (const auto& weak : recent) {
    const PagePtr page = weak.lock();
    if (page) promote_if_parameter(*page, first_tensor(*page));
    if (page && !page->sharded()) watched.push_back(weak);
  }
}

struct Stack {
  std::vector<const std::optional<ShardingSpec>*> homes;
  std::vector<c10::weak_intrusive_ptr<Page>> watched;
  int64_t made = 0;
};

Stack& stack() {
  // Never destroyed, because a static scope ends after its thread's storage does.
  alignas(Stack) thread_local std::array<std::byte, sizeof(Stack)> storage;
  thread_local auto* const kStack = new (storage.data()) Stack;
  return *kStack;
}

void update_dispatch() {
  c10::impl::tls_set_dispatch_key_included(kDispatchKey, Scope::current() != nullptr);
}

}  // namespace

Scope::Scope(std::optional<ShardingSpec> home) : home_(std::move(home)) {
  stack().homes.push_back(&home_);
  update_dispatch();
}

Scope::~Scope() {
  std::erase(stack().homes, &home_);
  if (stack().homes.empty()) stack().homes.shrink_to_fit();
  update_dispatch();
  if (!home_ || enclosing() != nullptr) return;
  try {
    if (std::uncaught_exceptions() == 0) sweep();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): first use throws it again.
  }
  stack().watched.clear();
  stack().watched.shrink_to_fit();
}

const ShardingSpec* Scope::current() {
  const auto& homes = stack().homes;
  return !homes.empty() && *homes.back() ? &**homes.back() : nullptr;
}

const ShardingSpec* Scope::enclosing() {
  for (const std::optional<ShardingSpec>* home : stack().homes | std::views::reverse) {
    if (*home) return &**home;
  }
  return nullptr;
}

void Scope::watch(const at::Tensor& tensor) {
  Page& page = *Page::of(tensor);
  page.first_tensor = tensor.getIntrusivePtr();
  if (enclosing() == nullptr) return;
  // Now and then all of them, or a program that trains in an open scope would pile up dead ones.
  sweep_last(stack().watched, ++stack().made % 4096 == 0 ? SIZE_MAX : kRecentlyMade);
  stack().watched.emplace_back(page.share());
}

void Scope::sweep() { sweep_last(stack().watched, SIZE_MAX); }

void notice(const at::Tensor& tensor, Page& page) {
  if (!page.sharded() && page.undecided) {
    const at::Tensor first = first_tensor(page);
    const at::Tensor base = tensor.is_view() ? at::Tensor(at::TensorBase(tensor._base())) : tensor;
    if (is_parameter(first) || is_parameter(base) || is_parameter(tensor)) {
      // Older parameters get their IDs first, whichever of them this rank happens to look at.
      sweep_last(stack().watched, kRecentlyMade);
      for (const at::Tensor& candidate : {first, base, tensor})
        promote_if_parameter(page, candidate);
    }
  }
  if (page.sharded()) page.refresh(tensor);
}

bool fills_page(const at::Tensor& tensor, const Page& page) {
  return tensor.is_contiguous() && tensor.storage_offset() == 0 && tensor.numel() == page.numel() &&
         tensor.nbytes() == page.nbytes();
}

PagePtr adopt(const at::Tensor& tensor, const ShardingSpec& home, std::optional<int64_t> id) {
  Page* page = Page::of(tensor);
  if (page != nullptr && fills_page(tensor, *page)) {
    if (page->sharded()) return page->share();
    page->home = home;
    promote(*page, tensor, id);
    return page->share();
  }

  at::Tensor values;
  if (page != nullptr) {
    // A transposed or partial view: read it, through the fallback, and start afresh.
    const c10::NoGradGuard no_grad;
    const Scope pause(std::nullopt);
    if (page->sharded() && !id && tensor.numel() == page->numel()) id = page->id;
    values = at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
  }
  const PlainTensors plain;
  if (page == nullptr) {
    // Rank 0's values will be received into this memory, so it must be nobody else's. Memory that
    // cannot be resized is the caller's own, as after `from_blob`.
    const bool shared = tensor.storage().use_count() > 1 || !tensor.storage().resizable();
    values = shared ? tensor.tensor_data().clone(at::MemoryFormat::Contiguous)
                    : tensor.tensor_data().contiguous();
  }
  const auto adopted = c10::make_intrusive<Page>(
      Page::Kind::kDeferred, Recipe(values.scalar_type(), values.numel(), values_op(values)),
      tensor.sizes().vec(), values.device(), home);
  adopted->first_tensor = tensor.getIntrusivePtr();
  adopted->make_sharded(id);
  tensor.set_data(adopted->make_tensor());
  note_held_values(*adopted, static_cast<int64_t>(values.nbytes()));
  return adopted;
}

}  // namespace zeroshard
