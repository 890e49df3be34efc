#include "engine/backward_pass.h"

#include <list>
#include <mutex>
#include <ranges>

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include "comm/schedule.h"
#include "dispatch/scope.h"
#include "engine/gradient_sync.h"

namespace zeroshard {
namespace {

namespace autograd = torch::autograd;

thread_local BackwardPass* current_pass = nullptr;

/// In the order in which they were made, which is the same on all ranks.
struct DrivenModels {
  static DrivenModels& get() {
    static auto* const kAll = new DrivenModels;
    return *kAll;
  }

  std::mutex mutex;
  std::vector<GradientSync*> syncs;
};

/// While it lives, a leaf that belongs to no model of the pass gets its gradient unscaled.
class UnscaledLeaf {
 public:
  UnscaledLeaf(autograd::Node& sink, double scale) : sink_(sink) {
    auto hook = std::make_unique<Divide>(scale);
    hook_ = hook.get();
    sink.add_pre_hook(std::move(hook));
  }
  UnscaledLeaf(const UnscaledLeaf&) = delete;
  UnscaledLeaf& operator=(const UnscaledLeaf&) = delete;
  ~UnscaledLeaf() {
    std::erase_if(sink_.pre_hooks(), [this](const auto& each) { return each.get() == hook_; });
  }

 private:
  struct Divide final : autograd::FunctionPreHook {
    explicit Divide(double scale) : scale(scale) {}
    autograd::variable_list operator()(const autograd::variable_list& gradients) override {
      return {gradients[0].defined() ? gradients[0] / scale : gradients[0]};
    }
    double scale;
  };

