#pragma once

// Predicts a rank's memory in training, from the model's shapes alone.

#include "config/plan.h"
#include "model_flags.h"

namespace zeroshard::cli {

/// The parameters of a model, as one tensor-parallel rank holds them.
struct Census {
  struct Parameter {
    bool is_expert_stack() const { return is_linear && shape.size() == 3; }

    std::string name;
    Shape shape;
    int64_t numel = 0;
    bool is_tied = false;
    bool is_head = false;
    bool is_linear = false;  // Whether it is the weight of a linear layer inside a block.
    bool is_trained = true;
    bool is_adapted = false;
  };

  /// Builds the model without allocating its weights, and adds the adapters that `flags` ask for.
  static Census take(const models::ModelConfig& config, const Mesh& mesh, at::Device device,
                     const SettingFlags& flags);

  std::vector<Parameter> parameters;
  int64_t unsplit_elements = 0;
  // The rest describes a language model. For any other model, `positions` is 0.
  int64_t positions = 0;
  int64_t width = 0;
  int64_t heads = 0;
  bool has_residual_dropout = false;
  bool has_attention_dropout = false;
  // For a mixture of experts: how many a layer has, and to how many each token goes.
  int64_t experts = 0;
  int64_t experts_for_token = 0;
};

/// One way to train a model.
struct Setting {
  int sequence_size() const { return plan.sequences.parallel_size.value_or(1); }
  bool offloads_activations() const { return plan.sequences.offload_activations == true; }
  bool recomputes_blocks() const { return recomputes || offloads_activations(); }

  TrainingPlan plan;
  bool recomputes = false;
  int data_ranks = 1;  // Including the sequence-parallel ones.
  int64_t length = 0;
  bool on_cpu = true;
};

/// The weights, gradients and optimizer state of one rank, in bytes, while gradients are
/// accumulated.
struct ModelState {
  int64_t& in(Tier tier) { return by_tier.at(static_cast<size_t>(tier)); }
  int64_t in(Tier tier) const { return by_tier.at(static_cast<size_t>(tier)); }

  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;
  std::array<int64_t, 3> by_tier{};
  int64_t pinned = 0;  // The host memory that a GPU copies to or from.
};
ModelState predict_state(const Census& census, const TrainingPlan& plan);

/// The tensors that a rank holds on its device at the moment when it holds the most, in bytes.
struct Peak {
  int64_t total() const { return state + activations + gathered + buffers; }
  json::object to_json() const;
  /// Such as "3.1 GiB (model state 2.0 GiB, activations ...)".
  std::string describe() const;

  int64_t state = 0;
  int64_t activations = 0;
  int64_t gathered = 0;  // Whole weights that are in use, or are on their way.
  int64_t buffers = 0;   // For reducing gradients.
  // The rest is not on the device.
  int64_t host = 0;
  int64_t pinned = 0;  // A part of `host`.
  int64_t disk = 0;
};
Peak predict_peak(const Census& census, const Setting& setting);

/// The most bytes of whole weights that generation keeps on a device with so much `memory`.
int64_t predict_kept_in_generation(const Census& census, const Setting& setting,
                                   std::optional<int64_t> memory);

}  // namespace zeroshard::cli
