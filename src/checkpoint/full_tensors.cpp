#include "checkpoint/full_tensors.h"

#include <ranges>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "checkpoint/base_model.h"
#include "checkpoint/record.h"

namespace zeroshard {

ExportBuckets::ExportBuckets(ModelTensors& model, DerivedTensors tensors, DerivedTensor::Call call,
                             int64_t bucket_bytes)
    : model_(model), tensors_(std::move(tensors)), call_(std::move(call)) {
  // A source travels in the dtype that is wanted, unless that would round it more than once.
  ModelTensors::Wanted dtypes;
  for (const DerivedTensor& tensor : tensors_) {
    for (const std::string& source : tensor.sources()) {
      const auto [entry, is_new] = dtypes.emplace(source, tensor.dtype);
      if (tensor.computes() || entry->second != tensor.dtype)
        entry->second = model.precise_dtype(source);
    }
  }
  int64_t filled = 0;
  buckets_.emplace_back();
  for (const DerivedTensor& tensor : tensors_) {
    int64_t all = 0;
    int64_t added = 0;
    for (const std::string& source : tensor.sources()) {
      const auto bytes =
          static_cast<int64_t>(model.numel(source) * at::elementSize(dtypes[source]));
      all += bytes;
      added += buckets_.back().contains(source) ? 0 : bytes;
    }
    if (filled > 0 && added > 0 && filled + added > bucket_bytes) {
      buckets_.emplace_back();
      filled = all;
    } else {
      filled += added;
    }
    for (const std::string& source : tensor.sources()) buckets_.back()[source] = dtypes[source];
    bucket_of_.push_back(buckets_.size() - 1);
  }
}

Elements ExportBuckets::reach(size_t index) {
  if (std::exchange(present_, bucket_of_[index]) != bucket_of_[index])
    model_.hold(buckets_[bucket_of_[index]]);
  return tensors_[index].evaluate([this](const std::string& name) { return model_.values(name); },
                                  call_);
}

void sort_by_source(DerivedTensors& tensors, const DerivedTensors& model) {
  std::map<std::string, size_t> places;
  for (const DerivedTensor& tensor : model) places.emplace(tensor.name, places.size());
  std::map<std::pair<size_t, std::string>, DerivedTensor> sorted;
  for (DerivedTensor& tensor : tensors) {
    size_t first = places.size();
    for (const std::string& source : tensor.sources()) {
      if (const auto found = places.find(source); found != places.end())
        first = std::min(first, found->second);
    }
    const std::pair key(first, tensor.name);
    if (!sorted.emplace(key, std::move(tensor)).second)
      fail("two tensors would be saved as ", key.second, ". Rename one.");
  }
  tensors.clear();
  for (auto& [key, tensor] : sorted) tensors.push_back(std::move(tensor));
}

void convert_to(DerivedTensors& tensors, at::ScalarType dtype, const std::set<std::string>& kept) {
  if (!at::isFloatingType(dtype))
    fail("cannot write weights as ", dtype, ". Choose a floating-point dtype.");
  for (DerivedTensor& tensor : tensors) {
    const bool is_kept = std::ranges::any_of(
        tensor.sources(), [&](const std::string& source) { return kept.contains(source); });
    if (at::isFloatingType(tensor.dtype) && !is_kept) tensor.dtype = dtype;
  }
}

void FullTensors::State::start(DerivedTensors tensors, DerivedTensor::Call call,
                               const FullTensorOptions& given) {
  options_ = given;
  buckets_.emplace(model, std::move(tensors), std::move(call), given.bucket_bytes);
}

at::Tensor FullTensors::State::make_whole(size_t index) {
  const DerivedTensor& tensor = buckets_->tensors()[index];
  const Elements values = buckets_->reach(index);
  const Group* group = model.group();
  const at::Device device = options_.device.value_or(group != nullptr ? group->device() : at::kCPU);
  // What has been gathered is a copy already.
  if (values.memory && group != nullptr)
    return values.memory().to(device, tensor.dtype).view(tensor.shape);
  const at::Tensor whole = at::empty({values.numel}, at::dtype(tensor.dtype).device(device));
  values.read(whole, 0);
  return whole.view(tensor.shape);
}

std::optional<FullTensor> FullTensors::State::next() {
  const PlainTensors plain;
  const Group* group = model.group();
  const bool keeps = !options_.rank0_only || group == nullptr || group->rank() == 0;
  for (; aliases_.empty() && buckets_ && next_ < buckets_->tensors().size(); ++next_) {
    if (!keeps) {
      buckets_->reach(next_);
      continue;
    }
    const DerivedTensor& tensor = buckets_->tensors()[next_];
    const at::Tensor whole = make_whole(next_);
    for (const std::string& alias : tensor.aliases | std::views::reverse)
      aliases_.emplace_back(alias, whole);
    aliases_.emplace_back(tensor.name, whole);
  }
  if (aliases_.empty()) return std::nullopt;
  FullTensor tensor = std::move(aliases_.back());
  aliases_.pop_back();
  return tensor;
}

std::optional<FullTensor> FullTensors::next() {
  std::optional<FullTensor> tensor = state_ ? state_->next() : std::nullopt;
  if (!tensor) state_.reset();
  return tensor;
}

FullTensors full_tensors(const ModelView& model, const FullTensorOptions& options,
                         const fs::path& scratch) {
  const auto state = std::make_shared<FullTensors::State>(model, "full_tensors");
  const auto choose = [&] {
    DerivedTensors tensors = state->model.tensors();
    std::map<std::string, json::value> merged;
    if (options.merge)
      merged = merge_adapters(describe_adapters(model, state->model.parameters()), tensors);
    const std::optional<ModelFolder> folder = publish(model, scratch, options.merge);
    if (folder) {
      tensors.clear();
      for (const WeightsFile& file : folder->weights) {
        // PEFT keeps each further adapter in a subfolder.
        for (const DerivedTensor& tensor : file.tensors)
          tensors.emplace_back(tensor).name = fs::path(file.name).parent_path() / tensor.name;
      }
      sort_by_source(tensors, state->model.tensors());
    }
    if (options.dtype) convert_to(tensors, *options.dtype, model.kept_in_fp32(*options.dtype));
    for (DerivedTensor& tensor : tensors) tensor.substitute(merged);
    state->start(std::move(tensors), folder ? folder->call : nullptr, options);
  };
  Group* group = state->model.group();
  group != nullptr ? group->run_or_fail_all("full_tensors", choose) : choose();
  return FullTensors(state);
}

FullTensors full_tensors(ModuleRef module, const FullTensorOptions& options) {
  return full_tensors(view_of(module.get()), options, {});
}

}  // namespace zeroshard
