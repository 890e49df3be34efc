// Copies of an engine's tensors, whole or by shard, and loading them back.

#include <set>

#include "base/plain_tensors.h"
#include "dispatch/scope.h"
#include "engine/state.h"

namespace zeroshard {
namespace {

constexpr const char* kFlatKey = "flat_parameters";

at::Tensor copy_to(const at::Tensor& tensor, at::Device device, at::ScalarType dtype) {
  return tensor.to(device, dtype, /*non_blocking=*/false, /*copy=*/true);
}

at::Device state_device(const Engine::State& state) {
  return state.settings.offload_optimizer ? at::kCPU : state.groups.device();
}

/// A tied parameter may come under any of its names.
const at::Tensor* find_any(const StateDict& dict, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (const at::Tensor* found = dict.find(name)) return found;
  }
  return nullptr;
}

/// The dict's values, which may themselves be paged, as plain tensors.
StateDict plain_values(const StateDict& dict) {
  const Scope pause(std::nullopt);
  const c10::NoGradGuard no_grad;
  StateDict plain;
  for (const auto& item : dict) {
    const at::Tensor& value = item.value();
    if (!value.defined()) fail("the state dict's ", item.key(), " is undefined. Remove the key.");
    plain.insert(item.key(),
                 Page::of(value) != nullptr ? at::empty_like(value).copy_(value) : value);
  }
  return plain;
}

struct Expected {
  std::vector<std::string> names;
  Shape shape;
};

void check_keys(const StateDict& dict, const std::vector<Expected>& expected, bool strict) {
  std::vector<std::string> missing;
  std::set<std::string> known;
  for (const auto& [names, shape] : expected) {
    known.insert(names.begin(), names.end());
    const at::Tensor* value = find_any(dict, names);
    if (value == nullptr) {
      missing.push_back(names.front());
    } else if (value->sizes() != shape) {
      fail("the state dict's ", names.front(), " has shape ", value->sizes(), " where ",
           at::IntArrayRef(shape),
           " is needed. Check that it is for this model and, if it is a "
           "local one, for this rank and world size.");
    }
  }
  std::vector<std::string> unexpected = dict.keys();
  std::erase_if(unexpected, [&](const std::string& key) { return known.contains(key); });
  if (strict && (!missing.empty() || !unexpected.empty())) {
    fail("the state dict does not match the model. Missing: [", listing(missing),
         "]. Unexpected: [", listing(unexpected),
         "]. Rename the keys, or load a whole dict with strict = false.");
  }
}

std::vector<Expected> expected_buffers(const NamedTensors& buffers) {
  std::vector<Expected> expected;
  for (const auto& [name, buffer] : buffers) expected.push_back({{name}, buffer.sizes().vec()});
  return expected;
}

}  // namespace

StateDict Engine::state_dict(const StateDictOptions& options) {
  const PlainTensors plain;
  Group& group = state_->groups.all;
  group.all_gather_object("", "engine.state_dict");
  const at::Device device = options.device.value_or(state_device(*state_));
  const bool keeps = !options.rank0_only || group.rank() == 0;

  std::unordered_map<std::string, at::Tensor> values;
  for (const ParameterState& slot : state_->slots) {
    const at::Tensor whole = gather_unsplit(*slot.page, slot.weight(), slot.page->label());
    if (!keeps) continue;
    const at::Tensor value = whole.to(device, slot.master_dtype);
    for (const std::string& name : slot.names) values[name] = value;
  }
  std::vector<at::Tensor> copies;
  for (const auto& [name, buffer] : list_buffers(*state_->model)) {
    const bool widened = state_->settings.buffer_dtype && state_->settings.master_weights &&
                         at::isReducedFloatingType(buffer.scalar_type());
    values[name] =
        copy_to(buffer, device, widened ? at::kFloat : buffer.scalar_type()).contiguous();
    copies.push_back(values[name]);
  }
  group.broadcast_coalesced(copies, "take rank 0's buffers");
  group.confirm("engine.state_dict");

  StateDict dict;
  if (!keeps) return dict;
  for (const auto& named : {state_->model->named_parameters(), state_->model->named_buffers()}) {
    for (const auto& item : named) {
      if (!values.contains(item.key())) {
        fail(item.key(), " was added to the model after its engine was made. Make a new engine.");
      }
      dict.insert(item.key(), values[item.key()]);
    }
  }
  return dict;
}

