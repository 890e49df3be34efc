#include <set>

#include "base/plain_tensors.h"
#include "device/peak_memory.h"
#include "engine/state.h"

namespace zeroshard {

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

void Engine::backward(const torch::Tensor& loss) { state_->backward(loss); }
StepResult Engine::step() { return state_->step(); }
void Engine::wait_for_checkpoint() { state_->finish_background(); }

void Engine::log(const std::string& name, double value) {
  state_->monitor.log(steps(), {{name, value}});
}

const Mesh& Engine::mesh() const { return state_->mesh; }
torch::Device Engine::device() const { return state_->groups.device(); }
int64_t Engine::steps() const { return state_->counters.steps; }
int64_t Engine::accumulation_steps() const { return state_->settings.accumulation.value_or(1); }
std::optional<int64_t> Engine::micro_batch_size() const { return state_->settings.micro_batch; }

EngineStats Engine::stats() const {
  const auto bytes = [](const at::Tensor& tensor) {
    return tensor.defined() ? static_cast<int64_t>(tensor.nbytes()) : 0;
  };
  const PlainTensors plain;
  EngineStats stats;
  for (const ParameterState& slot : state_->slots) {
    const Page& page = *slot.page;
    int64_t optimizer = bytes(slot.master);
    for (const auto& [name, state] : Optimizer::state(slot))
      optimizer += state.dim() > 0 ? bytes(state) : 0;
    stats.weight_bytes += bytes(page.resident ? page.whole : page.shard);
    stats.gradient_bytes += bytes(slot.gradient) + bytes(slot.local_sum);
    stats.optimizer_bytes += optimizer;
    if (page.home.offloaded) stats.offloaded_bytes += bytes(page.shard);
    if (state_->settings.offload_optimizer)
      stats.offloaded_bytes += optimizer + bytes(slot.gradient);
    if (!page.resident && !page.whole.is_same(page.shard))
      stats.gathered_bytes += bytes(page.whole);
  }
  const ProcessGroups& groups = state_->groups;
  stats.peak_memory_bytes = peak_memory_bytes(groups.device());
  for (const Group* group : std::set<const Group*>{&groups.all, &groups.tensor, &groups.data,
                                                   &groups.shard, &groups.replica}) {
    stats.collectives += group->collectives();
    stats.bytes_sent += group->bytes_sent();
  }
  return stats;
}

ParameterState& Engine::State::slot_of(const at::Tensor& parameter, std::string_view use) {
  const auto found = slot_index.find(Page::of(parameter));
  if (found == slot_index.end() || !found->second->trainable) {
    fail(use, " needs a parameter that this engine trains, but this tensor is ",
         found == slot_index.end() ? "not in its model." : "frozen.");
  }
  return *found->second;
}

void Engine::State::prepare_to_write(std::string_view use) {
  for (const ParameterState& slot : slots) {
    if (slot.page->guards == 0) continue;
    fail(use, " would change ", slot.page->label(),
         " while a zs::GatheredParameters guard holds it. End the guard first.");
  }
  prefetcher->drop();
  // The device may still be reading the shards in host memory.
  if (settings.offload_parameters == true) Fence(groups.device()).block_host();
}

void Engine::State::assign(ParameterState& slot, const at::Tensor& values) {
  if (slot.master.defined() && !values.is_same(slot.master)) slot.master.copy_(values);
  slot.page->local().copy_(slot.master.defined() ? slot.master : values);
  slot.bump_version();
}

void Engine::State::rewritten(Page& page) {
  const at::Tensor& master = slot_index.at(&page)->master;
  if (!master.defined()) return;
  // Elements that were left alone keep the precision that only the master has.
  const at::Tensor shard = page.local().to(master.device());
  master.copy_(at::where(shard == master.to(shard.scalar_type()), master, shard));
}

void Engine::State::publish(bool trained_only) {
  std::vector<PagePtr> changed;
  for (const PagePtr& page : resident) {
    if (!trained_only || slot_index.at(page.get())->used) changed.push_back(page);
  }
  const Stopwatch::Section timed(groups.stopwatch, &Stopwatch::gathering);
  start_refresh(changed);
  for (const PagePtr& page : changed) await_gather(*page);
}

void Engine::State::refuse_if_half_loaded(std::string_view use) const {
  if (!half_loaded.weights && !half_loaded.optimizer) return;
  fail(use, " cannot go on, because a load failed after it had overwritten a part of the ",
       half_loaded.optimizer ? "weights and optimizer state" : "weights",
       ". Call engine.load_checkpoint with an intact checkpoint.");
}

void Engine::State::finish_background() {
  if (const auto work = std::exchange(background, nullptr)) work->finish();
}

}  // namespace zeroshard
