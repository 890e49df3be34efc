#include "checkpoint/model_tensors.h"

#include <ATen/ATen.h>

#include "base/notice.h"
#include "base/plain_tensors.h"
#include "comm/schedule.h"
#include "model/shard_model.h"
#include "parameter/full_tensor.h"
#include "parameter/owner.h"

namespace zeroshard {
namespace {

// What the first rank says in place of a list of tensors.
constexpr const char* kGoesOn = "goes on";
constexpr const char* kHasEnded = "has ended";

LocalVector precise_shard(const ShardedParameter& parameter) {
  ParameterOwner* owner = parameter.owner();
  return owner != nullptr ? owner->master(parameter) : parameter.shard();
}

}  // namespace

ModelTensors::ModelTensors(const ModelView& model, std::string use)
    : use_(std::move(use)), parameters_(list_parameters(model)) {
  if (!is_plain(parameters_)) {
    group_ = &groups_of_model(parameters_).all;
    // Check that every rank has made this call, before a gather could pair with another call.
    group_->run_or_fail_all(use_, [&] {
      for (const ParameterOwner* owner : owners_of(parameters_)) owner->refuse_if_model_changed();
    });
    prepare_to_read(model, parameters_, use_);
  }
  for (const ModelParameter& parameter : parameters_) {
    const ParameterOwner* owner = parameter.sharded ? parameter.sharded->owner() : nullptr;
    tensors_.push_back({parameter.names.front(),
                        owner != nullptr ? owner->given_dtype(*parameter.sharded)
                                         : parameter.leaves.front().scalar_type(),
                        parameter.slice().shape,
                        json::value(parameter.names.front()),
                        {parameter.names.begin() + 1, parameter.names.end()}});
  }
  buffers_ = list_buffers(model);
  std::ranges::copy_if(model.extra_state(), std::back_inserter(buffers_),
                       [](const auto& each) { return !each.first.ends_with(kPickleSuffix); });
  check_buffers(buffers_);
  const PlainTensors plain;
  const std::vector<BufferShape> shapes = group_ != nullptr
                                              ? compare_buffer_shapes(buffers_, {}, *group_, use_)
                                              : std::vector<BufferShape>();
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const auto& [name, buffer] = buffers_[i];
    tensors_.push_back({name, buffer.scalar_type(),
                        group_ != nullptr ? shapes[i].of_first_rank : buffer.sizes().vec(),
                        json::value(name)});
  }
  for (size_t i = 0; i < tensors_.size(); ++i) {
    indices_[tensors_[i].name] = i;
    for (const std::string& alias : tensors_[i].aliases) indices_[alias] = i;
  }
}

size_t ModelTensors::index_of(const std::string& name) const {
  const auto found = indices_.find(name);
  if (found == indices_.end()) fail("the model has no tensor ", name, ".");
  return found->second;
}

int64_t ModelTensors::numel(const std::string& name) const {
  return element_count(tensors_[index_of(name)].shape);
}

bool ModelTensors::is_read_from_origin(size_t index) const {
  if (!prefers_origins_ || index >= parameters_.size()) return false;
  const ShardedParameter& parameter = *parameters_[index].sharded;
  const bool is_rounded =
      parameter.spec().encoding ||
      at::elementSize(tensors_[index].dtype) > at::elementSize(precise_shard(parameter).dtype());
  return is_rounded && !parameters_[index].requires_grad();
}

at::ScalarType ModelTensors::precise_dtype(const std::string& name) const {
  const size_t index = index_of(name);
  if (group_ == nullptr || index >= parameters_.size()) return tensors_[index].dtype;
  return is_read_from_origin(index) ? at::kFloat
                                    : precise_shard(*parameters_[index].sharded).dtype();
}

std::string ModelTensors::exchange(const std::string& message) {
  const std::vector<std::string> messages = group_->all_gather_object(message, use_);
  last_exchange_ = std::chrono::steady_clock::now();
  if (!is_led_ && std::ranges::count(messages, messages.front()) < std::ssize(messages))
    fail("the ranks want different tensors in ", use_, ". Give every rank the same options.");
  return messages.front();
}

