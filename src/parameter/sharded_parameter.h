#pragma once

#include <span>

#include "device/local_vector.h"
#include "parameter/managed_storage.h"

namespace zeroshard {

class AllGather;
class ParameterOwner;
class ParameterPtr;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

/// All that this rank knows and holds of one parameter: its shard, the writes that the shard has
/// yet to receive, and the unsharded copy while an operation needs one. The parameter's
/// ManagedStorage owns this object.
///
/// The methods below are the only way to change that state, and each one checks the residency that
/// it starts from. None of them starts a collective: materialize.h and unshard.h do that for many
/// parameters at once, and then call these methods.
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
  /// Where a parameter's values are stored.
  struct Origin {
    std::string source;   // An absolute path.
    std::string formula;  // The JSON of a DerivedTensor's formula over the source's tensors.
    /// False for files that a run may delete or replace, and for files that are gone.
    bool is_lasting = true;
    bool is_checked = false;  // Whether the stored values have been compared with the shards.
  };
  /// The values of a parameter that has no owner, from which `restore` can bring the parameter
  /// back.
  class Backup {
    friend class ShardedParameter;
    explicit Backup(const ShardedParameter& parameter);

    ShardingSpec spec_;
    Shape shape_;
    Recipe recipe_;
    bool agreed_;
    LocalVector shard_;
    LocalVector unrounded_;
    std::optional<Origin> origin_;
    std::shared_ptr<uint64_t> checksum_;
  };

  /// Only ManagedStorage::make_sharded calls this.
  ShardedParameter(ManagedStorage& storage, int64_t id, Shape shape, ShardingSpec spec,
                   const Recipe& values);
  ShardedParameter(const ShardedParameter&) = delete;
  ShardedParameter& operator=(const ShardedParameter&) = delete;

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
  const Shape& shape() const { return layout_.shape; }
  at::Device device() const { return groups().device(); }
  const ShardingSpec& spec() const { return spec_; }
  const ShardLayout& layout() const { return layout_; }
  ProcessGroups& groups() const { return *spec_.groups; }
  /// The elements that belong to this rank.
  Range range() const { return layout_.range(); }

  // What the rank holds now.

  Residency residency() const { return residency_; }
  /// One chunk, padded with zeros, and encoded if the spec says so. Undefined while the parameter
  /// is kUnmaterialized.
  const LocalVector& padded_shard() const { return shard_; }
  /// The size of `padded_shard`, whether or not it exists yet.
  int64_t shard_bytes() const;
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
  bool is_up_to_date() const { return shard_.defined() && recipe_.empty(); }
  /// Adds a write to the recipe. The ranks must then agree on the recipe again before it runs.
  void record(const Region& region, InitOpPtr op);
  /// Whether the ranks have compared their recipes, and have all taken rank 0's inputs.
  bool is_agreed() const { return agreed_; }
  void mark_agreed() { agreed_ = true; }
  /// Whether that agreement has replaced this rank's own values with others.
  bool took_other_values() const { return took_other_values_; }
  void note_other_values() { took_other_values_ = true; }
  /// Allocates the shard unless it exists, and runs the agreed recipe on it.
  void materialize();
  /// Applies another spec to a parameter that has no owner. Returns false, and changes nothing, if
  /// the new spec needs another shard, because its groups, cuts, format or offload differ.
  bool try_keeping_shard(const ShardingSpec& spec);
  /// Frees the shard, and starts again from `values`, under another spec or shape. The ranks must
  /// have agreed on `values` if they have agreed on the present recipe.
  void reset(ShardingSpec spec, Shape shape, const Recipe& values);
  /// The backup shares the shard's memory, so it survives a `reset`, but not a write to the shard.
  Backup backup() const { return Backup(*this); }
  void restore(const Backup& backup);
  /// Overwrites the shard. Does nothing if `values` is the shard's own memory.
  void assign(const LocalVector& values);

  /// Notes the storage that the parameter had as an ordinary tensor. Views of that storage cannot
  /// follow the parameter.
  void note_former_storage(WeakStorage storage) { former_storage_ = std::move(storage); }
  /// Call this when the values change. Any use of such a view is then an error, because the view
  /// would show the old values. The parameter also forgets its origin.
  void note_change();

  // Where the values came from. A checkpoint of adapters names frozen weights by these two.

