#pragma once

// LoRA freezes a model, and trains two small matrices A and B beside chosen linear weights. From
// then on, every operation that reads such a weight W acts as if it read W + (alpha / rank) * B *
// A. No layer is replaced, so this works in any model. `W.detach()` shows the frozen values alone.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <zeroshard/parameters.h>

namespace zeroshard {

/// The settings of `add_lora`, which mean what those of PEFT's `LoraConfig` do.
struct LoraOptions {
  int64_t rank = 8;
  /// The adapter's product is multiplied by `alpha / rank`. The default is twice the rank.
  std::optional<double> alpha;
  /// The probability with which training drops an element of the adapter's input.
  double dropout = 0;
  /// The layers that get an adapter. An entry matches a layer's whole name, or the end of that name
  /// after a dot, as "q_proj" does. An entry that matches nothing is an error. The default is every
  /// linear layer but the model's head, and in Python, but those whose weight the model reads
  /// directly. A stack of experts counts as a layer with its parameter's name, such as
  /// "experts.down_proj", and gets an adapter only if it is named.
  std::vector<std::string> targets;
};

/// Collective. Freezes all parameters of the model, and adds the trained parameters
/// `lora_A.weight` and `lora_B.weight` to each chosen layer. B starts as zeros, so the model's
/// output does not change yet. Call this after the weights have been loaded, and before making an
/// Engine. The model is sharded, as by `zs::shard`, if it was not already.
///
/// A linear layer is a submodule whose parameter `weight` is a matrix, and that is no embedding.
ZEROSHARD_API void add_lora(ModuleRef module, const LoraOptions& options = {});

/// Collective. Loads the adapters in a folder that PEFT or `zs::consolidate` has written. If the
/// model has no adapters yet, they are first added as by `add_lora`, with the folder's settings.
ZEROSHARD_API void load_lora(ModuleRef module, const std::filesystem::path& folder);

}  // namespace zeroshard
