// The public class forwards every call to Engine::State.

#include "base/fail.h"
#include "engine/state.h"

namespace zeroshard {

Engine::Engine(std::shared_ptr<torch::nn::Module> model, const Config& config,
               const EngineOptions& options) {
  if (!model) fail("zs::Engine was given a null model. Build the model first.");
  state_ = std::make_unique<State>(view_of(std::move(model)), config, options);
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

void Engine::backward(const torch::Tensor& loss) { state_->backward(loss); }
StepResult Engine::step() { return state_->step(); }

StateDict Engine::state_dict(const StateDictOptions& options) {
  return state_->state_dict(options);
}
void Engine::load_state_dict(const StateDict& state, const LoadStateDictOptions& options) {
  state_->load_state_dict(state, options);
}
StateDict Engine::local_state_dict(const LocalStateDictOptions& options) const {
  return state_->local_state_dict(options);
}
void Engine::load_local_state_dict(const StateDict& state) { state_->load_local_state_dict(state); }
torch::Tensor Engine::gradient(const torch::Tensor& parameter) {
  return state_->gradient(parameter);
}
StateDict Engine::optimizer_state(const torch::Tensor& parameter) {
  return state_->optimizer_state(parameter);
}

fs::path Engine::save_checkpoint(const fs::path& folder, const SaveOptions& options) {
  return state_->save_checkpoint(folder, options);
}
LoadedCheckpoint Engine::load_checkpoint(const fs::path& folder, const LoadOptions& options) {
  return state_->load_checkpoint(folder, options);
}
void Engine::wait_for_checkpoint() { state_->wait_for_checkpoint(); }

const Mesh& Engine::mesh() const { return state_->mesh(); }
torch::Device Engine::device() const { return state_->device(); }
int64_t Engine::steps() const { return state_->steps(); }
int64_t Engine::accumulation_steps() const { return state_->plan().accumulation; }
std::optional<int64_t> Engine::micro_batch_size() const { return state_->plan().micro_batch; }
EngineStats Engine::stats() const { return state_->stats(); }
void Engine::log(const std::string& name, double value) { state_->log(name, value); }

}  // namespace zeroshard
