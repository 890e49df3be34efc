// Describes an engine's state to the checkpoint layer, which knows nothing of engines.

#include "base/plain_tensors.h"
#include "checkpoint/base_model.h"
#include "checkpoint/file_share.h"
#include "checkpoint/folder.h"
#include "checkpoint/load_optimizer.h"
#include "checkpoint/load_weights.h"
#include "device/random_state.h"
#include "engine/state.h"
#include "formats/long_integers.h"

namespace zeroshard {
namespace {

// The names in a rank's own state.
constexpr const char* kHostRandomKey = "random.cpu";
constexpr const char* kDeviceRandomKey = "random.cuda";
constexpr const char* kOwnBufferPrefix = "buffer.";
// In the manifest's "training" object.
constexpr const char* kClientKey = "client_settings";

/// What differs between ranks: the random state, and buffers such as BatchNorm's statistics.
NamedTensors describe_rank_state(const NamedTensors& buffers, at::Device device) {
  NamedTensors state;
  for (const auto& [name, buffer] : buffers) state.emplace_back(kOwnBufferPrefix + name, buffer);
  const RandomState random(device);
  state.emplace_back(kHostRandomKey, random.host);
  if (random.accelerator.defined()) state.emplace_back(kDeviceRandomKey, random.accelerator);
  return state;
}

/// Returns nothing if the checkpoint was saved on another mesh, where this rank had no counterpart.
std::map<std::string, at::Tensor> read_rank_state(CheckpointReader& reader,
                                                  const ProcessGroups& groups) {
  std::map<std::string, at::Tensor> state;
  if (reader.manifest().world_size != groups.all.size() ||
      reader.manifest().tensor_size != groups.tensor.size()) {
    return state;
  }
  for (const StoredTensor& tensor : reader.private_tensors(groups.all.rank())) {
    if (tensor.name.starts_with(kOwnBufferPrefix) || tensor.name.starts_with("random."))
      state[tensor.name] = read_whole(tensor);
  }
  return state;
}

void restore_rank_state(const std::map<std::string, at::Tensor>& state, const NamedTensors& buffers,
                        at::Device device) {
  for (const auto& [name, buffer] : buffers) {
    if (const auto found = state.find(kOwnBufferPrefix + name); found != state.end())
      assign_buffer(buffer, found->second);
  }
  RandomState random(device);
  if (state.contains(kHostRandomKey)) random.host = state.at(kHostRandomKey);
  if (random.accelerator.defined() && state.contains(kDeviceRandomKey))
    random.accelerator = state.at(kDeviceRandomKey);
  random.restore();
}

/// Collective.
void add_optimizer_states(CheckpointContents& contents, const ParameterStates& parameters,
                          Group& ranks) {
  const auto is_whole = [](const ParameterState& state) {
    return state.optimizer.owner.has_value();
  };
  for (const ParameterState& state : parameters) {
    if (state.optimizer.prepared && !is_whole(state))
      contents.add_optimizer_state(state, state.optimizer.by_name());
  }
  if (std::ranges::none_of(parameters, is_whole)) return;
  NamedTensors own;
  ranks.run_or_fail_all("read the optimizer's state", [&] {
    for (const ParameterState& state : parameters) {
      if (state.optimizer.owner != ranks.rank()) continue;
      for (const auto& [key, values] : state.optimizer.by_name())
        own.emplace_back(optimizer_prefix(state.names.front()) + key, values.tensor());
    }
  });
  contents.add_own_optimizer_state(own, ranks);
}

/// The names of the parameters for which the checkpoint has optimizer state.
std::set<std::string> with_saved_state(const Manifest& manifest,
                                       const ParameterStates& parameters) {
  std::set<std::string> saved;
  for (const Manifest::Tensor& tensor : manifest.tensors) {
    if (tensor.role == Manifest::Role::kOptimizer) saved.insert(tensor.name);
  }
  std::set<std::string> names;
  for (const ParameterState& state : parameters) {
    const std::string prefix = optimizer_prefix(state.names.front());
    if (const auto next = saved.lower_bound(prefix);
        next != saved.end() && next->starts_with(prefix))
      names.insert(state.names.front());
  }
  return names;
}

LoadedCheckpoint describe_loaded(const WeightSource& source) {
  LoadedCheckpoint loaded{.path = source.path, .user_state = "{}"};
  if (!source.checkpoint) return loaded;
  const Manifest& manifest = source.checkpoint->manifest();
  const json::value* steps = manifest.training.if_contains("steps");
  loaded.steps = steps != nullptr && steps->is_int64() ? steps->get_int64() : 0;
  loaded.user_state = unwrap_long_integers(compact_json(manifest.user_state));
  return loaded;
}

}  // namespace

fs::path Engine::State::save_checkpoint(const fs::path& folder, const SaveOptions& options) {
  const PlainTensors plain;
  model_.refuse_if_half_loaded("engine.save_checkpoint");
  model_.refuse_in_backward("engine.save_checkpoint");
  wait_for_checkpoint();
  follow_zero_grad();
  if (client_) follow_groups();
  model_.refuse_if_model_changed();
  if (gradients_.awaits_step() && !saves_at_any_time_) {
    fail(
        "save_checkpoint was called between a backward pass and its update, and would lose those "
        "gradients. Save after a step that has tried to update, or call zero_grad or "
        "engine.end_accumulation() first.");
  }
  const NamedTensors buffers = list_buffers(model_.view());
  CheckpointContents contents{
      .rank_state = describe_rank_state(buffers, model_.groups().device()),
      .training = describe_training(training_state(), plan_, model_.parameters()),
      .steps = counters_.steps};
  if (client_) contents.training[kClientKey] = client_->save_settings();
  contents.add_model(model_.view(), {model_.parameters().begin(), model_.parameters().end()},
                     model_.groups().all);
  contents.add_buffers(
      buffers, compare_buffer_shapes(buffers, model_.record().resized(buffers), model_.groups().all,
                                     "engine.save_checkpoint"));
  add_optimizer_states(contents, model_.parameters(), model_.groups().all);

  fs::path path;
  // State on disk does not fit in memory, where a background save would have to copy it.
  if (options.asynchronous && model_.swap_files().empty()) {
    background_save_ =
        std::make_unique<BackgroundSave>(contents, model_.groups(), folder, options, claims_);
    path = background_save_->path();
  } else {
    path = write_checkpoint(contents, model_.groups(), folder, options, claims_);
  }
  monitor_.restart();
  return path;
}

void Engine::State::wait_for_checkpoint() {
  if (const auto save = std::exchange(background_save_, nullptr)) save->finish();
}

/// Loads all of an engine's state but the weights. The constructor reads and checks, and if
/// `commit` is never called, the engine ends up as it was.
class Engine::State::TrainingLoad {
 public:
  TrainingLoad(State& engine, const WeightSource& source, const LoadOptions& options)
      : engine_(engine),
        training_(parse_training(source.checkpoint->manifest().training, source.path.string(),
                                 engine.training_state(), engine.model_.parameters(),
                                 options.keep_group_settings)),
        optimizer_(source, choose_targets(source)),
        rank_state_(read_rank_state(*source.checkpoint, engine.model_.groups())) {
    const json::value* saved = source.checkpoint->manifest().training.if_contains(kClientKey);
    if (engine.client_ && saved != nullptr && !options.keep_group_settings)
      client_settings_ = saved->as_string();
  }

