#include "binding/binding.h"

#include "base/json.h"
#include "base/plain_tensors.h"
#include "checkpoint/base_model.h"
#include "checkpoint/file_share.h"
#include "comm/interrupt.h"
#include "comm/job.h"
#include "dispatch/adopt.h"
#include "dispatch/scope.h"
#include "model/shard_model.h"
#include "parameter/guarded_region.h"
#include "parameter/init_ops.h"
#include "parameter/materialize.h"
#include "parameter/unshard.h"

namespace zeroshard::binding {
namespace {

bool is_dense_real(const at::Tensor& tensor) {
  return tensor.is_floating_point() && tensor.element_size() > 1 &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_meta() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

}  // namespace

bool in_scope() { return Scope::current() != nullptr; }

void declare_parameter(const at::Tensor& tensor) {
  // A lazy module's parameter is empty until its first forward pass.
  if (!in_scope() || !is_dense_real(tensor) || tensor.numel() == 0) return;
  ManagedStorage* storage = ManagedStorage::of(tensor);
  // A parameter that is only a view is left to the engine, which can tell whether it overlaps
  // another.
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

NamedTensors read_quantized_later(const fs::path& folder, at::ScalarType dtype) {
  NamedTensors tensors;
  const PlainTensors plain;
  for (const StoredTensor& stored : WeightSource::open(folder, "").tensors) {
    if (!at::isFloatingType(stored.dtype) || stored.shape.size() < 2) {
      tensors.emplace_back(stored.name, read_whole(stored));
      continue;
    }
    const auto read = [stored](const at::Tensor& out, int64_t first) {
      stored.read_into(out, first);
    };
    const Recipe recipe(dtype, stored.numel(), read_op("read " + stored.name, stored.dtype, read));
    tensors.emplace_back(stored.name, c10::make_intrusive<ManagedStorage>(
                                          recipe, stored.shape, at::kCPU, *Scope::current())
                                          ->make_tensor());
  }
  return tensors;
}

void finish_loading(const ModelView& model, const fs::path& folder) {
  std::vector<ModelParameter> parameters = list_parameters(model);
  const at::Device device = adopt_parameters(parameters, list_buffers(model)).device();
  std::vector<ParameterPtr> settled;
  for (const ModelParameter& parameter : parameters) {
    if (!awaits_freezing(parameter)) settled.push_back(parameter.sharded);
  }
  materialize(settled);
  place_buffers(list_all_buffers(model), device, std::nullopt);
  if (!folder.empty()) note_origins(parameters, folder);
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
    if (const ManagedStorage* storage = ManagedStorage::of(tensor);
        storage != nullptr && storage->adapter() != nullptr) {
      fail("compiled code would leave out the adapter of ", storage->parameter()->label(),
           ". Do not compile a block that has adapters from add_lora, or use PEFT's adapters.");
    }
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
