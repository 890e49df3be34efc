#include "engine/state_dict.h"

#include <set>

#include "base/json.h"
#include "base/plain_tensors.h"
#include "checkpoint/full_tensors.h"
#include "comm/held_tensors.h"
#include "comm/schedule.h"
#include "dispatch/scope.h"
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

at::Device state_dict_device(const OwnedModel& model) {
  return model.plan().offloads_optimizer() ? at::kCPU : model.groups().device();
}

}  // namespace

StateDict state_dict(const OwnedModel& model, const StateDictOptions& options) {
  FullTensors::State all(model.view(), "engine.state_dict");
  DerivedTensors tensors = all.model.tensors();
  for (size_t i = 0; i < tensors.size(); ++i) {
    at::ScalarType& dtype = tensors[i].dtype;
    if (i < model.parameters().size()) {
      dtype = dtype_in_dict(model.plan(), model.parameters()[i]);
    } else if (model.plan().buffer_dtype && model.plan().master_weights &&
               at::isReducedFloatingType(dtype)) {
      dtype = at::kFloat;
    }
  }
  all.start(tensors, nullptr,
            {.device = options.device.value_or(state_dict_device(model)),
             .rank0_only = options.rank0_only});
  std::unordered_map<std::string, at::Tensor> values;
  while (const auto tensor = all.next()) values.insert(*tensor);

  StateDict dict;
  if (values.empty()) return dict;
  for (const auto& named : {model.view().parameters(), model.view().buffers()}) {
    for (const auto& [name, tensor] : named) dict.insert(name, values.at(name));
  }
  return dict;
}

void load_state_dict(OwnedModel& model, const StateDict& given,
                     const LoadStateDictOptions& options) {
  Group& group = model.groups().all;
  const bool reads = !options.rank0_only || group.rank() == 0;
  const NamedTensors buffers = list_buffers(model.view());
  std::vector<Expected> expected =
      expected_buffers(buffers, compare_buffer_shapes(buffers, model.record().resized(buffers),
                                                      group, "engine.load_state_dict"));
  for (const ParameterState& state : model.parameters())
    expected.push_back({state.names, state.slice().shape});
  StateDict dict;
  group.run_or_fail_all("engine.load_state_dict", [&] {
    model.refuse_if_model_changed();
    if (reads) check_keys(dict = plain_values(given), expected, options.strict);
  });
  model.before_write("engine.load_state_dict");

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
  for (const ParameterState& state : model.parameters()) {
    const at::Tensor value = next_value(model.plan().master_dtype(state.sharded->dtype()));
    if (!value.defined()) continue;
    const at::Tensor own = view_of_slice(state.slice(), value.contiguous());
    state.assign(slice(own.reshape(-1), state.sharded->range()));
  }
  model.after_write();
}

StateDict local_state_dict(const OwnedModel& model, const LocalStateDictOptions& options) {
  model.refuse_if_model_changed();
  const PlainTensors plain;
  const at::Device place = state_dict_device(model);
  StateDict dict;
  std::vector<at::Tensor> shards;
  for (const ParameterState& state : model.parameters()) {
    shards.push_back(copy_to(state.weight().load(), place, dtype_in_dict(model.plan(), state)));
    if (options.flat) continue;
    for (const std::string& name : state.names) dict.insert(name, shards.back());
  }
  if (options.flat) dict.insert(kFlatKey, shards.empty() ? at::empty({0}) : at::cat(shards));
  for (const auto& [name, buffer] : list_buffers(model.view())) {
    dict.insert(name, copy_to(buffer, place, buffer.scalar_type()));
  }
  return dict;
}