  int64_t bytes() const { return optimizer_.bytes(); }

  /// Call this before the weights are loaded, so that they reach the new master weights too.
  void begin() {
    for (auto& [state, prepared] : new_states_) state->optimizer = std::move(prepared);
  }

  void commit(const LoadFailures& failures, const Progress& progress) {
    engine_.counters_ = training_.counters;
    engine_.gradients_.loss_scale() = training_.loss_scale;
    engine_.updater_.set_groups(training_.groups);
    engine_.accumulation_.set_unit(training_.weight_unit);
    // Gradients that have been accumulated belong to the weights that the load has replaced.
    engine_.gradients_.clear();
    engine_.restart_accumulation(training_.loss_scale.value);
    if (client_settings_) engine_.client_->load_settings(*client_settings_);
    const auto restore = [&](size_t index, const NamedVectors& saved) {
      engine_.updater_.restore(*targets_[index]->sharded, targets_[index]->optimizer, saved);
    };
    optimizer_.commit(failures, restore, progress);
    restore_rank_state(rank_state_, list_buffers(engine_.model_.view()),
                       engine_.model_.groups().device());
  }

 private:
  /// A frozen parameter takes its saved state too, because the program may unfreeze it after the
  /// load.
  std::vector<OptimizerTarget> choose_targets(const WeightSource& source) {
    const auto saved = with_saved_state(source.checkpoint->manifest(), engine_.model_.parameters());
    std::vector<OptimizerTarget> targets;
    for (ParameterState& state : engine_.model_.parameters()) {
      OptimizerState* optimizer = &state.optimizer;
      if (!optimizer->prepared) {
        if (!saved.contains(state.names.front()) || state.is_excluded) continue;
        optimizer = &(new_states_[&state] = *optimizer);
        engine_.updater_.prepare(*state.sharded, *optimizer);
      }
      const at::Tensor weight = optimizer->weight(*state.sharded).tensor();
      targets_.push_back(&state);
      targets.push_back({state.names.front(), state.sharded->layout(), optimizer->moments, weight,
                         optimizer->moments_are_zero, optimizer->owner});
    }
    return targets;
  }