  autograd::Node& sink_;
  const autograd::FunctionPreHook* hook_;
};

/// Takes the place of LibTorch's autograd engine, as Python's engine does, and passes all work on.
struct WatchedEngine final : autograd::Engine {
  autograd::variable_list execute(const autograd::edge_list& roots,
                                  const autograd::variable_list& gradients, bool keep_graph,
                                  bool create_graph, bool accumulates,
                                  const autograd::edge_list& outputs) override {
    autograd::variable_list results;
    BackwardPass::run(roots, accumulates, [&](double scale) {
      autograd::variable_list scaled = gradients;
      for (at::Tensor& gradient : scaled) {
        if (scale != 1 && gradient.defined()) gradient = gradient * scale;
      }
      results =
          get_base_engine().execute(roots, scaled, keep_graph, create_graph, accumulates, outputs);
    });
    return results;
  }
};

}  // namespace

void BackwardPass::watch_libtorch() {
  if (&autograd::Engine::get_default_engine() != &autograd::Engine::get_base_engine()) return;
  autograd::set_default_engine_stub([]() -> autograd::Engine& {
    static auto* const kEngine = new WatchedEngine;
    return *kEngine;
  });
}

void BackwardPass::drive(GradientSync& sync) {
  const std::scoped_lock lock(DrivenModels::get().mutex);
  DrivenModels::get().syncs.push_back(&sync);
}

void BackwardPass::stop_driving(const GradientSync& sync) {
  const std::scoped_lock lock(DrivenModels::get().mutex);
  std::erase(DrivenModels::get().syncs, &sync);
}

bool BackwardPass::drives_any() {
  const std::scoped_lock lock(DrivenModels::get().mutex);
  return !DrivenModels::get().syncs.empty();
}

void BackwardPass::wait_for_gradients(const std::vector<at::Tensor>& parameters, bool with_norms) {
  std::vector<std::pair<std::shared_ptr<void>, GradientSync*>> owners;
  {
    const std::scoped_lock lock(DrivenModels::get().mutex);
    for (GradientSync* sync : DrivenModels::get().syncs) {
      if (std::ranges::any_of(parameters, [&](const at::Tensor& each) { return sync->owns(each); }))
        owners.emplace_back(sync->engine_.lock(), sync);
    }
  }
  for (const auto& [engine, sync] : owners) {
    if (!engine || sync->expects_gradients_) continue;
    sync->unreported_ = sync->follow_grads();
    sync->values().wait_for_all(with_norms);
  }
}

BackwardPass* BackwardPass::current() { return current_pass; }

bool BackwardPass::includes(const GradientSync& sync) const {
  return std::ranges::count(joined_, &sync) > 0;
}

void BackwardPass::join(GradientSync& sync) {
  joined_.push_back(&sync);
  sync.begin_pass(graph_, accumulates_, is_for_engine_ ? sync.loss_scale().value : scale_);
}

void BackwardPass::execute(const std::vector<GradientSync*>& candidates,
                           const std::vector<GradientSync*>& reached, const Run& run) {
  // If the caller has a ZeroInit scope open, backward's tensors must not be deferred.
  const Scope pause(std::nullopt);
  // Autograd would run a GPU's nodes on one thread and the CPU's on another. The order of the
  // nodes, and with it the order of the collectives, would then depend on the speed of the two
  // threads.
  c10::AutogradState& threads = c10::AutogradState::get_tls_state();
  bool has_failed = true;
  const auto end = c10::make_scope_exit([&, outer = std::exchange(current_pass, this),
                                         had_threads = threads.get_multithreading_enabled()] {
    current_pass = outer;
    threads.set_multithreading_enabled(had_threads);
    for (GradientSync* sync : joined_ | std::views::reverse) sync->end_pass(has_failed);
    for (GradientSync* sync : candidates) sync->end_pass(has_failed);
  });
  threads.set_multithreading_enabled(false);
  for (GradientSync* sync : candidates) {
    if (accumulates_) sync->expect_gradients();
  }
  uint64_t variant = accumulates_ ? 1 : 0;
  bool update_follows = false;
  for (GradientSync* sync : reached) {
    join(*sync);
    variant += sync->variant();
    update_follows = update_follows || (accumulates_ && sync->reduces());
  }
  const Schedule::Backward scheduled(variant, update_follows);
  run(scale_);
  for (GradientSync* sync : joined_) sync->finish_pass(graph_);
  has_failed = false;
}

void BackwardPass::run_for_engine(GradientSync& sync, const at::Tensor& loss, bool retain_graph) {
  const Graph graph(std::vector{loss});
  BackwardPass(graph, /*is_for_engine=*/true, /*accumulates=*/true)
      .execute({&sync}, {&sync}, [&](double /*scale*/) {
        try {
          loss.backward({}, retain_graph);
        } catch (const c10::Error& error) {
          if (error.msg().find("through the graph a second time") == std::string::npos) throw;
          fail(
              "this loss shares a part of its graph with an earlier backward pass, which has freed "
              "that part. Call engine.backward with retain_graph for all passes but the last, or "
              "detach the shared tensor. The gradients since the last update have been dropped.");
        }
      });
}

void BackwardPass::run(const std::vector<autograd::Edge>& roots, bool accumulates, const Run& run) {
  if (current_pass != nullptr || !drives_any()) return run(1);
  const Graph graph(roots);
  std::vector<GradientSync*> candidates;
  std::vector<GradientSync*> reached;
  // A model that is dropped during the pass, as by a garbage collector, must outlast it.
  std::vector<std::shared_ptr<void>> alive;
  {
    const std::scoped_lock lock(DrivenModels::get().mutex);
    for (GradientSync* sync : DrivenModels::get().syncs) {
      std::shared_ptr<void> engine = sync->engine_.lock();
      if (!engine) continue;
      alive.push_back(std::move(engine));
      if (sync->is_reached_by(graph)) reached.push_back(sync);
      // A nested pass may reach a model that this graph does not show.
      if (std::ranges::count(reached, sync) > 0 || sync->thread_ == std::this_thread::get_id())
        candidates.push_back(sync);
    }
  }
  if (candidates.empty()) return run(1);

  BackwardPass pass(graph, /*is_for_engine=*/false, accumulates);
  for (const GradientSync* sync : candidates) {
    const double scale = sync->loss_scale().value;
    if (!accumulates || scale == 1) continue;
    if (std::ranges::count(reached, sync) > 0 || graph.hides_nested_pass())
      pass.scale_ = pass.scale_ == 1 ? scale : std::min(pass.scale_, scale);
  }
  std::list<UnscaledLeaf> unscaled;
  for (const Graph::Leaf& leaf : graph.leaves()) {
    const auto owns_leaf = [&](const GradientSync* sync) { return sync->owns(leaf.tensor); };
    if (pass.scale_ != 1 && std::ranges::none_of(reached, owns_leaf))
      unscaled.emplace_back(*leaf.sink, pass.scale_);
  }
  pass.execute(candidates, reached, run);
}

}  // namespace zeroshard
