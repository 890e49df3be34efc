#pragma once

#include "config/plan.h"
#include "optim/optimizer_state.h"

namespace zeroshard {

/// An optimizer object of the program's, whose groups say how to update. DeepSpeed calls such an
/// object the *client* optimizer. The engine reads its groups again for each step.
class ClientOptimizer {
 public:
  struct Group {
    std::vector<at::Tensor> parameters;
    GroupSettings settings;
  };

  virtual ~ClientOptimizer() = default;

  /// A parameter that is in no group is not updated.
  virtual std::vector<Group> groups(const TrainingPlan& plan) = 0;
  /// The groups' settings as text for a checkpoint, and the inverse.
  virtual std::string save_settings() = 0;
  virtual void load_settings(const std::string& saved) = 0;
};

/// How a program uses an engine, beyond what EngineOptions says.
struct EngineUse {
  std::shared_ptr<ClientOptimizer> client;  // If set, it replaces the config's optimizer.
  /// If set, it makes the plug-in for each group of EngineOptions, in place of their `optimizer`.
  std::function<std::shared_ptr<Plugin>(const GroupSettings&)> make_plugin;
  /// Whether the program runs PyTorch's own loop: it calls `loss.backward()`, clips, and drops the
  /// gradients itself, and every `step` is an update.
  bool has_plain_loop = false;
  /// Whether a checkpoint may be saved inside an accumulation, without its gradients, as trainers
  /// do.
  bool saves_at_any_time = false;
  /// Whether the model computes in fp16 under autocast, so that the loss must be scaled.
  bool has_fp16_autocast = false;
};

}  // namespace zeroshard