void ModelTensors::hold(const Wanted& wanted) {
  std::map<size_t, at::ScalarType> in_order;
  for (const auto& [name, dtype] : wanted) in_order[index_of(name)] = dtype;
  if (group_ == nullptr) {
    const PlainTensors plain;
    held_.clear();
    for (const auto& [index, dtype] : in_order) {
      const at::Tensor& tensor = index < parameters_.size()
                                     ? parameters_[index].leaves.front()
                                     : buffers_[index - parameters_.size()].second;
      held_[index] = tensor.detach().reshape(-1);
    }
    return;
  }
  json::array list;
  for (const auto& [index, dtype] : in_order) list.push_back({index, static_cast<int>(dtype)});
  exchange(json::serialize(list));
  gather(list);
}

void ModelTensors::gather(const json::array& list) {
  std::optional<Together> together;
  if (group_ != nullptr) together.emplace(*group_, use_);
  const PlainTensors plain;
  std::map<size_t, at::ScalarType> missing;
  for (const json::value& each : list)
    missing[each.at(0).to_number<size_t>()] =
        static_cast<at::ScalarType>(each.at(1).to_number<int>());
  std::erase_if(held_, [&](const auto& each) {
    const auto found = missing.find(each.first);
    return found == missing.end() || found->second != each.second.scalar_type();
  });
  std::erase_if(missing, [&](const auto& each) { return held_.contains(each.first); });

  // The files may have changed since the origins were last checked.
  std::vector<ParameterPtr> rounded;
  for (const auto& [index, dtype] : missing) {
    if (!is_read_from_origin(index)) continue;
    std::optional<Origin> origin =
        rounded.emplace_back(parameters_[index].sharded)->provenance().origin;
    if (origin) origin->is_checked = false;
    rounded.back()->provenance().origin = origin;
  }
  check_origins(rounded, *group_, origin_files_);

  std::vector<FullTensorRequest> requests;
  std::vector<at::Tensor> buffers;
  for (const auto& [index, dtype] : missing) {
    if (index >= parameters_.size()) {
      const at::Tensor& own = buffers_[index - parameters_.size()].second;
      const at::Tensor& copy =
          buffers.emplace_back(at::empty(tensors_[index].shape, own.options().dtype(dtype)));
      if (own.sizes() == copy.sizes()) copy.copy_(own);
      held_[index] = copy.view(-1);
      continue;
    }
    const ShardedParameter& parameter = *parameters_[index].sharded;
    const bool has_origin = is_read_from_origin(index) && parameter.provenance().origin;
    const bool is_stored = has_origin && parameter.provenance().origin->is_lasting;
    if (has_origin && !is_stored && !std::exchange(has_lost_origin_, true) && group_->rank() == 0) {
      print_notice(parameter.provenance().origin->source,
                   " is no longer the model's base, so the frozen weights are "
                   "written with the rounding that they have in memory.");
    }
    requests.push_back({parameter.layout(),
                        is_stored ? origin_files_.shard_of(parameter) : precise_shard(parameter),
                        dtype, parameter.label()});
  }
  for (auto next = missing.begin(); const at::Tensor& whole : gather_full_tensors(requests))
    held_[next++->first] = whole.view(-1);
  if (!buffers.empty()) group_->broadcast_coalesced(buffers, "take rank 0's buffers");
  if (!missing.empty()) group_->confirm(use_);
}

Elements ModelTensors::values(const std::string& name) const {
  return Elements::in(numel(name), [this, index = index_of(name)] { return held_.at(index); });
}

void ModelTensors::lead(const std::function<void()>& work) {
  if (group_ == nullptr) return work();
  is_led_ = true;
  group_->run_or_fail_all(use_, [&] {
    if (group_->rank() != 0) {
      for (std::string message; (message = exchange("")) != kHasEnded;) {
        if (message != kGoesOn) gather(json::parse(message).as_array());
      }
      return;
    }
    try {
      work();
    } catch (...) {
      exchange(kHasEnded);
      throw;
    }
    exchange(kHasEnded);
  });
}

void ModelTensors::go_on() {
  constexpr std::chrono::milliseconds kInterval(250);
  if (is_led_ && std::chrono::steady_clock::now() - last_exchange_ > kInterval) exchange(kGoesOn);
}

}  // namespace zeroshard
