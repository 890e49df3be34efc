#include "model/model_view.h"

#include <zeroshard/parameters.h>

namespace zeroshard {
namespace {

/// C++ programs often write their own layers, so any module with a matrix `weight` counts as
/// linear, unless the name of its class says otherwise.
void find_linear_layers(const torch::nn::Module& parent, const std::string& prefix,
                        std::vector<LinearLayer>& found) {
  for (const auto& child : parent.named_children()) {
    const std::shared_ptr<torch::nn::Module>& module = child.value();
    if (child.key().starts_with("lora_")) continue;
    const auto own = module->named_parameters(/*recurse=*/false);
    const at::Tensor* weight = own.find("weight");
    const auto is_a = [&](const char* kind) {
      return module->name().find(kind) != std::string::npos;
    };
    if (weight != nullptr && weight->dim() == 2 && !is_a("Embedding") && !is_a("Norm")) {
      const auto* layout = dynamic_cast<const LinearLayout*>(module.get());
      const auto add_weight = [module](const std::string& name, const at::Tensor& values) {
        return module->register_module(name, std::make_shared<torch::nn::Module>())
            ->register_parameter("weight", values);
      };
      const auto is_training = [weak = std::weak_ptr(module)] {
        const auto layer = weak.lock();
        return layer && layer->is_training();
      };
      found.push_back({prefix + child.key(), *weight, layout != nullptr && layout->is_transposed,
                       names_a_head(child.key()), add_weight, is_training});
    }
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
                find_linear_layers(*module, "", found);
                return found;
              }};
}

}  // namespace zeroshard
