#include "parameter/managed_storage.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "parameter/init_ops.h"
#include "parameter/sharded_parameter.h"
#include "parameter/torch_compat.h"

namespace zeroshard {
namespace {

constexpr const char* kNotAllocated =
    "zeroshard: this tensor was made in a scope and is not allocated yet, so it has no data "
    "pointer. Build it under ZeroInit's Pause, or call shard(module) first.";

/// The tensor carries zeroshard's dispatch key, so every operation on it reaches the fallback.
at::Tensor tensor_on(ManagedStorage& storage, at::ScalarType dtype, at::IntArrayRef sizes,
                     at::IntArrayRef strides, int64_t offset) {
  const c10::InferenceMode mutable_tensor(false);
  const c10::DispatchKeySet keys{c10::computeDispatchKey(dtype, at::kStrided, storage.device()),
                                 kDispatchKey};
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage.share()), keys,
                                                         c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

}  // namespace

ManagedStorage::ManagedStorage(Recipe recipe, Shape shape, at::Device device, ShardingSpec spec)
    : StorageImpl(use_byte_size_t(),
                  recipe.numel() * static_cast<int64_t>(at::elementSize(recipe.dtype())),
                  at::DataPtr(nullptr, device), nullptr, /*resizable=*/false),
      recipe_(std::move(recipe)),
      shape_(std::move(shape)),
      spec_(std::move(spec)),
      main_tensor_(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>()) {
  release_data_and_set_meta_custom_data_ptr_error_msg_(kNotAllocated);
}

ManagedStorage::~ManagedStorage() = default;

at::Tensor ManagedStorage::make_gradient_marker(const ShardedParameter& parameter,
                                                std::shared_ptr<GradientView> gradient) {
  const auto marker =
      c10::make_intrusive<ManagedStorage>(Recipe(parameter.dtype(), parameter.numel()),
                                          parameter.shape(), parameter.device(), parameter.spec());
  marker->kind_ = Kind::kGradientMarker;
  marker->gradient_ = std::move(gradient);
  marker->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "zeroshard: this gradient is sharded, so it has no data pointer. Use a clone of it.");
  marker->hide(parameter.device());
  marker->rule_out_parameter();
  return marker->make_tensor();
}

at::Tensor ManagedStorage::make_lazy_cast(const at::Tensor& view, at::ScalarType dtype) {
  const ManagedStorage& weight = *of(view);
  const auto span =
      static_cast<int64_t>(at::detail::computeStorageNbytes(view.sizes(), view.strides(), 1));
  const auto cast = c10::make_intrusive<ManagedStorage>(Recipe(dtype, span), Shape{span},
                                                        view.device(), weight.spec());
  cast->kind_ = Kind::kLazyCast;
  cast->rule_out_parameter();
  cast->cast_source_ = tensor_on(*of(view), view.scalar_type(), {span}, {1}, view.storage_offset());
  at::Tensor tensor = tensor_on(*cast, dtype, view.sizes(), view.strides(), 0);
  // A graph that has saved the cast must refuse to run after the weight has changed.
  if (!view.is_inference())
    tensor.unsafeGetTensorImpl()->set_version_counter(
        view.unsafeGetTensorImpl()->version_counter());
  return tensor;
}

ManagedStorage::Shown::Shown(ManagedStorage& storage) : storage_(storage.share()) {
  const PlainTensors plain;
  values_ =
      storage.gradient_ ? storage.gradient_->gather() : storage.cast_source_.to(storage.dtype());
  storage.show(values_.data_ptr());
}

ManagedStorage::Shown::~Shown() { storage_->hide(storage_->device()); }

ManagedStorage* ManagedStorage::of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kDispatchKey) || !tensor.has_storage()) {
    return nullptr;
  }
  return dynamic_cast<ManagedStorage*>(tensor.storage().unsafeGetStorageImpl());
}

const Recipe& ManagedStorage::recipe() const { return parameter_ ? parameter_->recipe() : recipe_; }

const ShardingSpec& ManagedStorage::spec() const { return parameter_ ? parameter_->spec() : spec_; }

at::Tensor ManagedStorage::make_tensor() {
  const Shape& shape = parameter_ ? parameter_->shape() : shape_;
  return tensor_on(*this, dtype(), shape, c10::contiguous_strides(shape), 0);
}

bool ManagedStorage::is_filled_by(const at::Tensor& tensor) const {
  return is_shown_by(tensor) && tensor.is_contiguous() && tensor.storage_offset() == 0 &&
         tensor.numel() == numel() && tensor.nbytes() == nbytes();
}

