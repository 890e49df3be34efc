#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include <c10/core/StorageImpl.h>

#include <zeroshard/export.h>

#include "parameter/adapter.h"
#include "parameter/gradient_view.h"
#include "parameter/recipe.h"
#include "parameter/sharding_spec.h"

namespace zeroshard {

class ManagedStorage;
class ShardedParameter;
using StoragePtr = c10::intrusive_ptr<ManagedStorage>;

/// The storage of a tensor that was made in a scope, or adopted later. It reports the tensor's full
/// size whether or not it holds any data. Views and tied weights share one storage, and so they all
/// lead to the same ShardedParameter.
///
/// LibTorch does not say whether a new tensor will become a parameter, a buffer or a temporary, so
/// a storage starts as kDeferred, and changes its kind when the tensor's use shows what it is.
class ManagedStorage final : public c10::StorageImpl {
 public:
  enum class Kind : uint8_t {
    /// There is no data yet, only a recipe for it.
    kDeferred,
    /// The storage holds all its data on this rank, like the storage of any other tensor.
    kOrdinary,
    /// The storage belongs to a parameter, and `parameter()` manages the data.
    kSharded,
    /// The tensor stands in for a gradient that an engine holds in shards. It has values only
    /// during
    /// an operation.
    kGradientMarker,
    /// The tensor is a parameter's values in another dtype. It has them only during an operation.
    kLazyCast,
  };
  /// Gives a kLazyCast or kGradientMarker storage its values while it lives. The parameter of a
  /// cast must be open.
  class Shown {
   public:
    explicit Shown(ManagedStorage& storage);
    Shown(const Shown&) = delete;
    Shown& operator=(const Shown&) = delete;
    ~Shown();

    const at::Tensor& values() const { return values_; }

   private:
    StoragePtr storage_;
    at::Tensor values_;
  };

  /// Makes a deferred storage. `spec` applies if the tensor turns out to be a parameter.
  ManagedStorage(Recipe recipe, Shape shape, at::Device device, ShardingSpec spec);
  ManagedStorage(const ManagedStorage&) = delete;
  ManagedStorage& operator=(const ManagedStorage&) = delete;
  ZEROSHARD_API ~ManagedStorage() override;

  /// A tensor of the parameter's shape, whose storage has the kind kGradientMarker.
  static at::Tensor make_gradient_marker(const ShardedParameter& parameter,
                                         std::shared_ptr<GradientView> gradient);
  /// A tensor like `view`, which is on a parameter's storage, whose storage has the kind kLazyCast.
  static at::Tensor make_lazy_cast(const at::Tensor& view, at::ScalarType dtype);
  /// The tensor's storage, or null if zeroshard does not manage it.
  static ManagedStorage* of(const at::Tensor& tensor);
  StoragePtr share() { return StoragePtr::reclaim_copy(this); }

  Kind kind() const { return kind_; }
  /// Null unless the kind is kSharded.
  ShardedParameter* parameter() const { return parameter_.get(); }
  /// Null unless the storage is that of a weight with a LoRA adapter.
  const Adapter* adapter() const { return adapter_.get(); }
  void set_adapter(Adapter adapter) { adapter_ = std::make_unique<Adapter>(std::move(adapter)); }
  /// For a lazy cast: the elements of the parameter that it shows.
  const at::Tensor& cast_source() const { return cast_source_; }
  /// Null unless the kind is kGradientMarker.
  GradientView* gradient() const { return gradient_.get(); }

  // For a sharded storage, these four report the parameter's own values.
  const Recipe& recipe() const;
  const ShardingSpec& spec() const;
  at::ScalarType dtype() const { return recipe().dtype(); }
  int64_t numel() const { return recipe().numel(); }

  /// Whether the storage would become sharded if its tensor were seen to require grad.
  bool may_become_parameter() const { return may_become_parameter_ && parameter_ == nullptr; }
  /// Marks the tensor as a buffer or an input, which stays local even if it requires grad.
  void rule_out_parameter() { may_become_parameter_ = false; }

  /// The tensor that the storage was made for, and later the parameter itself, as opposed to their
  /// views. The result is undefined if that tensor has died.
  at::Tensor main_tensor() const { return at::Tensor(main_tensor_.lock()); }
  void set_main_tensor(const at::Tensor& tensor) { main_tensor_ = tensor.getIntrusivePtr(); }
  /// A new, contiguous tensor over all of the storage.
  at::Tensor make_tensor();
  /// Whether `tensor` shows the storage's elements as they are. A complex view, a view with another
  /// dtype and a negated view do not.
  bool is_shown_by(const at::Tensor& tensor) const {
    return tensor.scalar_type() == dtype() && !tensor.is_neg();
  }
  /// Whether `tensor` shows all of the storage, in row-major order.
  bool is_filled_by(const at::Tensor& tensor) const;
  /// Gives a tensor on this storage the storage's dtype and device, which sharding may have
  /// changed.
  void refresh(const at::Tensor& tensor);
  /// Whether the storage had this dtype before a conversion. `refresh` takes a tensor of such a
  /// dtype for one that was made before the conversion, and any other dtype for a deliberate view.
  bool was_converted_from(at::ScalarType dtype) const {
    return dtype != this->dtype() && std::ranges::count(former_dtypes_, dtype) > 0;
  }

  /// Adds a write to the recipe of a deferred or sharded storage.
  void record(const Region& region, InitOpPtr op);
  /// Gives a deferred storage its data, by running the whole recipe on this rank. Does nothing to a
  /// storage of another kind. Several threads may call this at once.
  void materialize_if_deferred();
  /// Makes a deferred storage ordinary by taking the memory away from `values`.
  void take_memory_of(const at::Tensor& values);
  /// Makes a deferred or ordinary storage the storage of the parameter `tensor`. The parameter is
  /// not materialized. It gets the mesh's next ID unless `id` is given.
  ShardedParameter& make_sharded(const at::Tensor& tensor, ShardingSpec spec,
                                 std::optional<int64_t> id);

  ZEROSHARD_API void release_resources() override;

 private:
  friend class ShardedParameter;

  /// Lets kernels reach the memory at `address`, which the caller keeps alive.
  void show(void* address);
  /// Makes any access to the data pointer throw an error that explains why there is no data.
  void hide(at::Device device);
  /// Makes that error name the parameter. The storage must be hidden.
  void explain_missing_data(const std::string& label);
  /// Destroys the parameter, and keeps its unsharded buffer as ordinary data.
  void dissolve_parameter(const at::Tensor& unsharded);
  void note_conversion_from(at::ScalarType dtype) { former_dtypes_.push_back(dtype); }
  void become_ordinary(at::DataPtr data);

  std::atomic<Kind> kind_ = Kind::kDeferred;
  std::unique_ptr<ShardedParameter> parameter_;
  std::unique_ptr<Adapter> adapter_;
  // The next three apply while there is no parameter.
  Recipe recipe_;
  Shape shape_;
  ShardingSpec spec_;
  bool may_become_parameter_ = true;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> main_tensor_;
  std::vector<at::ScalarType> former_dtypes_;
  at::Tensor cast_source_;
  std::shared_ptr<GradientView> gradient_;
};

}  // namespace zeroshard
