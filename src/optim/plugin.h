#pragma once

#include <span>

#include "model/model_view.h"

namespace zeroshard {

/// An optimizer for which zeroshard has no kernel. It is given plain tensors in place of the
/// parameters, and keeps the state of those that this rank updates.
class Plugin {
 public:
  /// What the new value of one element depends on, which decides what a rank must be given.
  enum class Reach : uint8_t {
    kElement,  // Every rank gets its flat shard of each parameter.
    kTensor,   // Each parameter goes whole to one rank.
    kModel,    // All parameters go to the first rank, together.
  };
  struct Item {
    at::Tensor parameter;  // The model's own tensor, only to say which this is.
    at::Tensor weight;     // To be updated in place.
    at::Tensor gradient;
    double rate;
    double weight_decay;
    /// If set, the parameter's state is first replaced with this, which `state` once returned.
    std::optional<NamedTensors> loaded;
  };
  struct Traits {
    std::string name;  // A checkpoint's state loads only into an optimizer of the same name.
    Reach reach = Reach::kTensor;
    /// Whether a step may be divided into *turns*, each with a few parameters.
    bool takes_turns = true;
  };

  explicit Plugin(Traits traits) : traits(std::move(traits)) {}
  virtual ~Plugin() = default;

  /// Every rank makes this call for each turn, even if it has no items in that turn.
  virtual void step(std::span<const Item> items, bool is_first_turn) = 0;
  /// The state by name. A number is a tensor with no dimensions.
  virtual NamedTensors state(const at::Tensor& parameter) = 0;

  const Traits traits;
};

}  // namespace zeroshard