void ManagedStorage::refresh(const at::Tensor& tensor) {
  const at::ScalarType own = tensor.scalar_type();
  if (own == dtype() && tensor.device() == device()) return;
  const bool outdated = was_converted_from(own);
  if (!outdated && own != dtype() && !former_dtypes_.empty()) {
    // A deliberate view from before the conversion would now read other bytes than it was made for.
    const auto reach = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                        tensor.itemsize(), tensor.storage_offset());
    if (reach > nbytes() || was_converted_from(c10::toRealValueType(own))) {
      fail("this ", own, " view of ", parameter_ ? parameter_->label() : "a parameter",
           " was taken before the parameter was converted to ", dtype(),
           ". Take the view in forward().");
    }
  }
  if (!outdated && tensor.device() == device()) return;
  const PlainTensors plain;
  const at::Tensor fresh = tensor_on(*this, outdated ? dtype() : own, tensor.sizes(),
                                     tensor.strides(), tensor.storage_offset());
  fresh._set_neg(tensor.is_neg());
  fresh._set_conj(tensor.is_conj());
  tensor.set_data(fresh);
}

void ManagedStorage::record(const Region& region, InitOpPtr op) {
  parameter_ ? parameter_->record(region, std::move(op)) : recipe_.append(region, std::move(op));
}

void ManagedStorage::materialize_if_deferred() {
  if (kind_ != Kind::kDeferred) return;
  static auto* const kMutex = new std::mutex;
  const std::scoped_lock lock(*kMutex);
  if (kind_ != Kind::kDeferred) return;  // Another thread did the work while this one waited.
  const PlainTensors plain;
  const at::Tensor values = at::empty({numel()}, at::TensorOptions(dtype()).device(device()));
  recipe_.evaluate(values, 0);
  take_memory_of(values);
}

void ManagedStorage::take_memory_of(const at::Tensor& values) {
  // Take over the allocation itself, and not a reference to `values`. CUDA's allocator finds a
  // block by its DataPtr, so `record_stream` would otherwise have no effect on this storage.
  become_ordinary(values.storage().set_data_ptr(at::DataPtr(nullptr, device())));
}

ShardedParameter& ManagedStorage::make_sharded(const at::Tensor& tensor, ShardingSpec spec,
                                               std::optional<int64_t> id) {
  const PlainTensors plain;
  set_main_tensor(tensor);
  Recipe values = std::exchange(recipe_, Recipe(dtype(), numel()));
  if (kind_ == Kind::kOrdinary) {
    // The present data becomes the recipe. `resize_` may have changed the number of elements.
    const auto count = static_cast<int64_t>(nbytes() / at::elementSize(dtype()));
    if (count != numel()) shape_ = {count};
    const auto options = at::TensorOptions(dtype()).device(device());
    c10::Storage data(c10::Storage::use_byte_size_t(), static_cast<int64_t>(nbytes()),
                      set_data_ptr(at::DataPtr(nullptr, device())), nullptr, false);
    values = Recipe(dtype(), count,
                    values_op(at::empty({0}, options).set_(std::move(data), 0, {count})));
  }
  if (tensor.is_contiguous() && tensor.numel() == values.numel()) shape_ = tensor.sizes().vec();
  set_resizable(false);
  if (!id) id = spec.groups->mesh.next_parameter_id++;
  parameter_ = std::make_unique<ShardedParameter>(*this, *id, shape_, std::move(spec), values);
  kind_ = Kind::kSharded;
  return *parameter_;
}

// LibTorch calls this when only weak pointers remain. They keep the object, but not its memory.
void ManagedStorage::release_resources() {
  StorageImpl::release_resources();
  parameter_.reset();
  adapter_.reset();
  cast_source_.reset();
  gradient_.reset();
  spec_.swap.reset();
  recipe_ = Recipe(dtype(), numel());
  main_tensor_.reset();
}

void ManagedStorage::explain_missing_data(const std::string& label) {
  const at::Device place = device();
  release_data_and_set_meta_custom_data_ptr_error_msg_(
      text("zeroshard: ", label,
           " is sharded, so it has no data pointer. If a module's forward takes the pointer, call "
           "zs.hold_weights(module) once in Python, or keep a zs::HoldWeights in that forward in "
           "C++. Elsewhere, hold a GatheredParameters guard. To save a model, call save_weights or "
           "engine.save_checkpoint."));
  hide(place);
}

void ManagedStorage::show(void* address) {
  set_data_access_fails(*this, false);
  set_data_ptr_noswap(at::DataPtr(address, device()));
}

void ManagedStorage::hide(at::Device device) {
  set_data_access_fails(*this, true);
  set_data_ptr_noswap(at::DataPtr(nullptr, device));
}

void ManagedStorage::dissolve_parameter(const at::Tensor& unsharded) {
  at::DataPtr data = c10::InefficientStdFunctionContext::makeDataPtr(
      unsharded.data_ptr(), [held = unsharded](void*) {}, device());
  recipe_ = parameter_->recipe();
  spec_ = parameter_->spec();
  parameter_.reset();
  rule_out_parameter();
  become_ordinary(std::move(data));
}

void ManagedStorage::become_ordinary(at::DataPtr data) {
  recipe_ = Recipe(dtype(), numel());
  set_data_access_fails(*this, false);
  set_data_ptr_noswap(std::move(data));
  set_allocator(c10::GetAllocator(device().type()));
  set_resizable(true);
  // The kind changes last, because a thread that sees kOrdinary reads the data without a lock.
  kind_ = Kind::kOrdinary;
}

}  // namespace zeroshard
