#include "binding/binding.h"

#include <fstream>

#include "base/json.h"
#include "base/plain_tensors.h"
#include "checkpoint/file_share.h"
#include "checkpoint/source.h"
#include "comm/interrupt.h"
#include "comm/job.h"
#include "comm/schedule.h"
#include "dispatch/adopt.h"
#include "dispatch/scope.h"
#include "formats/derived_tensor.h"
#include "formats/hugging_face.h"
#include "formats/model_files.h"
#include "formats/quantized.h"
#include "model/shard_model.h"
#include "model/zero_init.h"
#include "parameter/full_tensor.h"
#include "parameter/init_ops.h"
#include "parameter/materialize.h"
#include "parameter/owner.h"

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

struct MappedFiles::Impl {
  struct Mapping {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    int64_t offset = 0;
    std::shared_ptr<const File> file;
  };

  /// The library that loads the model says only where a tensor is in memory. The kernel's list of
  /// mappings turns that into a place in a file.
  void find_mappings() {
    std::ifstream maps("/proc/self/maps");
    maps.imbue(std::locale::classic());
    mappings.emplace();
    for (std::string line; std::getline(maps, line);) {
      const auto file = files.find(line.substr(std::min(line.find('/'), line.size())));
      if (file == files.end()) continue;
      Mapping& mapping = mappings->emplace_back(Mapping{.file = file->second});
      std::istringstream fields(line);
      std::string permissions;
      (fields >> std::hex >> mapping.begin).ignore() >> mapping.end >> permissions >>
          mapping.offset;
    }
  }

  std::vector<fs::path> paths;
  std::map<std::string, std::shared_ptr<const File>> files;  // By their canonical paths.
  std::optional<std::vector<Mapping>> mappings;
  bool has_checked_codes = false;
};

bool holds_codes(const std::vector<fs::path>& files) {
  StoredTensors all;
  for (const fs::path& path : files) {
    if (path.extension() == ".safetensors")
      std::ranges::move(read_weights_file(path), std::back_inserter(all));
  }
  const size_t count = all.size();
  return count > 0 && decode_weights(std::move(all), files.front().parent_path()).size() != count;
}

bool names_decoded_format(const std::string& config) {
  json::object parsed = parse_relaxed_json(config, "the model's config");
  return drop_decoded_format(parsed);
}

MappedFiles::MappedFiles(const std::vector<fs::path>& paths) : impl_(std::make_shared<Impl>()) {
  impl_->paths = paths;
  for (const fs::path& path : paths)
    impl_->files[fs::canonical(path)] = std::make_shared<const File>(File::open_unchanging(path));
}

at::Tensor MappedFiles::read_later(const at::Tensor& mapped) const {
  // The library would take FP8 codes for values. They are refused if any file has their scales.
  if (at::isFloat8Type(mapped.scalar_type()) && !std::exchange(impl_->has_checked_codes, true)) {
    if (holds_codes(impl_->paths)) {
      fail(impl_->paths.front().parent_path(),
           " holds FP8 codes with scales, which only transformers' from_pretrained and "
           "load_weights decode. Load its unquantized weights.");
    }
  }
  if (!in_scope() || !is_dense_real(mapped) || !mapped.is_cpu() || !mapped.is_contiguous() ||
      ManagedStorage::of(mapped) != nullptr)
    return mapped;
  const PlainTensors plain;
  const at::ScalarType dtype = mapped.scalar_type();
  InitOpPtr read = read_op("read a file", dtype,
                           [values = mapped.view(-1)](const at::Tensor& out, int64_t first) {
                             out.copy_(values.narrow(0, first, out.numel()));
                           });
  if (!impl_->mappings) impl_->find_mappings();
  const auto address = reinterpret_cast<uintptr_t>(mapped.const_data_ptr());
  for (const auto& [begin, end, offset, file] : *impl_->mappings) {
    if (address < begin || address + mapped.nbytes() > end) continue;
    // Reading the mapping would keep its pages in the rank's memory, beside the shard.
    const StoredTensor stored{
        .dtype = dtype,
        .read = contiguous_reader(file, offset + static_cast<int64_t>(address - begin), dtype)};
    read = file_op("read a file", stored);
  }
  return c10::make_intrusive<ManagedStorage>(Recipe(dtype, mapped.numel(), read),
                                             mapped.sizes().vec(), at::kCPU, *Scope::current())
      ->make_tensor();
}