void load_local_state_dict(OwnedModel& model, const StateDict& given) {
  const NamedTensors buffers = list_buffers(model.view());
  const bool flat = given.contains(kFlatKey);
  std::vector<Expected> expected = expected_buffers(
      buffers, compare_buffer_shapes(buffers, model.record().resized(buffers), model.groups().all,
                                     "engine.load_local_state_dict"));
  int64_t total = 0;
  for (const ParameterState& state : model.parameters()) {
    if (!flat) expected.push_back({state.names, {state.sharded->range().size()}});
    total += state.sharded->range().size();
  }
  if (flat) expected.push_back({{kFlatKey}, {total}});
  StateDict dict;
  model.groups().all.run_or_fail_all("engine.load_local_state_dict", [&] {
    model.refuse_if_model_changed();
    check_keys(dict = plain_values(given), expected, /*strict=*/true);
  });
  model.before_write("engine.load_local_state_dict");

  const PlainTensors plain;
  int64_t offset = 0;
  for (const ParameterState& state : model.parameters()) {
    const int64_t count = state.sharded->range().size();
    state.assign(flat ? dict[kFlatKey].narrow(0, offset, count) : *find_any(dict, state.names));
    offset += count;
  }
  for (const auto& [name, buffer] : buffers) assign_buffer(buffer, dict[name]);
  model.after_write();
}

ParameterState& trained_state_of(const OwnedModel& model, const at::Tensor& parameter,
                                 std::string_view use) {
  const auto found = model.index().find(ShardedParameter::of(parameter));
  if (found == model.index().end() ||
      !(found->second->optimizer.prepared || found->second->requires_grad())) {
    fail(use, " needs a parameter that this engine trains, but this tensor is ",
         found == model.index().end() ? "not in its model." : "frozen.");
  }
  return *found->second;
}

StateDict optimizer_state(const OwnedModel& model, const at::Tensor& parameter) {
  const Together together(model.groups().all, "engine.optimizer_state");
  const PlainTensors plain;
  // The optimizer of a plain loop may list frozen parameters.
  const auto found = model.index().find(ShardedParameter::of(parameter));
  const bool is_listed = found != model.index().end() && !found->second->is_excluded;
  if (is_listed && !found->second->optimizer.prepared)
    return StateDict();  // NOLINT(modernize-return-braced-init-list)
  const ParameterState& state = trained_state_of(model, parameter, "engine.optimizer_state");
  const std::string& label = state.sharded->label();
  Group& all = model.groups().all;
  StateDict dict;
  NamedTensors own;
  for (const auto& [name, local] : state.optimizer.by_name()) {
    if (state.optimizer.owner) {
      own.emplace_back(name, local.tensor());
    } else {
      dict.insert(name, local.is_scalar() ? local.tensor().clone()
                                          : gather_full_tensor(state.sharded->layout(), local,
                                                               text(name, " of ", label)));
    }
  }
  if (state.optimizer.owner) {
    for (const auto& [name, values, rank] :
         list_on_all_ranks(own, all, "list the state of " + label)) {
      const at::Tensor& copy =
          dict.insert(name, at::empty(values.sizes(), values.options().device(all.device())));
      if (rank == all.rank()) copy.copy_(values);
      all.broadcast(copy.view(-1).view(at::kByte), rank, text(name, " of ", label)).wait();
    }
  }
  all.confirm("engine.optimizer_state");
  return dict;
}

NamedVectors own_part_of_state(const ParameterState& state, const NamedTensors& whole) {
  // PyTorch's optimizers keep these for each parameter, and not for each element.
  const std::set<std::string> numbers{"step", "mu", "mu_product", "eta"};
  const ShardedParameter& parameter = *state.sharded;
  const OptimizerState& optimizer = state.optimizer;
  StateDict given;
  for (const auto& [name, values] : whole) given.insert(name, values);
  given = plain_values(given);
  const PlainTensors plain;
  NamedVectors own;
  if (optimizer.owner && optimizer.owner != parameter.groups().all.rank()) return own;
  for (const auto& item : given) {
    const at::Tensor& values = item.value();
    const bool has_shape = values.sizes() == state.slice().shape;
    if (optimizer.owner || (values.dim() == 0 && (!has_shape || numbers.contains(item.key())))) {
      own.emplace_back(item.key(), values.clone());
    } else if (has_shape) {
      const at::Tensor all = view_of_slice(state.slice(), values.contiguous()).reshape(-1);
      own.emplace_back(item.key(), slice(all, parameter.range()).clone());
    } else {
      fail("the optimizer's ", item.key(), " for ", parameter.label(), " has the shape ",
           values.sizes(),
           ", which is not the parameter's. Check that the state is for this model.");
    }
  }
  return own;
}

}  // namespace zeroshard
