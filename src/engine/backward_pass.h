#pragma once

#include <torch/csrc/autograd/edge.h>

#include "engine/graph.h"

namespace zeroshard {

class GradientSync;

/// One run of autograd, and the models that take part in it. Passes that autograd nests inside, as
/// for reentrant checkpointing, belong to the outer one.
class BackwardPass {
 public:
  /// Runs autograd, with the gradients of its roots multiplied by `scale`.
  using Run = std::function<void(double scale)>;

  /// For `Engine::backward`. Only the model of `sync` gets gradients. `loss` is scaled already.
  static void run_for_engine(GradientSync& sync, const at::Tensor& loss, bool retain_graph);
  /// For any backward pass of the program. Each model that autograd drives takes part if the graph
  /// reaches it. `accumulates` is false for `autograd::grad`.
  static void run(const std::vector<torch::autograd::Edge>& roots, bool accumulates,
                  const Run& run);
  /// Makes LibTorch call `run` for every backward pass that C++ code starts. Python has its own
  /// autograd engine, and the package calls `run` around that.
  static void watch_libtorch();

  /// The models that autograd drives.
  static void drive(GradientSync& sync);
  static void stop_driving(const GradientSync& sync);
  static bool drives_any();
  /// Collective. Calls `GradientValues::wait_for_all` for those that have any of the parameters.
  static void wait_for_gradients(const std::vector<at::Tensor>& parameters, bool with_norms);

  /// The pass that this thread is running, or null.
  static BackwardPass* current();
  bool is_for_engine() const { return is_for_engine_; }
  bool includes(const GradientSync& sync) const;
  /// For a model whose first gradient shows that the pass reaches it after all.
  void join(GradientSync& sync);

 private:
  BackwardPass(const Graph& graph, bool is_for_engine, bool accumulates)
      : graph_(graph), is_for_engine_(is_for_engine), accumulates_(accumulates) {}

  /// `reached` take part from the start, and the other `candidates` may join.
  void execute(const std::vector<GradientSync*>& candidates,
               const std::vector<GradientSync*>& reached, const Run& run);

  const Graph& graph_;
  bool is_for_engine_;
  bool accumulates_;
  double scale_ = 1;
  std::vector<GradientSync*> joined_;
};

}  // namespace zeroshard
