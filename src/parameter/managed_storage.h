#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include <c10/core/StorageImpl.h>

#include "base/split.h"
#include "comm/process_groups.h"
#include "parameter/recipe.h"

namespace zeroshard {

class Gather;
class Page;
class ParameterOwner;
using PagePtr = c10::intrusive_ptr<Page>;

/// Where a tensor goes if it proves to be a parameter.
struct ShardingSpec {
  ProcessGroups* groups = nullptr;
  std::optional<at::ScalarType> dtype;
  bool keeps_dtype = false;    // An engine's precision does not override `dtype`.
  bool offloaded = false;      // The shard lives in pinned host memory.
  std::optional<Split> split;  // If set, the page holds this rank's slice.
};

/// The storage of a tensor that zeroshard manages. It has the tensor's full size whether or not it
/// holds data, and views and tied weights share it.
///
///   deferred:  no data, only a recipe. It becomes one of the next two.
///   ordinary:  whole, local data, like any other tensor's.
///   sharded:   a parameter. The rank keeps its `shard`, and `whole` while operations need it.
///   withheld:  stands where a gradient would be, to catch code that looks for one.
class Page final : public c10::StorageImpl {
 public:
  enum class Kind : uint8_t { kDeferred, kOrdinary, kSharded, kWithheld };

  Page(Kind kind, Recipe recipe, Shape shape, at::Device device, ShardingSpec home);

  /// The tensor's page, or null.
  static Page* of(const at::Tensor& tensor);
  static Page* sharded_of(const at::Tensor& tensor);
  PagePtr share() { return PagePtr::reclaim_copy(this); }
  /// A new tensor over all of this page.
  at::Tensor make_tensor();

  void release_resources() override;

  Kind kind() const { return kind_; }
  bool sharded() const { return kind_ == Kind::kSharded; }
  at::ScalarType dtype() const { return recipe.dtype(); }
  int64_t numel() const { return recipe.numel(); }
  std::string label() const;

  /// Replays a deferred page's recipe locally. Several threads may make a page's first use at once.
  void make_ordinary();
  /// Takes the memory away from `values` instead.
  void make_ordinary(const at::Tensor& values);
  /// Ends a page's residency. It keeps `whole` as ordinary data, or else goes back to its shard.
  void end_residency(bool keep_whole);
  /// Turns a deferred or ordinary page into a parameter in its home, and allocates nothing.
  void make_sharded(std::optional<int64_t> known_id = std::nullopt);
  /// Forgets the shard and starts again from `values`, cut for the current home.
  void reset(Recipe values);
  /// Gives a tensor on this page the dtype and device that the page has now.
  void refresh(const at::Tensor& tensor);

  /// Which part of the model's tensor this page holds.
  Split split() const { return home.split.value_or(Split{shape}); }
  Group& group() const { return home.groups->shard; }
  Range range() const { return partition.range(group().rank()); }
  /// This rank's elements, without the padding.
  at::Tensor local() const { return shard.narrow(0, 0, range().size()); }
  bool settled() const { return shard.defined() && recipe.empty(); }

  /// Operations can reach `whole` between `open` and `close`. Calls nest.
  void open();
  void close();
  bool is_open() const { return open_count_ > 0; }
  /// Hands `whole` over to be overwritten, if it is a copy and only the caller has it open. The
  /// caller keeps it alive, and opens the page no more, until it has closed the page.
  at::Tensor give_up_whole();

  Shape shape;
  ShardingSpec home;
  Recipe recipe;          // The writes that have not been run yet.
  bool agreed = false;    // The ranks have compared `recipe` and share its inputs.
  bool undecided = true;  // It would become a parameter if it were seen to require grad.
  // The tensor that it was made for, and later the parameter itself.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> first_tensor;

  int64_t id = -1;
  std::string name;
  Partition partition;
  at::Tensor shard;                  // `partition.chunk` elements.
  at::Tensor whole;                  // `partition.padded()` elements.
  std::shared_ptr<Gather> arriving;  // What `whole` is waiting for.
  HomeStream gathered_on;            // The stream that allocated and fills a gathered `whole`.
  bool resident = false;             // `whole` is kept open for good, and `shard` is part of it.
  int guards = 0;                    // Live GatheredParameters guards, and the writable ones.
  int writable_guards = 0;
  bool write_refused = false;  // A read-only guard must tell the other ranks.
  ParameterOwner* owner = nullptr;

 private:
  void own(at::DataPtr data);
  void show(void* address, at::Device device);
  void hide(at::Device device);

  std::atomic<Kind> kind_;
  int open_count_ = 0;
};

}  // namespace zeroshard
