#pragma once

#include <span>

#include "comm/task.h"
#include "parameter/guard_state.h"
#include "parameter/managed_storage.h"
#include "parameter/provenance.h"
#include "parameter/unrounded.h"

namespace zeroshard {

class AllGather;
class ParameterOwner;
class ParameterPtr;

/// Whether the ranks have compared a parameter's recipes, and have all taken rank 0's inputs.
/// `agree_on_recipes` sets both members, and recording a write clears the first.
struct Agreement {
  bool is_reached = false;
  bool took_other_values = false;  // Whether this rank's own values were replaced with others.
};

/// One parameter's residency on this rank: whether the rank holds nothing, its shard, or all of it.
/// The parameter's ManagedStorage owns this object. Its other concerns are members with their own
/// headers: a Recipe, a ShardStore, UnroundedValues, a Provenance and a GuardState.
///
/// The methods below are the only way to change the residency, the recipe and the store, and each
/// checks the residency that it starts from. None of them starts a collective: materialize.h and
/// unshard.h do that for many parameters at once, and then call these methods.
///
///   kUnmaterialized --materialize--> kSharded --begin_unshard--> kGathering
///          |                            ^                            |
///       persist                      reshard                  wait_for_unshard
///          v                            |                            |
///     kPersistent <-----persist---- kUnsharded <---------------------+
///          +--the Attachment ends------^
class ShardedParameter {
 public:
  enum class Residency : uint8_t {
    /// Nothing is allocated, and the recipe describes the values.
    kUnmaterialized,
    /// The rank holds its shard alone.
    kSharded,
    /// An all-gather is filling the unsharded buffer.
    kGathering,
    /// The unsharded buffer holds the values, until `reshard` frees it.
    kUnsharded,
    /// The unsharded buffer stays for as long as the owner does, and the shard is a part of it.
    kPersistent,
  };
  class Attachment;
  /// The values of a parameter that has no owner, from which `restore` can bring the parameter
  /// back.
  class Backup {
    friend class ShardedParameter;
    explicit Backup(const ShardedParameter& parameter);

    Recipe recipe_;
    bool agreed_;
    ShardStore store_;
    UnroundedValues unrounded_;
    std::optional<Origin> origin_;
  };

  /// Only ManagedStorage::make_sharded calls this.
  ShardedParameter(ManagedStorage& storage, int64_t id, Shape shape, ShardingSpec spec,
                   const Recipe& values);
  ShardedParameter(const ShardedParameter&) = delete;
  ShardedParameter& operator=(const ShardedParameter&) = delete;
  ~ShardedParameter();

  /// The parameter that `tensor` is, or is a view of. Null for any other tensor.
  static ShardedParameter* of(const at::Tensor& tensor);
  ParameterPtr share();
  ManagedStorage& storage() const { return storage_; }

  // What the parameter is.

  /// The ID is the same on all ranks of the mesh.
  int64_t id() const { return id_; }
  /// For messages: the parameter's name in its model, or else its ID and shape.
  std::string label() const;
  void set_name(std::string name);
  /// Whether the parameter has been found in a model, and has not only been taken for one.
  bool has_name() const { return !name_.empty(); }
  at::ScalarType dtype() const { return recipe_.dtype(); }
  int64_t numel() const { return recipe_.numel(); }
  const Shape& shape() const { return layout().shape; }
  at::Device device() const { return groups().device(); }
  const ShardingSpec& spec() const { return store_.spec(); }
  const ShardLayout& layout() const { return store_.layout(); }
  ProcessGroups& groups() const { return *spec().groups; }
  /// The elements that belong to this rank.
  Range range() const { return layout().range(); }
  /// For a stack of experts: whether a few ranks' shards make up exactly this rank's experts.
  bool has_own_experts() const {
    return spec().expert_size > 1 && layout().partition.padded() == numel();
  }
  const ExpertGroups& expert_groups() const { return groups().experts(spec().expert_size); }

  // What the rank holds now.