  /// Empty unless the values have been loaded, and have not changed since.
  const std::optional<Origin>& origin() const { return origin_; }
  void set_origin(std::optional<Origin> origin) { origin_ = std::move(origin); }
  /// The `additive_checksum` of this rank's elements, as they were before any encoding.
  uint64_t checksum();
  /// The checksum that this rank's elements would have if they were those of `vector`.
  uint64_t checksum_of(const LocalVector& vector) const;
  void set_checksum(uint64_t checksum) { checksum_ = std::make_shared<uint64_t>(checksum); }

  // Values that were given in fp32 to a 16-bit parameter. They are kept in host memory, or with the
  // shard on disk, until an engine has made its master weights from them.

  /// The elements `part` of this rank's shard, in fp32. An element is the first of these that
  /// rounds to the shard's value: the value that was given, the element of `earlier` if that is
  /// defined, or the shard's own value.
  at::Tensor unrounded(Range part, const at::Tensor& earlier = {}) const;
  bool has_unrounded() const { return unrounded_.defined(); }
  /// Adds values for this rank's range. One that does not round to the shard's value is ignored.
  void offer_unrounded(const at::Tensor& values);
  void drop_unrounded() { unrounded_ = {}; }

  // Unsharding.

  /// Records that `gather` is filling `buffer`. A null `gather` means that the buffer is complete.
  /// If the parameter is unsharded already, `buffer` must be its present buffer.
  void begin_unshard(at::Tensor buffer, std::shared_ptr<AllGather> gather);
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

  // GatheredParameters guards.

  void begin_guard(bool writable);
  void end_guard(bool writable);
  bool is_guarded() const { return guards_ > 0; }
  bool has_writable_guard() const { return writable_guards_ > 0; }
  int64_t writable_guards_begun() const { return writable_guards_begun_; }
  /// Notes an attempt to write under a read-only guard, so that the guard can tell the other ranks.
  void note_refused_write() { write_refused_ = true; }
  /// Whether such an attempt has been made since the last call.
  bool take_refused_write() { return std::exchange(write_refused_, false); }
  /// Notes that `source` is being copied into `view` of this parameter, under a writable guard.
  void note_guarded_copy(const at::Tensor& view, const at::Tensor& source);
  /// What those copies would have written without rounding, as an fp32 vector of all elements with
  /// NaN for the others. Undefined if no copy was rounded. The end of the last writable guard
  /// clears it.
  const at::Tensor& guarded_copies() const { return guarded_copies_; }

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
  bool keeps_unrounded() const;
  /// Runs the recipe in fp32, keeps the result in `unrounded_`, and returns it. In memory, the
  /// result is on `device`.
  LocalVector run_unrounded(at::Device device);
  /// Returns a new shard whose padding is zeros.
  LocalVector allocate_shard() const;
  /// This rank's elements within such a shard.
  LocalVector values_in(const LocalVector& padded) const;

  ManagedStorage& storage_;
  int64_t id_;
  std::string name_;
  ShardingSpec spec_;
  ShardLayout layout_;

  Residency residency_ = Residency::kUnmaterialized;
  Recipe recipe_;
  bool agreed_ = false;
  bool took_other_values_ = false;
  LocalVector shard_;
  LocalVector unrounded_;
  std::optional<Origin> origin_;
  std::shared_ptr<uint64_t> checksum_;  // Null until it is needed, unless the shard is encoded.
  at::Tensor unsharded_;
  at::Tensor decoded_;                 // Defined while an encoded parameter is open.
  HomeStream decoded_on_;              // The stream on which `decoded_` was allocated.
  std::shared_ptr<AllGather> gather_;  // It is filling `unsharded_`, and perhaps other buffers.
  HomeStream gathered_on_;             // The stream on which `unsharded_` was allocated.
  int open_count_ = 0;

  int guards_ = 0;
  int writable_guards_ = 0;
  int64_t writable_guards_begun_ = 0;
  bool write_refused_ = false;
  at::Tensor guarded_copies_;
  ParameterOwner* owner_ = nullptr;
  std::optional<WeakStorage> former_storage_;
};

/// A pointer to a parameter that keeps the parameter's storage alive.
class ParameterPtr {
 public:
  ParameterPtr() = default;
  explicit ParameterPtr(StoragePtr storage) : storage_(std::move(storage)) {}

  ShardedParameter* get() const { return storage_ ? storage_->parameter() : nullptr; }
  ShardedParameter& operator*() const { return *storage_->parameter(); }
  ShardedParameter* operator->() const { return storage_->parameter(); }
  explicit operator bool() const { return get() != nullptr; }

 private:
  StoragePtr storage_;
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
