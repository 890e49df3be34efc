#include "dispatch/scope.h"

#include <ranges>

#include <ATen/ATen.h>

#include "base/plain_tensors.h"
#include "dispatch/adopt.h"

namespace zeroshard {

/// The Scope and its thread's stack share an entry. Only that thread changes the stack, so a Scope
/// that ends on another thread just marks the entry.
struct Scope::Entry {
  explicit Entry(std::optional<ShardingSpec> given) : spec(std::move(given)) {}

  const std::optional<ShardingSpec> spec;
  std::atomic<bool> ended = false;
};

namespace {

// Buffers stay on the watch list until the scope ends. To keep a factory call cheap, the call looks
// only at this many of the newest tensors.
constexpr size_t kRecentlyMade = 16;

struct ThreadScopes {
  std::vector<std::shared_ptr<Scope::Entry>> entries;  // The innermost scope's comes last.
  std::vector<c10::weak_intrusive_ptr<ManagedStorage>> watched;
  int64_t tensors_made = 0;
};

ThreadScopes& scopes() {
  // This object is never destroyed, because a static ZeroInit ends after thread-local objects do.
  alignas(ThreadScopes) thread_local std::array<std::byte, sizeof(ThreadScopes)> memory;
  thread_local auto* const kScopes = new (memory.data()) ThreadScopes;
  return *kScopes;
}

/// Shards the parameters among the newest `count` watched tensors. Those parameters, and tensors
/// that have died, leave the watch list.
/// While an engine is training, a tensor that requires grad may be an input, and so is sharded only
/// if `is_sure`.
void shard_newest_parameters(size_t count, bool is_sure) {
  auto& watched = scopes().watched;
  const auto begin = watched.end() - static_cast<ptrdiff_t>(std::min(count, watched.size()));
  const std::vector newest(begin, watched.end());
  watched.erase(begin, watched.end());
  for (const auto& weak : newest) {
    const StoragePtr storage = weak.lock();
    if (!storage) continue;
    if (is_sure || !storage->spec().groups->mesh.is_training())
      shard_if_parameter(*storage, storage->main_tensor());
    if (storage->parameter() == nullptr) watched.push_back(weak);
  }
}

/// Drops the entries that have ended. Inside a scope, every operation of the thread must then reach
/// the fallback, because a factory call has no tensor argument that could carry the dispatch key.
/// That also holds during a pause, because another thread may end the pause, and cannot set this
/// thread's key.
void update_stack() {
  auto& entries = scopes().entries;
  std::erase_if(entries, [](const auto& entry) { return entry->ended.load(); });
  if (entries.empty()) entries.shrink_to_fit();
  c10::impl::tls_set_dispatch_key_included(kDispatchKey, Scope::enclosing() != nullptr);
}

}  // namespace

Scope::Scope(std::optional<ShardingSpec> spec) : entry_(std::make_shared<Entry>(std::move(spec))) {
  scopes().entries.push_back(entry_);
  update_stack();
}

Scope::~Scope() {
  entry_->ended = true;
  update_stack();
  if (!entry_->spec || enclosing() != nullptr) return;
  // A destructor must not throw. The parameter's first use repeats the work, and throws the error.
  if (std::uncaught_exceptions() == 0) std::ignore = failure_of(&shard_watched_parameters);
  scopes().watched.clear();
  scopes().watched.shrink_to_fit();
}

const ShardingSpec* Scope::current() {
  for (const auto& entry : scopes().entries | std::views::reverse) {
    if (!entry->ended) return entry->spec ? &*entry->spec : nullptr;
  }
  return nullptr;
}

const ShardingSpec* Scope::enclosing() {
  for (const auto& entry : scopes().entries | std::views::reverse) {
    if (!entry->ended && entry->spec) return &*entry->spec;
  }
  return nullptr;
}

bool Scope::is_paused() {
  const auto is_open = [](const auto& entry) { return !entry->ended; };
  return current() == nullptr && std::ranges::any_of(scopes().entries, is_open);
}

void Scope::watch(const at::Tensor& tensor) {
  ManagedStorage& storage = *ManagedStorage::of(tensor);
  storage.set_main_tensor(tensor);
  if (enclosing() == nullptr || storage.spec().is_declared) return;
  // Look at the whole list now and then. Otherwise a program that trains inside an open scope would
  // fill the list with dead tensors.
  shard_newest_parameters(++scopes().tensors_made % 4096 == 0 ? SIZE_MAX : kRecentlyMade,
                          /*is_sure=*/false);
  scopes().watched.emplace_back(storage.share());
}

void Scope::shard_watched_parameters() { shard_newest_parameters(SIZE_MAX, /*is_sure=*/true); }

void recognize_parameter(const at::Tensor& tensor, ManagedStorage& storage) {
  if (storage.may_become_parameter() && !storage.spec().is_declared) {
    const at::Tensor base = tensor.is_view() ? at::Tensor(at::TensorBase(tensor._base())) : tensor;
    const std::array candidates{storage.main_tensor(), base, tensor};
    if (std::ranges::any_of(candidates, is_parameter)) {
      // Shard the older parameters first, so that IDs follow the order of creation on every rank,
      // whichever parameter a rank happens to use first.
      shard_newest_parameters(kRecentlyMade, /*is_sure=*/false);
      for (const at::Tensor& candidate : candidates) shard_if_parameter(storage, candidate);
    }
  }
  if (storage.parameter() != nullptr) storage.refresh(tensor);
}

}  // namespace zeroshard