  Residency residency() const { return residency_; }
  /// The store has no shard while the parameter is kUnmaterialized.
  const ShardStore& store() const { return store_; }
  /// This rank's elements, which the result shares with the shard. Encoded elements are shown in
  /// fp32. The elements of a parameter that is kUnmaterialized come from the agreed recipe.
  LocalVector shard() const;
  /// The chunks of all ranks. Undefined while the parameter is kUnmaterialized or kSharded.
  const at::Tensor& padded_unsharded() const { return unsharded_; }
  /// All elements of an open parameter, as a vector over the memory that kernels use.
  at::Tensor unsharded() const {
    return decoded_.defined() ? decoded_ : unsharded_.narrow(0, 0, numel());
  }

  // Initialization.

  /// The writes that have been recorded and not yet performed.
  const Recipe& recipe() const { return recipe_; }
  /// Whether the shard exists and has received every recorded write.
  bool is_up_to_date() const { return store_.padded().defined() && recipe_.empty(); }
  /// Adds a write to the recipe. The ranks must then agree on the recipe again before it runs.
  void record(const Region& region, InitOpPtr op);
  Agreement& agreement() { return agreement_; }
  const Agreement& agreement() const { return agreement_; }
  /// Allocates the shard unless it exists, and runs the agreed recipe on it.
  void materialize();
  /// Like `materialize`, with whole values that are the same on all ranks, in place of the recipe.
  void materialize_from(const at::Tensor& values);
  /// `ShardStore::try_spec`, for a parameter that has no owner.
  bool try_keeping_shard(const ShardingSpec& spec);
  /// Frees the shard, and starts again from `values`, under another spec or shape. The ranks must
  /// have agreed on `values` if they have agreed on the present recipe.
  void reset(ShardingSpec spec, Shape shape, const Recipe& values);
  /// The backup shares the shard's memory, so it survives a `reset`, but not a write to the shard.
  Backup backup() const { return Backup(*this); }
  void restore(const Backup& backup);
  /// Overwrites the shard. Does nothing if `values` is the shard's own memory.
  void assign(const LocalVector& values);
  /// Call this when the values change in any other way.
  void note_change();

  Provenance& provenance() { return provenance_; }
  const Provenance& provenance() const { return provenance_; }
  /// The store's checksum, which is computed if it is not known.
  uint64_t checksum();
  void set_checksum(uint64_t checksum) { store_.set_checksum(checksum); }

  UnroundedValues& unrounded() { return unrounded_; }
  const UnroundedValues& unrounded() const { return unrounded_; }
  /// Whether master weights will want the values that the parameter is given in fp32.
  bool keeps_unrounded() const;

  // Unsharding.

  /// Gathers the parameter for one use by any rank. unshard.cpp has the work.
  Task& gather_task() { return *gather_task_; }
  /// Whether every rank has the unsharded buffer. Only collective code changes this, so it decides
  /// what to gather. Otherwise a rank may still have a buffer that it holds for itself.
  bool is_unsharded_everywhere() const { return is_everywhere_; }
  /// Records that `gather` is filling `buffer`. A null `gather` means that the buffer is complete.
  /// If the parameter is unsharded already, `buffer` must be its present buffer.
  void begin_unshard(at::Tensor buffer, std::shared_ptr<AllGather> gather);
  /// Like `begin_unshard` on a rank that has the values already, and gathers only for the others.
  void begin_spare_gather(std::shared_ptr<AllGather> gather);
  /// Collective. Launches a gather that has only begun to read from disk.
  void launch_gather();
  /// Call this on every rank, when they no longer need the buffer together.
  void end_unshard_everywhere();
  /// Returns when the current stream, or on the CPU the thread, can read the unsharded buffer.
  void wait_for_unshard();
  /// Frees the unsharded buffer, if there is one and the parameter is not open. Never throws.
  void reshard();
  /// Keeps the parameter unsharded and open until its Attachment ends. A parameter that is
  /// kUnmaterialized computes all its values from the agreed recipe, so nothing crosses the
  /// network.
  void persist();

