#pragma once

#include "support/language.h"

namespace zeroshard::test {

/// A model whose matrices span several blocks of an encoding, and several pieces of a small window.
inline ModelConfig wide_model(bool llama) {
  return odd_model(llama).with(llama ? R"({"intermediate_size": 333})" : R"({"n_inner": 320})");
}

/// Members of `zero_optimization` that offload to "none", "cpu" or "nvme".
inline std::string offloading(const std::string& optimizer, const std::string& weights) {
  const auto section = [](const char* part, const std::string& place) {
    return text(R"("offload_)", part, R"(": {"device": ")", place, R"(", "nvme_path": )",
                scratch() / "swap", "},");
  };
  return section("optimizer", optimizer) + section("param", weights);
}

/// The `zeroshard` section, with the smallest window.
inline std::string small_window(const std::string& quantization = "none") {
  return text(R"("zeroshard": {"nvme_window_bytes": 65536, "quantize_frozen": ")", quantization,
              "\"},");
}

inline const std::string kAdamW8bit =
    R"("optimizer": {"type": "AdamW8bit", "params": {"lr": 0.01, "weight_decay": 0.1}},)";

}  // namespace zeroshard::test
