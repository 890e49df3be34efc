// The public class forwards every call to Engine::State.

#include "base/fail.h"
#include "engine/state.h"
#include "engine/state_dict.h"
#include "engine/stats.h"

namespace zeroshard {
namespace {

/// Gives one call access to the state. Calls from several threads take turns.
class Access {
 public:
  explicit Access(const std::shared_ptr<Engine::State>& state) : state_(state.get()) {
    if (state_ == nullptr)
      fail("this Engine has been moved from. Call the engine that it was moved to.");
    lock_ = std::unique_lock(state_->calls);
  }
  Engine::State* operator->() const { return state_; }

 private:
  Engine::State* state_;
  std::unique_lock<std::recursive_mutex> lock_;
};

}  // namespace

Engine::Engine(std::shared_ptr<torch::nn::Module> model, const Config& config,
               const EngineOptions& options) {
  if (!model) fail("Engine was given a null model. Build the model first.");
  state_ = State::make(view_of(std::move(model)), config, options, {});
}

Engine::Engine(const ModelView& model, const Config& config, const EngineOptions& options,
               const EngineUse& use)
    : state_(State::make(model, config, options, use)) {}

Engine::State& Engine::state() const { return *Access(state_).operator->(); }

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() {
  // A forked child must not end what belongs to its parent.
  if (!state_ || !state_->creator.is_forked()) return;
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks)
  std::ignore = new (std::nothrow) std::shared_ptr(std::move(state_));
}

void Engine::backward(const torch::Tensor& loss) { backward(loss, {}); }
void Engine::backward(const torch::Tensor& loss, const BackwardOptions& options) {
  Access(state_)->backward(loss, std::nullopt, options);
}
void Engine::backward(const WeightedLoss& loss, const BackwardOptions& options) {
  Access(state_)->backward(loss.mean, loss.weight, options);
}
void Engine::zero_grad() { Access(state_)->zero_grad(); }
StepResult Engine::end_accumulation() { return Access(state_)->end_accumulation(); }
void Engine::request_stop() { Access(state_)->request_stop(); }
StepResult Engine::step() { return Access(state_)->step(); }

StateDict Engine::state_dict(const StateDictOptions& options) {
  return zeroshard::state_dict(Access(state_)->model(), options);
}
void Engine::load_state_dict(const StateDict& state, const LoadStateDictOptions& options) {
  zeroshard::load_state_dict(Access(state_)->model(), state, options);
}
StateDict Engine::local_state_dict(const LocalStateDictOptions& options) const {
  return zeroshard::local_state_dict(Access(state_)->model(), options);
}
void Engine::load_local_state_dict(const StateDict& state) {
  zeroshard::load_local_state_dict(Access(state_)->model(), state);
}
torch::Tensor Engine::gradient(const torch::Tensor& parameter) {
  return Access(state_)->gradient(parameter);
}
StateDict Engine::optimizer_state(const torch::Tensor& parameter) {
  return zeroshard::optimizer_state(Access(state_)->model(), parameter);
}

fs::path Engine::save_checkpoint(const fs::path& folder, const SaveOptions& options) {
  return Access(state_)->save_checkpoint(folder, options);
}
LoadedCheckpoint Engine::load_checkpoint(const fs::path& folder, const LoadOptions& options) {
  return Access(state_)->load_checkpoint(folder, options);
}
void Engine::wait_for_checkpoint() { Access(state_)->wait_for_checkpoint(); }

const Mesh& Engine::mesh() const { return Access(state_)->mesh(); }
torch::Device Engine::device() const { return Access(state_)->model().groups().device(); }
int64_t Engine::steps() const { return Access(state_)->steps(); }
int64_t Engine::accumulation_steps() const { return Access(state_)->plan().accumulation; }
std::optional<int64_t> Engine::micro_batch_size() const {
  return Access(state_)->plan().micro_batch;
}
EngineStats Engine::stats() const { return stats_of(Access(state_)->model()); }
void Engine::log(const std::string& name, double value) { Access(state_)->log(name, value); }

}  // namespace zeroshard
