#include "binding/binding.h"

#include "base/json.h"
#include "base/plain_tensors.h"
#include "comm/interrupt.h"
#include "comm/job.h"
#include "dispatch/adopt.h"
#include "dispatch/scope.h"
#include "model/shard_model.h"
#include "parameter/guarded_region.h"
#include "parameter/init_ops.h"
#include "parameter/unshard.h"

namespace zeroshard::binding {
namespace {

bool is_dense_real(const at::Tensor& tensor) {
  return tensor.is_floating_point() && tensor.element_size() > 1 && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Python);
}

}  // namespace

bool in_scope() { return Scope::current() != nullptr; }

void declare_parameter(const at::Tensor& tensor) {
  // A lazy module's parameter is empty until its first forward pass.
  if (!in_scope() || !is_dense_real(tensor) || tensor.numel() == 0) return;
  ManagedStorage* storage = ManagedStorage::of(tensor);
  // A parameter that is only a view is left to the engine, which can tell whether it overlaps another.
  if (storage != nullptr ? !storage->is_filled_by(tensor) : !tensor.is_non_overlapping_and_dense())
    return;
  if (storage != nullptr && storage->parameter() != nullptr) {
    if (!storage->main_tensor().defined()) storage->set_main_tensor(tensor);
    return storage->refresh(tensor);
  }
  const bool has_spec = storage != nullptr && storage->may_become_parameter();
  adopt(tensor, has_spec ? storage->spec() : *Scope::current());
}

at::Tensor read_later(const at::Tensor& mapped) {
  if (!in_scope() || !is_dense_real(mapped) || !mapped.is_cpu() || !mapped.is_contiguous() ||
      ManagedStorage::of(mapped) != nullptr)
    return mapped;
  const PlainTensors plain;
  const auto read = [values = mapped.view(-1)](const at::Tensor& out, int64_t first) {
    out.copy_(values.narrow(0, first, out.numel()));
  };
  const at::ScalarType dtype = mapped.scalar_type();
  return c10::make_intrusive<ManagedStorage>(
             Recipe(dtype, mapped.numel(), read_op("read a file", dtype, read)),
             mapped.sizes().vec(), at::kCPU, *Scope::current())
      ->make_tensor();
}

void shard(const ModelView& model) { shard_model(model); }

Access prepare_access(const at::Tensor& tensor) {
  ManagedStorage* storage = ManagedStorage::of(tensor);
  if (storage == nullptr) return Access::kOrdinary;
  if (storage->kind() == ManagedStorage::Kind::kGradientMarker) return Access::kGradient;
  recognize_parameter(tensor, *storage);
  storage->materialize_if_deferred();
  const ShardedParameter* parameter = storage->parameter();
  if (parameter == nullptr) return Access::kOrdinary;
  return parameter->is_open() ? Access::kGathered : Access::kSharded;
}

struct DirectUse::Impl {
  std::vector<ParameterPtr> parameters;
  GuardedRegionStart region;
  UnshardGuard unsharded = UnshardGuard::for_operation(parameters);
};

DirectUse::DirectUse(const std::vector<at::Tensor>& tensors) {
  std::vector<ParameterPtr> parameters;
  for (const at::Tensor& tensor : tensors) {
    if (prepare_access(tensor) == Access::kSharded)
      parameters.push_back(ShardedParameter::of(tensor)->share());
  }
  if (!parameters.empty()) impl_ = std::make_unique<Impl>(std::move(parameters));
}

DirectUse::~DirectUse() {
  if (impl_) impl_->region.end(impl_->parameters);
}

std::string strict_json(const std::string& text) {
  return compact_json(parse_relaxed_json(text, "the config"));
}

void take_part_in(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
  Job::take_part_in({store, rank, size});
}

void note_interrupt() { Interrupt::note(); }

}  // namespace zeroshard::binding