  /// Kernels can reach the unsharded buffer through the storage between `open` and `close`. The
  /// calls nest. An encoded parameter is decoded for just that time.
  void open();
  void close();
  bool is_open() const { return open_count_ > 0; }
  /// Lets the caller reuse the unsharded buffer, for example for the gradient. Returns an undefined
  /// tensor if another operation is using the buffer, or if the buffer is the shard itself. The
  /// caller must keep the buffer alive until it has closed the parameter.
  at::Tensor give_up_unsharded();

  /// A guard keeps the parameter open for as long as it is noted here.
  GuardState& guards() { return guards_; }
  const GuardState& guards() const { return guards_; }

  /// For a stack of experts: whether the latest pass with gradients ran it without the other ranks.
  bool ran_experts_alone = false;

  // Engines.

  /// The engine that trains the parameter, or null.
  ParameterOwner* owner() const { return owner_; }
  /// Gives the parameter an owner for as long as the result lives.
  Attachment attach(ParameterOwner& owner);

 private:
  /// Checks that `action` may start from the present residency. Throws if it may not.
  void require(const char* action, std::initializer_list<Residency> allowed) const;
  /// Throws unless `condition` holds, without which `action` would give wrong values.
  void require(const char* action, bool condition, const char* otherwise) const;
  /// The only place where the residency changes.
  void transition(const char* action, std::initializer_list<Residency> from, Residency to);
  void detach(bool ends_ordinary);

  ManagedStorage& storage_;
  int64_t id_;
  std::string name_;
  ParameterOwner* owner_ = nullptr;

  Recipe recipe_;
  Agreement agreement_;
  ShardStore store_;
  UnroundedValues unrounded_;
  Provenance provenance_;
  GuardState guards_;

  Residency residency_ = Residency::kUnmaterialized;
  at::Tensor unsharded_;
  at::Tensor decoded_;                 // Defined while an encoded parameter is open.
  HomeStream decoded_on_;              // The stream on which `decoded_` was allocated.
  std::shared_ptr<AllGather> gather_;  // It is filling `unsharded_`, and perhaps other buffers.
  HomeStream gathered_on_;             // The stream on which `unsharded_` was allocated.
  std::shared_ptr<AllGather> spare_gather_;
  bool is_everywhere_ = false;
  int open_count_ = 0;
  std::optional<Task> gather_task_;
};

/// A pointer to a parameter that keeps the parameter's storage alive.
class ParameterPtr {
 public:
  ParameterPtr() = default;
  explicit ParameterPtr(StoragePtr storage) : storage_(std::move(storage)) {}
  /// Keeps nothing alive, and so also works while the parameter is being destroyed.
  explicit ParameterPtr(ShardedParameter& borrowed) : borrowed_(&borrowed) {}

  ShardedParameter* get() const { return storage_ ? storage_->parameter() : borrowed_; }
  ShardedParameter& operator*() const { return *get(); }
  ShardedParameter* operator->() const { return get(); }
  explicit operator bool() const { return get() != nullptr; }

 private:
  StoragePtr storage_;
  ShardedParameter* borrowed_ = nullptr;
};

using Parameters = std::span<const ParameterPtr>;

/// An owner's hold on a parameter. Destroying the attachment frees the parameter for other uses.
class ShardedParameter::Attachment {
 public:
  Attachment(Attachment&& other) noexcept
      : parameter_(std::exchange(other.parameter_, {})), ends_ordinary_(other.ends_ordinary_) {}
  Attachment& operator=(Attachment&&) = delete;
  ~Attachment() {
    if (parameter_) parameter_->detach(ends_ordinary_);
  }

  /// Makes a persistent parameter end as an ordinary tensor. By default it goes back to its shard.
  void end_as_ordinary() { ends_ordinary_ = true; }

 private:
  friend class ShardedParameter;
  explicit Attachment(ParameterPtr parameter) : parameter_(std::move(parameter)) {}

  ParameterPtr parameter_;
  bool ends_ordinary_ = false;
};

/// The parameters' labels as "a, b and 5 more", for messages.
std::string names_of(Parameters parameters);
/// Like `names_of`, for the label of a collective. If some names are left out, the label ends with
/// a hash of all the IDs, so that different lists have different labels.
std::string label_of(Parameters parameters);

}  // namespace zeroshard
