#include "parameter/managed_storage.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "parameter/init_ops.h"
#include "parameter/torch_compat.h"

namespace zeroshard {
namespace {

constexpr const char* kNoData =
    "zeroshard: this tensor is sharded or not yet allocated, so it has no data pointer. To save a "
    "model, call engine.save_checkpoint() or engine.state_dict(). To read or write a parameter's "
    "memory, hold a zs::GatheredParameters guard. To get at a large buffer's, build it under "
    "zs::ZeroInit::Pause or call zs::shard(module) first.";

size_t byte_size(const Recipe& recipe) { return recipe.numel() * at::elementSize(recipe.dtype()); }

at::Tensor tensor_on(Page& page, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset) {
  const c10::InferenceMode mutable_tensor(false);
  const c10::DispatchKeySet keys{c10::computeDispatchKey(page.dtype(), at::kStrided, page.device()),
                                 kDispatchKey};
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(page.share()), keys,
                                                         c10::scalarTypeToTypeMeta(page.dtype()));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

}  // namespace

Page::Page(Kind kind, Recipe recipe, Shape shape, at::Device device, ShardingSpec home)
    : StorageImpl(use_byte_size_t(), static_cast<int64_t>(byte_size(recipe)),
                  at::DataPtr(nullptr, device), nullptr, /*resizable=*/false),
      shape(std::move(shape)),
      home(std::move(home)),
      recipe(std::move(recipe)),
      first_tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>()),
      kind_(kind) {
  release_data_and_set_meta_custom_data_ptr_error_msg_(kNoData);
}

Page* Page::of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kDispatchKey) || !tensor.has_storage()) {
    return nullptr;
  }
  return dynamic_cast<Page*>(tensor.storage().unsafeGetStorageImpl());
}

Page* Page::sharded_of(const at::Tensor& tensor) {
  Page* page = of(tensor);
  return page != nullptr && page->sharded() ? page : nullptr;
}

at::Tensor Page::make_tensor() {
  return tensor_on(*this, shape, c10::contiguous_strides(shape), 0);
}

std::string Page::label() const {
  return name.empty() ? text("parameter ", id, " ", at::IntArrayRef(split().shape)) : name;
}

// Weak pointers keep the object, but must not keep its memory.
void Page::release_resources() {
  StorageImpl::release_resources();
  recipe = Recipe(dtype(), numel());
  shard = whole = at::Tensor();
  arriving.reset();
  first_tensor.reset();
}

void Page::show(void* address, at::Device device) {
  set_data_access_fails(*this, false);
  set_data_ptr_noswap(at::DataPtr(address, device));
}

void Page::hide(at::Device device) {
  set_data_access_fails(*this, true);
  set_data_ptr_noswap(at::DataPtr(nullptr, device));
}

void Page::make_ordinary() {
  static auto* const kMutex = new std::mutex;
  const std::scoped_lock lock(*kMutex);
  if (kind_ != Kind::kDeferred) return;
  const PlainTensors plain;
  const at::Tensor values = at::empty({numel()}, at::TensorOptions(dtype()).device(device()));
  recipe.evaluate(values, 0);
  make_ordinary(values);
}

void Page::make_ordinary(const at::Tensor& values) {
  // The storage takes over the allocation, so that `record_stream` works as ever.
  own(values.storage().set_data_ptr(at::DataPtr(nullptr, device())));
}

void Page::end_residency(bool keep_whole) {
  const PlainTensors plain;
  resident = false;
  if (keep_whole && guards == 0) {
    open_count_ = 0;
    undecided = false;
    own(c10::InefficientStdFunctionContext::makeDataPtr(
        whole.data_ptr(), [held = whole](void*) {}, device()));
    shard = whole = at::Tensor();
    return;
  }
  // If there is no memory for the copy, the shard stays a view, and keeps the whole buffer alive.
  if (!shard.is_same(whole)) std::ignore = failure_of([&] { shard = shard.clone(); });
  close();
  if (!is_open()) whole.reset();
}

void Page::own(at::DataPtr data) {
  recipe = Recipe(dtype(), numel());
  set_data_access_fails(*this, false);
  set_data_ptr_noswap(std::move(data));
  set_allocator(c10::GetAllocator(device().type()));
  set_resizable(true);
  // Last, since another thread that sees this kind goes on to read the data without a lock.
  kind_ = Kind::kOrdinary;
}

void Page::make_sharded(std::optional<int64_t> known_id) {
  const PlainTensors plain;
  Recipe values = recipe;
  if (kind_ == Kind::kOrdinary) {
    // `resize_` may have changed the size.
    const auto count = static_cast<int64_t>(nbytes() / at::elementSize(dtype()));
    if (count != numel()) shape = {count};
    const auto options = at::TensorOptions(dtype()).device(device());
    c10::Storage plain_storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(nbytes()),
                               set_data_ptr(at::DataPtr(nullptr, device())), nullptr, false);
    values = Recipe(dtype(), count,
                    values_op(at::empty({0}, options).set_(std::move(plain_storage), 0, {count})));
    agreed = false;
  }
  kind_ = Kind::kSharded;
  id = known_id ? *known_id : home.groups->mesh.next_parameter_id++;
  set_resizable(false);
  reset(values.cast(home.dtype.value_or(values.dtype())));
}

void Page::reset(Recipe values) {
  recipe = std::move(values);
  shard = whole = at::Tensor();
  partition = {numel(), std::min(numel(), split().chunk(group().size())), group().size()};
  set_nbytes(byte_size(recipe));
  hide(home.groups->device());
}

void Page::refresh(const at::Tensor& tensor) {
  if (tensor.scalar_type() == dtype() && tensor.device() == device()) return;
  const PlainTensors plain;
  tensor.set_data(tensor_on(*this, tensor.sizes(), tensor.strides(), tensor.storage_offset()));
}

void Page::open() {
  if (open_count_++ == 0) show(whole.data_ptr(), device());
}

at::Tensor Page::give_up_whole() {
  return open_count_ == 1 && !whole.is_same(shard) ? std::exchange(whole, {}) : at::Tensor();
}

void Page::close() {
  if (--open_count_ == 0) hide(device());
}

}  // namespace zeroshard
