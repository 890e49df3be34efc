#include "model/model_view.h"

#include <torch/nn/module.h>

namespace zeroshard {

ModelView view_of(const torch::nn::Module& module) {
  return view_of(std::shared_ptr<const torch::nn::Module>(std::shared_ptr<void>(), &module));
}

ModelView view_of(const std::shared_ptr<const torch::nn::Module>& module) {
  return {.parameters = [module] { return module->named_parameters().pairs(); },
          .buffers = [module] { return module->named_buffers().pairs(); }};
}

}  // namespace zeroshard
