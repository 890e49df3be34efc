// Copies of an engine's tensors, in full or by shard, and loading such copies back.

#include <numeric>
#include <set>

#include "base/json.h"
#include "base/plain_tensors.h"
#include "checkpoint/full_tensors.h"
#include "dispatch/scope.h"
#include "engine/state.h"
#include "model/buffers.h"
#include "parameter/full_tensor.h"

namespace zeroshard {
namespace {

constexpr const char* kFlatKey = "flat_parameters";

at::Tensor copy_to(const at::Tensor& tensor, at::Device device, at::ScalarType dtype) {
  return tensor.to(device, dtype, /*non_blocking=*/false, /*copy=*/true);
}

/// Unless the config names a 16-bit precision, a parameter with no master keeps its own dtype.
at::ScalarType dtype_in_dict(const TrainingPlan& plan, const ParameterState& state) {
  const at::ScalarType own = state.sharded->dtype();
  const bool is_widened = plan.compute_dtype != at::kFloat || state.optimizer.master.defined();
  return is_widened ? plan.master_dtype(own) : own;
}

/// A tied parameter may come under any of its names.
const at::Tensor* find_any(const StateDict& dict, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (const at::Tensor* found = dict.find(name)) return found;
  }
  return nullptr;
}

/// Copies those of the dict's values that are sharded or deferred into ordinary tensors.
StateDict plain_values(const StateDict& dict) {
  const Scope pause(std::nullopt);
  const c10::NoGradGuard no_grad;
  StateDict plain;
  for (const auto& item : dict) {
    const at::Tensor& value = item.value();
    if (!value.defined()) fail("the state dict's ", item.key(), " is undefined. Remove the key.");
    if (!has_dense_values(value))
      fail("the state dict's ", item.key(),
           " is sparse, quantized, nested or on the meta device. Give a dense tensor with values.");
    plain.insert(item.key(),
                 ManagedStorage::of(value) != nullptr ? at::empty_like(value).copy_(value) : value);
  }
  return plain;
}

/// An entry that a state dict should have.
struct Expected {
  std::vector<std::string> names;
  Shape shape;
  bool resizable = false;  // The entry is a buffer that takes the shape of the given value.
  bool is_complex = false;
};

void check_keys(const StateDict& dict, const std::vector<Expected>& expected, bool strict) {
  std::vector<std::string> missing;
  std::set<std::string> known;
  for (const auto& [names, shape, resizable, is_complex] : expected) {
    known.insert(names.begin(), names.end());
    const at::Tensor* value = find_any(dict, names);
    if (value == nullptr) {
      missing.push_back(names.front());
    } else if (value->is_complex() && !is_complex) {
      fail("the state dict's ", names.front(),
           " is complex, and the model's is real. Check that it is for this model.");
    } else if (value->sizes() != shape && !resizable) {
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

std::vector<Expected> expected_buffers(const NamedTensors& buffers,
                                       const std::vector<BufferShape>& shapes) {
  std::vector<Expected> expected;
  for (const auto& [name, buffer] : buffers)
    expected.push_back(
        {{name}, buffer.sizes().vec(), shapes[expected.size()].varies, buffer.is_complex()});
  return expected;
}

}  // namespace

at::Device Engine::State::state_dict_device() const {
  return plan_.offloads_optimizer() ? at::kCPU : device();
}

StateDict Engine::State::state_dict(const StateDictOptions& options) const {
  FullTensors::State all(model_, "engine.state_dict");
  DerivedTensors tensors = all.model.tensors();
  for (size_t i = 0; i < tensors.size(); ++i) {
    at::ScalarType& dtype = tensors[i].dtype;
    if (i < parameters_.size()) {
      dtype = dtype_in_dict(plan_, parameters_[i]);
    } else if (plan_.buffer_dtype && plan_.master_weights && at::isReducedFloatingType(dtype)) {
      dtype = at::kFloat;
    }
  }
  all.start(
      tensors, nullptr,
      {.device = options.device.value_or(state_dict_device()), .rank0_only = options.rank0_only});
  std::unordered_map<std::string, at::Tensor> values;
  while (const auto tensor = all.next()) values.insert(*tensor);

  StateDict dict;
  if (values.empty()) return dict;
  for (const auto& named : {model_.parameters(), model_.buffers()}) {
    for (const auto& [name, tensor] : named) dict.insert(name, values.at(name));
  }
  return dict;
}

void Engine::State::load_state_dict(const StateDict& given, const LoadStateDictOptions& options) {
  Group& group = groups_.all;
  const bool reads = !options.rank0_only || group.rank() == 0;
  const NamedTensors buffers = list_buffers(model_);
  std::vector<Expected> expected = expected_buffers(
      buffers,
      compare_buffer_shapes(buffers, record_.resized(buffers), group, "engine.load_state_dict"));
  for (const ParameterState& state : parameters_)
    expected.push_back({state.names, state.slice().shape});
  StateDict dict;
  group.run_or_fail_all("engine.load_state_dict", [&] {
    record_.check(model_);
    if (reads) check_keys(dict = plain_values(given), expected, options.strict);
    before_write("engine.load_state_dict");
  });

  const PlainTensors plain;
  // For each expected entry: the shape that it has in the dict, or null if the dict lacks it.
  json::value shapes = json::array();
  for (const Expected& entry : expected) {
    const at::Tensor* value = find_any(dict, entry.names);
    shapes.get_array().push_back(value != nullptr ? json::value_from(value->sizes().vec())
                                                  : json::value());
  }
  if (options.rank0_only)
    shapes = json::parse(
        group.all_gather_object(reads ? json::serialize(shapes) : "", "find rank 0's keys")
            .front());
  size_t index = 0;
  // Returns the value of the next expected entry, or an undefined tensor if the dict lacks it.
  const auto next_value = [&](at::ScalarType dtype) {
    const std::vector<std::string>& names = expected[index].names;
    const json::value& shape = shapes.at(index++);
    if (shape.is_null()) return at::Tensor();
    if (!options.rank0_only) return *find_any(dict, names);
    const at::Tensor value =
        reads ? find_any(dict, names)->to(dtype).resolve_neg().resolve_conj().contiguous()
              : at::empty(json::value_to<Shape>(shape), dtype);
    group.broadcast_coalesced({value}, "take rank 0's " + names.front());
    return value;
  };
  for (const auto& [name, buffer] : buffers) {
    if (const at::Tensor value = next_value(buffer.scalar_type()); value.defined())
      assign_buffer(buffer, value);
  }
  for (const ParameterState& state : parameters_) {
    const at::Tensor value = next_value(plan_.master_dtype(state.sharded->dtype()));
    if (!value.defined()) continue;
    const at::Tensor own = view_of_slice(state.slice(), value.contiguous());
    state.assign(slice(own.reshape(-1), state.sharded->range()));
  }
  after_write();
}

StateDict Engine::State::local_state_dict(const LocalStateDictOptions& options) const {
  record_.check(model_);
  const PlainTensors plain;
  const at::Device place = state_dict_device();
  StateDict dict;
  std::vector<at::Tensor> shards;
  for (const ParameterState& state : parameters_) {
    shards.push_back(copy_to(state.weight().load(), place, dtype_in_dict(plan_, state)));
    if (options.flat) continue;
    for (const std::string& name : state.names) dict.insert(name, shards.back());
  }
  if (options.flat) dict.insert(kFlatKey, shards.empty() ? at::empty({0}) : at::cat(shards));
  for (const auto& [name, buffer] : list_buffers(model_)) {
    dict.insert(name, copy_to(buffer, place, buffer.scalar_type()));
  }
  return dict;
}

void Engine::State::load_local_state_dict(const StateDict& given) {
  const NamedTensors buffers = list_buffers(model_);
  const bool flat = given.contains(kFlatKey);
  std::vector<Expected> expected =
      expected_buffers(buffers, compare_buffer_shapes(buffers, record_.resized(buffers),
                                                      groups_.all, "engine.load_local_state_dict"));
  int64_t total = 0;
  for (const ParameterState& state : parameters_) {
    if (!flat) expected.push_back({state.names, {state.sharded->range().size()}});
    total += state.sharded->range().size();
  }
  if (flat) expected.push_back({{kFlatKey}, {total}});
  StateDict dict;
  groups_.all.run_or_fail_all("engine.load_local_state_dict", [&] {
    record_.check(model_);
    check_keys(dict = plain_values(given), expected, /*strict=*/true);
    before_write("engine.load_local_state_dict");
  });

  const PlainTensors plain;
  int64_t offset = 0;
  for (const ParameterState& state : parameters_) {
    const int64_t count = state.sharded->range().size();
    state.assign(flat ? dict[kFlatKey].narrow(0, offset, count) : *find_any(dict, state.names));
    offset += count;
  }
  for (const auto& [name, buffer] : buffers) assign_buffer(buffer, dict[name]);
  after_write();
}

const ParameterState& Engine::State::trained_state_of(const at::Tensor& parameter,
                                                      std::string_view use) const {
  const auto found = index_.find(ShardedParameter::of(parameter));
  if (found == index_.end() ||
      !(found->second->optimizer.prepared || found->second->requires_grad())) {
    fail(use, " needs a parameter that this engine trains, but this tensor is ",
         found == index_.end() ? "not in its model." : "frozen.");
  }
  return *found->second;
}

at::Tensor Engine::State::gradient(const at::Tensor& parameter) {
  refuse_in_backward("engine.gradient");
  follow_zero_grad();
  const PlainTensors plain;
  const ParameterState& state = trained_state_of(parameter, "engine.gradient");
  reducer_.flush();
  reducer_.wait_for_downloads();
  const int64_t count = state.sharded->range().size();
  const at::ScalarType dtype =
      at::promote_types(plan_.master_dtype(state.sharded->dtype()), at::kFloat);
  const at::Tensor local = state.gradient.has_reduced
                               ? state.gradient.reduced[{0, count}].load().to(dtype)
                               : at::zeros({count}, dtype);
  at::Tensor whole = gather_full_tensor(state.sharded->layout(), local,
                                        "the gradient of " + state.sharded->label());
  groups_.all.confirm("engine.gradient");
  if (!accumulation_.is_weighted())
    return whole.mul_(gradient_scale(static_cast<double>(plan_.accumulation)));
  const std::vector<double> weights =
      all_gather_number(accumulation_.summary(0, true).weight, groups_.all, "add up the weights");
  const double weight = std::accumulate(weights.begin(), weights.end(), 0.0) / groups_.all.size();
  return weight > 0 ? whole.mul_(gradient_scale(weight)) : whole;
}

StateDict Engine::State::optimizer_state(const at::Tensor& parameter) const {
  const PlainTensors plain;
  const ParameterState& state = trained_state_of(parameter, "engine.optimizer_state");
  StateDict dict;
  for (const auto& [name, local] : state.optimizer.by_name()) {
    dict.insert(name, local.is_scalar()
                          ? local.tensor()
                          : gather_full_tensor(state.sharded->layout(), local,
                                               text(name, " of ", state.sharded->label())));
  }
  groups_.all.confirm("engine.optimizer_state");
  return dict;
}

}  // namespace zeroshard