NamedTensors read_quantized_later(const fs::path& folder) {
  NamedTensors tensors;
  const PlainTensors plain;
  for (const StoredTensor& stored : WeightSource::open(folder, "").tensors) {
    if (!at::isFloatingType(stored.dtype) || stored.numel() <= 1) {
      tensors.emplace_back(stored.name, read_whole(stored));
      continue;
    }
    const at::ScalarType dtype = stored.element_bytes() > 1 ? stored.dtype : at::kFloat;
    const Recipe recipe(dtype, stored.numel(), file_op("read " + stored.name, stored));
    tensors.emplace_back(stored.name, c10::make_intrusive<ManagedStorage>(
                                          recipe, stored.shape, at::kCPU, *Scope::current())
                                          ->make_tensor());
  }
  return tensors;
}

void finish_loading(const ModelView& model) {
  std::vector<ModelParameter> parameters = list_parameters(model);
  const at::Device device = adopt_parameters(parameters, list_buffers(model)).device();
  std::vector<ParameterPtr> settled;
  for (const ModelParameter& parameter : parameters) {
    if (!awaits_freezing(parameter)) settled.push_back(parameter.sharded);
  }
  materialize(settled);
  place_buffers(list_all_buffers(model), device, std::nullopt);
}

std::string describe_weights(const fs::path& source) {
  return compact_json(DerivedTensor::to_json(copies_of(WeightSource::open_base(source).tensors)));
}

std::map<std::string, std::string> companion_files(const fs::path& folder) {
  return read_companions(folder);
}

void check_output_folder(const fs::path& folder) {
  fs::create_directories(folder);
  require_safe_saves(folder);
}

at::ScalarType saved_dtype(const at::Tensor& tensor) {
  const ShardedParameter* parameter = ShardedParameter::of(tensor);
  const bool is_owned = parameter != nullptr && parameter->owner() != nullptr;
  return is_owned ? parameter->owner()->given_dtype(*parameter) : tensor.scalar_type();
}

bool differs_from_base(const at::Tensor& tensor) {
  const ShardedParameter* parameter = ShardedParameter::of(tensor);
  return parameter != nullptr && parameter->provenance().differs_from_base;
}

bool shows_weight(const at::Tensor& tensor) {
  const ManagedStorage* storage = ManagedStorage::of(tensor);
  return storage != nullptr &&
         (storage->parameter() != nullptr || storage->kind() == ManagedStorage::Kind::kLazyCast);
}

bool is_guarded(const at::Tensor& tensor) {
  const ShardedParameter* parameter = ShardedParameter::of(tensor);
  return parameter != nullptr && parameter->guards().any();
}

bool is_plain_model(const ModelView& model) { return is_plain(list_parameters(model)); }

void meet(const ModelView& model, const std::string& label, const std::string& remedy) {
  groups_of_model(list_parameters(model)).all.meet(label, remedy);
}

bool is_quantized(const at::Tensor& tensor) {
  const ShardedParameter* parameter = ShardedParameter::of(tensor);
  return parameter != nullptr && parameter->spec().encoding;
}

bool suits_run_experts(const at::Tensor& stack) {
  const ShardedParameter* parameter = ShardedParameter::of(stack);
  return parameter != nullptr &&
         (parameter->spec().expert_size > 1 || parameter->storage().adapter() != nullptr ||
          parameter->spec().quantize_frozen != Quantization::kNone);
}

bool offer(const std::string& label) { return world_size() == 1 || Schedule::get().offer(label); }

void meet_elsewhere(const std::string& label) {
  Schedule::get().meet_elsewhere(label, std::chrono::milliseconds(0));
}

at::Tensor whole_master(const at::Tensor& parameter) {
  ShardedParameter* sharded = ShardedParameter::of(parameter);
  if (sharded == nullptr || sharded->owner() == nullptr) return parameter.detach().clone();
  const PlainTensors plain;
  return gather_full_tensor(sharded->layout(), sharded->owner()->master(*sharded),
                            sharded->label());
}

void shard(const ModelView& model) { shard_model(model); }

bool is_paused() { return Scope::is_paused(); }

DeclaringScope::DeclaringScope(const std::optional<Config>& config, const InitOptions& options,
                               bool follows_rank_0) {
  ShardingSpec spec = scope_spec(config ? config->settings() : Settings{}, options);
  spec.is_declared = true;
  spec.follows_rank_0 = spec.follows_rank_0 || follows_rank_0;
  scope_ = std::make_unique<Scope>(std::move(spec));
}

DeclaringScope::~DeclaringScope() = default;

std::string strict_json(const std::string& text) {
  return compact_json(parse_relaxed_json(text, "the config"));
}

TrainingPlan plan_of(const Config& config, const AutoValues& automatic) {
  return make_plan(config.settings(), automatic, world_size());
}

void take_part_in(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
  Job::take_part_in({store, rank, size});
}

void exit_job(bool succeeded) { Schedule::get().exit(succeeded); }

void note_interrupt() { Interrupt::note(); }

}  // namespace zeroshard::binding