  State& engine_;
  TrainingState training_;
  std::vector<ParameterState*> targets_;
  std::map<ParameterState*, OptimizerState> new_states_;  // For the targets that have no state yet.
  OptimizerLoad optimizer_;
  std::map<std::string, at::Tensor> rank_state_;
  std::optional<std::string> client_settings_;
};

LoadedCheckpoint Engine::State::load_checkpoint(const fs::path& folder,
                                                const LoadOptions& options) {
  const PlainTensors plain;
  wait_for_checkpoint();
  model_.before_write("engine.load_checkpoint");
  if (client_) follow_groups();

  // First every rank checks all that it will read. An error here leaves the engine as it was.
  const NamedTensors buffers = list_buffers(model_.view());
  WeightLoad weights(model_.view(), {model_.parameters().begin(), model_.parameters().end()},
                     &model_.groups().all);
  weights.allow_resizing(compare_buffer_shapes(buffers, model_.record().resized(buffers),
                                               model_.groups().all, "engine.load_checkpoint"));
  weights.keep_base();
  std::optional<TrainingLoad> training;
  model_.groups().all.run_or_fail_all("load_checkpoint", [&] {
    model_.refuse_if_model_changed();
    const bool any_source = options.weights_only && options.tag.empty();
    weights.prepare(any_source ? folder : require_checkpoint(folder, options.tag),
                    {.allow_unexpected = false});
    if (options.weights_only) return;
    if (!weights.source().checkpoint) {
      fail(weights.source().path,
           " is not a zeroshard checkpoint, so only its weights can be loaded. Set weights_only.");
    }
    require_same_quantization(weights.source(),
                              {model_.parameters().begin(), model_.parameters().end()});
    training.emplace(*this, weights.source(), options);
  });
  weights.compare_sources();

  // Then the state is overwritten. The engine counts as half loaded until that has succeeded.
  const LoadFailures failures;
  const Progress progress = failures.watch(options.progress);
  const int64_t optimizer_bytes = training ? training->bytes() : 0;
  int64_t weight_bytes = 0;
  model_.half_loaded.weights = true;
  if (training) training->begin();
  for (const std::string& name : weights.resizable_buffers()) model_.record().note_resized(name);
  weights.commit(failures, [&](int64_t done, int64_t total) {
    weight_bytes = total;
    progress(done, weight_bytes + optimizer_bytes);
  });
  if (training) {
    model_.half_loaded.optimizer = true;
    training->commit(failures, [&](int64_t done, int64_t /*total*/) {
      progress(weight_bytes + done, weight_bytes + optimizer_bytes);
    });
  }
  model_.flush_swap_files();
  failures.throw_read_error(&model_.groups().all);
  model_.half_loaded.weights = false;
  if (training) model_.half_loaded.optimizer = false;
  monitor_.restart();
  failures.throw_callback_error();
  return describe_loaded(weights.source());
}

}  // namespace zeroshard
