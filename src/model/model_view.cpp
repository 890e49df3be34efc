#include "model/model_view.h"

#include <zeroshard/parameters.h>

namespace zeroshard {
namespace {

LinearLayer layer_in(const std::shared_ptr<torch::nn::Module>& module, std::string name,
                     const at::Tensor& weight, const std::string& submodule_prefix) {
  const auto* layout = dynamic_cast<const LinearLayout*>(module.get());
  const auto add_weight = [=](const std::string& submodule, const at::Tensor& values) {
    return module
        ->register_module(submodule_prefix + submodule, std::make_shared<torch::nn::Module>())
        ->register_parameter("weight", values);
  };
  const auto is_training = [weak = std::weak_ptr(module)] {
    const auto layer = weak.lock();
    return layer && layer->is_training();
  };
  return {std::move(name),   weight,     layout != nullptr && layout->is_transposed,
          /*is_head=*/false, add_weight, is_training};
}

void find_stacks(const std::shared_ptr<torch::nn::Module>& module, const std::string& prefix,
                 std::vector<LinearLayer>& found) {
  if (dynamic_cast<const HasExperts*>(module.get()) == nullptr) return;
  for (const auto& own : module->named_parameters(/*recurse=*/false)) {
    if (own->dim() == 3)
      found.push_back(layer_in(module, prefix + own.key(), *own, own.key() + "_"));
  }
}

/// C++ programs often write their own layers, so any module with a matrix `weight` counts as
/// linear, unless the name of its class says otherwise.
void find_linear_layers(const torch::nn::Module& parent, const std::string& prefix,
                        std::vector<LinearLayer>& found) {
  for (const auto& child : parent.named_children()) {
    const std::shared_ptr<torch::nn::Module>& module = child.value();
    if (child.key().ends_with("lora_A") || child.key().ends_with("lora_B")) continue;
    const auto own = module->named_parameters(/*recurse=*/false);
    const at::Tensor* weight = own.find("weight");
    const auto is_a = [&](const char* kind) {
      return module->name().find(kind) != std::string::npos;
    };
    if (weight != nullptr && weight->dim() == 2 && !is_a("Embedding") && !is_a("Norm")) {
      found.push_back(layer_in(module, prefix + child.key(), *weight, ""));
      found.back().is_head = names_a_head(child.key());
    }
    find_stacks(module, prefix + child.key() + ".", found);
    find_linear_layers(*module, prefix + child.key() + ".", found);
  }
}

}  // namespace

ModelView view_of(const torch::nn::Module& module) {
  return view_of(std::shared_ptr<const torch::nn::Module>(std::shared_ptr<void>(), &module));
}

ModelView view_of(const std::shared_ptr<const torch::nn::Module>& module) {
  return {.parameters = [module] { return module->named_parameters().pairs(); },
          .buffers = [module] { return module->named_buffers().pairs(); },
          .linear_layers =
              [module] {
                std::vector<LinearLayer> found;
                find_stacks(std::const_pointer_cast<torch::nn::Module>(module), "", found);
                find_linear_layers(*module, "", found);
                return found;
              },
          .class_name = module->name()};
}

}  // namespace zeroshard
