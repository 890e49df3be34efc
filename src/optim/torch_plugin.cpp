#include "optim/torch_plugin.h"

#include <typeindex>

#include <c10/util/ScopeExit.h>
#include <torch/optim.h>
#include <torch/serialize/archive.h>

#include "base/fail.h"
#include "base/plain_tensors.h"

namespace zeroshard {
namespace {

namespace optim = torch::optim;
using TorchState = std::unique_ptr<optim::OptimizerParamState>;

/// A state shows its members only to an archive.
torch::serialize::InputArchive reopened(torch::serialize::OutputArchive& written) {
  std::stringstream bytes;
  written.save_to(bytes);
  torch::serialize::InputArchive archive;
  archive.load_from(bytes);
  return archive;
}

Plugin::Traits traits_of(const optim::Optimizer& optimizer, std::optional<Plugin::Reach> reach) {
  const std::type_index type = typeid(optimizer);
  if (type == typeid(optim::LBFGS)) {
    fail(
        "LBFGS evaluates the model inside its step, with all the weights in one vector, which "
        "cannot be sharded. Choose another optimizer.");
  }
  const std::array<std::type_index, 5> elementwise{typeid(optim::Adam), typeid(optim::AdamW),
                                                   typeid(optim::SGD), typeid(optim::RMSprop),
                                                   typeid(optim::Adagrad)};
  const bool is_known = std::ranges::count(elementwise, type) > 0;
  // Another class may count its calls of `step`.
  return {c10::demangle(type.name()),
          reach.value_or(is_known ? Plugin::Reach::kElement : Plugin::Reach::kTensor), is_known};
}

/// One optimizer, which sees a *stand-in* in place of each parameter. A stand-in has values only
/// during a step.
class TorchPlugin final : public Plugin {
 public:
  TorchPlugin(TorchOptimizerPtr optimizer, TorchGroups* groups, std::optional<Reach> reach)
      : Plugin(traits_of(*optimizer, reach)),
        optimizer_(std::move(optimizer)),
        groups_(groups != nullptr ? *groups : own_groups_) {
    if (groups == nullptr) own_groups_ = std::move(optimizer_->param_groups());
    // The state of whole parameters comes back through `Item::loaded`, and here gives only its
    // class.
    if (groups != nullptr && !optimizer_->state().empty()) {
      prototype_ = optimizer_->state().begin()->second->clone();
      optimizer_->state().clear();
    }
    optimizer_->param_groups().clear();
  }

  /// For an optimizer that was made for `stand_in`, and not for the parameter itself.
  void adopt(const at::Tensor& parameter, const at::Tensor& stand_in) {
    stand_ins_[parameter.unsafeGetTensorImpl()] = stand_in;
    own_groups_.at(0).params() = {parameter};
  }

  void step(std::span<const Item> items, bool /*is_first_turn*/) override {
    for (const Item& item : items) {
      if (item.loaded) load(item);
    }
    run(items);
  }

  NamedTensors state(const at::Tensor& parameter) override {
    const auto stand_in = stand_ins_.find(parameter.unsafeGetTensorImpl());
    if (stand_in == stand_ins_.end()) return {};
    const auto found = optimizer_->state().find(stand_in->second.unsafeGetTensorImpl());
    return found != optimizer_->state().end() ? read_torch_state(*found->second) : NamedTensors();
  }

 private:
  const at::Tensor& stand_in_of(const Item& item) {
    at::Tensor& stand_in = stand_ins_[item.parameter.unsafeGetTensorImpl()];
    if (!stand_in.defined()) stand_in = item.weight.new_empty({0});
    return stand_in;
  }

  void run(std::span<const Item> items) {
    std::unordered_map<const void*, const Item*> by_parameter;
    for (const Item& item : items) by_parameter[item.parameter.unsafeGetTensorImpl()] = &item;
    TorchGroups& shown = optimizer_->param_groups();
    const auto hide = c10::make_scope_exit([&] {
      for (const Item& item : items) {
        stand_in_of(item).mutable_grad().reset();
        stand_in_of(item).set_data(item.weight.new_empty({0}));
      }
      shown.clear();
    });
    shown.reserve(groups_.size());
    for (const optim::OptimizerParamGroup& group : groups_) {
      auto& own = shown.emplace_back(std::vector<at::Tensor>(), group.options().clone());
      for (const at::Tensor& parameter : group.params()) {
        const auto found = by_parameter.find(parameter.unsafeGetTensorImpl());
        if (found == by_parameter.end()) continue;
        const at::Tensor& stand_in = own.params().emplace_back(stand_in_of(*found->second));
        stand_in.set_data(found->second->weight);
        stand_in.mutable_grad() = found->second->gradient;
        own.options().set_lr(found->second->rate);
      }
    }
    optimizer_->step();
    for (const Item& item : items) {
      if (!stand_in_of(item).is_alias_of(item.weight)) item.weight.copy_(stand_in_of(item));
    }
    // An optimizer may keep a count among its options.
    for (size_t g = 0; g < groups_.size(); ++g) {
      shown[g].options().set_lr(groups_[g].options().get_lr());
      groups_[g].set_options(shown[g].options().clone());
    }
  }

