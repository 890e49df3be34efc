#pragma once

#include <zeroshard/engine.h>

#include "device/peak_memory.h"

namespace zeroshard {

/// A step's figures, by the names that TensorBoard's files and metrics.jsonl share.
inline std::vector<std::pair<std::string, double>> step_scalars(const StepResult& result,
                                                                at::Device device) {
  std::vector<std::pair<std::string, double>> scalars{
      {"loss", result.loss},
      {"lr", result.learning_rate},
      {"grad_norm", result.gradient_norm},
      {"loss_scale", result.loss_scale},
      {"peak_memory_bytes", static_cast<double>(peak_memory_bytes(device))}};
  if (result.expert_imbalance) scalars.emplace_back("expert_imbalance", *result.expert_imbalance);
  if (const auto& times = result.times) {
    scalars.insert(scalars.end(), {{"compute_seconds", times->compute},
                                   {"gather_seconds", times->gather},
                                   {"reduce_seconds", times->reduce},
                                   {"update_seconds", times->update}});
  }
  return scalars;
}

}  // namespace zeroshard