void Engine::load_state_dict(const StateDict& state, const LoadStateDictOptions& options) {
  Group& group = state_->groups.all;
  const bool reads = !options.rank0_only || group.rank() == 0;
  const NamedTensors buffers = list_buffers(*state_->model);
  std::vector<Expected> expected = expected_buffers(buffers);
  for (const ParameterState& slot : state_->slots)
    expected.push_back({slot.names, slot.split().shape});
  StateDict dict;
  group.run_or_fail_all("engine.load_state_dict", [&] {
    if (reads) check_keys(dict = plain_values(state), expected, options.strict);
    state_->prepare_to_write("engine.load_state_dict");
  });

  const PlainTensors plain;
  std::string present;
  for (const Expected& entry : expected)
    present += find_any(dict, entry.names) != nullptr ? '1' : '0';
  if (options.rank0_only) present = group.all_gather_object(present, "find rank 0's keys").front();
  size_t index = 0;
  const auto next_value = [&](at::ScalarType dtype) {
    const auto& [names, shape] = expected[index];
    if (present[index++] == '0') return at::Tensor();
    if (!options.rank0_only) return *find_any(dict, names);
    const at::Tensor value =
        reads ? find_any(dict, names)->to(dtype).contiguous() : at::empty(shape, dtype);
    group.broadcast_coalesced({value}, "take rank 0's " + names.front());
    return value;
  };
  for (const auto& [name, buffer] : buffers) {
    if (const at::Tensor value = next_value(buffer.scalar_type()); value.defined())
      buffer.copy_(value);
  }
  for (ParameterState& slot : state_->slots) {
    const at::Tensor value = next_value(slot.master_dtype);
    if (!value.defined()) continue;
    const at::Tensor own = view_of_slice(slot.split(), value.contiguous());
    State::assign(slot, slice(own.reshape(-1), slot.page->range()));
  }
  state_->publish();
}

StateDict Engine::local_state_dict(const LocalStateDictOptions& options) const {
  const PlainTensors plain;
  const at::Device device = state_device(*state_);
  StateDict dict;
  std::vector<at::Tensor> shards;
  for (const ParameterState& slot : state_->slots) {
    shards.push_back(copy_to(slot.weight(), device, slot.master_dtype));
    if (options.flat) continue;
    for (const std::string& name : slot.names) dict.insert(name, shards.back());
  }
  if (options.flat) dict.insert(kFlatKey, shards.empty() ? at::empty({0}) : at::cat(shards));
  for (const auto& [name, buffer] : list_buffers(*state_->model)) {
    dict.insert(name, copy_to(buffer, device, buffer.scalar_type()));
  }
  return dict;
}

void Engine::load_local_state_dict(const StateDict& state) {
  const NamedTensors buffers = list_buffers(*state_->model);
  const bool flat = state.contains(kFlatKey);
  std::vector<Expected> expected = expected_buffers(buffers);
  int64_t total = 0;
  for (const ParameterState& slot : state_->slots) {
    if (!flat) expected.push_back({slot.names, {slot.page->range().size()}});
    total += slot.page->range().size();
  }
  if (flat) expected.push_back({{kFlatKey}, {total}});
  StateDict dict;
  state_->groups.all.run_or_fail_all("engine.load_local_state_dict", [&] {
    check_keys(dict = plain_values(state), expected, /*strict=*/true);
    state_->prepare_to_write("engine.load_local_state_dict");
  });

  const PlainTensors plain;
  int64_t offset = 0;
  for (ParameterState& slot : state_->slots) {
    const int64_t count = slot.page->range().size();
    State::assign(slot,
                  flat ? dict[kFlatKey].narrow(0, offset, count) : *find_any(dict, slot.names));
    offset += count;
  }
  for (const auto& [name, buffer] : buffers) buffer.copy_(dict[name]);
  state_->publish();
}

torch::Tensor Engine::gradient(const torch::Tensor& parameter) {
  const PlainTensors plain;
  const ParameterState& slot = state_->slot_of(parameter, "engine.gradient");
  state_->reducer.flush();
  const int64_t count = slot.page->range().size();
  const at::ScalarType dtype = at::promote_types(slot.master_dtype, at::kFloat);
  const at::Tensor local =
      slot.has_gradient ? slot.gradient.narrow(0, 0, count).to(dtype) : at::zeros({count}, dtype);
  at::Tensor whole = gather_unsplit(*slot.page, local, "the gradient of " + slot.page->label());
  state_->groups.all.confirm("engine.gradient");
  return whole.mul_(state_->gradient_scale());
}

StateDict Engine::optimizer_state(const torch::Tensor& parameter) {
  const PlainTensors plain;
  const ParameterState& slot = state_->slot_of(parameter, "engine.optimizer_state");
  StateDict dict;
  for (const auto& [name, local] : Optimizer::state(slot)) {
    dict.insert(name, local.dim() == 0 ? local
                                       : gather_unsplit(*slot.page, local,
                                                        text(name, " of ", slot.page->label())));
  }
  state_->groups.all.confirm("engine.optimizer_state");
  return dict;
}

}  // namespace zeroshard