  void load(const Item& item) {
    auto& states = optimizer_->state();
    void* key = stand_in_of(item).unsafeGetTensorImpl();
    if (item.loaded->empty()) return void(states.erase(key));
    // There is no other way to get a state of the right class than from the optimizer's own step.
    if (!prototype_ && states.empty()) {
      Item trial = item;
      trial.weight = item.weight.clone();
      trial.gradient = at::zeros_like(item.gradient);
      run({&trial, 1});
    }
    if (!prototype_ && !states.empty()) prototype_ = states.begin()->second->clone();
    if (!prototype_) return;
    torch::serialize::OutputArchive written;
    for (const auto& [name, value] : *item.loaded) {
      const bool is_number = value.dim() == 0 && (value.scalar_type() == at::kLong ||
                                                  value.scalar_type() == at::kDouble);
      written.write(name, is_number ? c10::IValue(value.item()) : value.to(item.weight.device()));
    }
    torch::serialize::InputArchive archive = reopened(written);
    (states[key] = prototype_->clone())->serialize(archive);
  }

  TorchOptimizerPtr optimizer_;
  TorchGroups own_groups_;
  TorchGroups& groups_;
  std::unordered_map<const void*, at::Tensor> stand_ins_;
  TorchState prototype_;
};

class TorchPlugins final : public Plugin {
 public:
  using Make = std::function<TorchOptimizerPtr(const Item&)>;
  TorchPlugins(const Traits& traits, Make make)
      : Plugin({traits.name, traits.reach}), make_(std::move(make)) {}

  void step(std::span<const Item> items, bool /*is_first_turn*/) override {
    for (const Item& item : items) {
      std::unique_ptr<TorchPlugin>& own = plugins_[item.parameter.unsafeGetTensorImpl()];
      if (!own || item.loaded) {
        Item shown = item;
        shown.weight = item.weight.variable_data();
        own = std::make_unique<TorchPlugin>(make_(shown), nullptr, traits.reach);
        own->adopt(item.parameter, shown.weight);
      }
      Item given = item;
      // The new optimizer has its initial state already.
      if (given.loaded && given.loaded->empty()) given.loaded.reset();
      own->step({&given, 1}, true);
    }
  }

  NamedTensors state(const at::Tensor& parameter) override {
    const auto found = plugins_.find(parameter.unsafeGetTensorImpl());
    return found != plugins_.end() && found->second ? found->second->state(parameter)
                                                    : NamedTensors();
  }

 private:
  Make make_;
  std::unordered_map<const void*, std::unique_ptr<TorchPlugin>> plugins_;
};

template <typename Options>
std::optional<GroupSettings> adam_settings(const optim::OptimizerOptions& given, bool decouples) {
  const auto& options = dynamic_cast<const Options&>(given);
  if (options.amsgrad()) return std::nullopt;
  return GroupSettings{options.lr(),
                       options.weight_decay(),
                       {.decoupled_decay = decouples,
                        .betas = {std::get<0>(options.betas()), std::get<1>(options.betas())},
                        .epsilon = options.eps()}};
}

}  // namespace

std::optional<GroupSettings> fused_settings(const optim::Optimizer& optimizer,
                                            const optim::OptimizerOptions& options) {
  if (typeid(optimizer) == typeid(optim::Adam))
    return adam_settings<optim::AdamOptions>(options, false);
  if (typeid(optimizer) == typeid(optim::AdamW))
    return adam_settings<optim::AdamWOptions>(options, true);
  if (typeid(optimizer) != typeid(optim::SGD)) return std::nullopt;
  const auto& sgd = dynamic_cast<const optim::SGDOptions&>(options);
  return GroupSettings{sgd.lr(),
                       sgd.weight_decay(),
                       {.kind = OptimizerSettings::Kind::kSgd,
                        .decoupled_decay = false,
                        .momentum = sgd.momentum(),
                        .dampening = sgd.dampening(),
                        .nesterov = sgd.nesterov()}};
}

NamedTensors read_torch_state(const optim::OptimizerParamState& state) {
  torch::serialize::OutputArchive written;
  state.serialize(written);
  torch::serialize::InputArchive archive = reopened(written);
  NamedTensors members;
  for (const std::string& key : archive.keys()) {
    c10::IValue value;
    archive.read(key, value);
    if (value.isTensor()) {
      members.emplace_back(key, value.toTensor());
    } else if (value.isInt() || value.isDouble()) {
      members.emplace_back(
          key, at::scalar_tensor(value.toScalar(), value.isInt() ? at::kLong : at::kDouble));
    } else {
      fail("the optimizer's state has a member, ", key,
           ", that is neither a tensor nor a number. Keep only those in its OptimizerParamState.");
    }
  }
  return members;
}

std::shared_ptr<Plugin> torch_plugin(TorchOptimizerPtr optimizer, TorchGroups& groups,
                                     std::optional<Plugin::Reach> reach) {
  return std::make_shared<TorchPlugin>(std::move(optimizer), &groups, reach);
}

std::shared_ptr<Plugin> torch_plugins(
    const std::function<TorchOptimizerPtr(const Plugin::Item&)>& make, const GroupSettings& group,
    at::Device device) {
  const PlainTensors plain;
  const TorchOptimizerPtr sample = make({.weight = at::zeros({2, 2}, device),
                                         .rate = group.rate,
                                         .weight_decay = group.weight_decay});
  if (!sample) fail("the function for an engine's optimizer returned null. Return an optimizer.");
  return std::make_shared<TorchPlugins>(traits_of(*sample, std::nullopt), make);
}

}  // namespace zeroshard
