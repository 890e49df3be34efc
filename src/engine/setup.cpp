// How an engine takes a model over. `Setup::resolve` runs first, and then the constructor that
// takes its result.

#include <mutex>
#include <set>

#include <boost/asio/ip/host_name.hpp>
#include <c10/util/ScopeExit.h>

#include "base/notice.h"
#include "base/plain_tensors.h"
#include "comm/job.h"
#include "device/random_state.h"
#include "engine/parameter_groups.h"
#include "engine/state.h"
#include "model/placement.h"
#include "parameter/materialize.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

/// The groups on which the model was built, or else those that `options` asks for.
ProcessGroups& groups_before_engine(const std::vector<ModelParameter>& parameters,
                                    const EngineOptions& options) {
  const bool built_in_scope = std::ranges::any_of(parameters, [](const ModelParameter& parameter) {
    return ManagedStorage::of(parameter.leaves.front()) != nullptr;
  });
  return options.mesh && !built_in_scope
             ? options.mesh->impl().groups(resolve_device(options.device))
             : groups_of_model(parameters);
}

void refuse_training_if_fixed(const ModelParameter& parameter) {
  if (parameter.adapter() != nullptr) {
    fail(parameter.names.front(),
         " has a LoRA adapter and requires grad, but only the adapter can be trained. Freeze the "
         "weight, or merge the adapter into it first.");
  }
  if (parameter.sharded->spec().encoding && parameter.sharded->store().padded().defined()) {
    fail(parameter.names.front(),
         " was frozen and so has been quantized, and cannot be trained now. Unfreeze it before its "
         "first use, or load its values again before you make the engine.");
  }
}

void check_available(const std::vector<ModelParameter>& parameters, const Mesh& mesh) {
  for (const ModelParameter& parameter : parameters) {
    if (!parameter.sharded) continue;
    if (parameter.requires_grad()) refuse_training_if_fixed(parameter);
    if (parameter.sharded->owner() != nullptr || parameter.sharded->is_open()) {
      fail(parameter.names.front(),
           " is held by another engine or by a zs::GatheredParameters "
           "guard. Destroy that first.");
    }
    if (&parameter.sharded->groups().mesh != &mesh.impl()) {
      fail(parameter.names.front(),
           " was built for another mesh than the engine's. Give "
           "zs::ZeroInit and zs::Engine the same one.");
    }
  }
}

/// Rank 0 prints each notice once, however many engines the program makes.
void print_once(const std::string& notice) {
  static auto* const kPrinted = new std::set<std::string>;
  static auto* const kMutex = new std::mutex;
  const std::scoped_lock lock(*kMutex);
  if (rank() == 0 && kPrinted->insert(notice).second) print_notice(notice);
}

void print_notices(const TrainingPlan& plan, const std::vector<ModelParameter>& parameters,
                   int ranks) {
  if (!plan.ignored.empty()) {
    print_once(text(plan.origin,
                    ": these keys only tune or log in DeepSpeed, and have no "
                    "effect here: ",
                    listing(plan.ignored, SIZE_MAX), "."));
  }
  if (ranks == 1 || parameters.empty()) return;
  if (!plan.reshard_weights && !is_plain(parameters)) {
    print_once(text(plan.origin, " asks for stage ", plan.stage,
                    ", so this sharded model becomes whole on every rank. Use stage 3 to keep it "
                    "sharded."));
  }
  if (plan.reshard_weights && is_plain(parameters)) {
    print_once(
        "this model was built outside zs::ZeroInit, so every rank held all of it until "
        "now. Build it inside a scope to avoid that.");
  }
}

bool has_fp16(const std::vector<ModelParameter>& parameters) {
  return std::ranges::any_of(parameters, [](const ModelParameter& parameter) {
    return parameter.leaves.front().scalar_type() == at::kHalf;
  });
}

ModelSizes sizes_of(const ParameterStates& parameters) {
  ModelSizes sizes;
  for (const ParameterState& state : parameters) {
    const int64_t numel = state.leaves.front().numel();
    int64_t& largest = state.names.size() > 1 ? sizes.largest_tied : sizes.largest_untied;
    largest = std::max(largest, numel);
    sizes.total += numel;
  }
  return sizes;
}

}  // namespace

/// What must be known before an engine's members can be built. Making it changes nothing in the
/// model.
struct Engine::State::Setup {
  /// Collective.
  static Setup resolve(const ModelView& model, const Config& config, const EngineOptions& options) {
    std::vector<ModelParameter> parameters = list_parameters(model);
    ProcessGroups& before = groups_before_engine(parameters, options);
    const Mesh mesh = options.mesh.value_or(before.mesh.handle());
    check_available(parameters, mesh);
    refuse_complex_parameters(model.parameters());
    Settings settings = config.settings();
    if (!settings.stage) {
      settings.set_stage(is_plain(parameters) ? 0 : 3);
      settings.lines.push_back(text("no stage, and so stage ", *settings.stage));
    }
    TrainingPlan plan = make_plan(settings, options.automatic, mesh.data_size());
    // With no precision named, the model computes in its own.
    if (!settings.precision() && !options.automatic.precision && has_fp16(parameters))
      plan.loss_scale = settings.loss_scale;
    // Compare the configs first, because they decide which groups the ranks form next.
    before.all.agree(plan.lines, "compare configs", "Give every rank the same config.");
    ProcessGroups& groups = mesh.impl().groups(
        options.device ? resolve_device(options.device) : before.device(), plan.shard_size);
    print_notices(plan, parameters, mesh.data_size());
    return {std::move(parameters), mesh, std::move(plan), groups};
  }

  std::vector<ModelParameter> parameters;
  Mesh mesh;
  TrainingPlan plan;
  ProcessGroups& groups;
};

Engine::State::State(const ModelView& model, const Config& config, const EngineOptions& options)
    : State(model, Setup::resolve(model, config, options), options) {}

Engine::State::State(ModelView model, Setup setup, const EngineOptions& options)
    : model_(std::move(model)),
      mesh_(setup.mesh),
      plan_(std::move(setup.plan)),
      groups_(setup.groups),
      trims_pool_(groups_.pool.get()),
      schedule_(options.schedule),
      parameters_(setup.parameters.begin(), setup.parameters.end()),
      updater_(plan_, assign_groups(parameters_, options, plan_, plan_.offloads_optimizer() ? at::kCPU : device())),
      weight_swap_(plan_.disk.weight_folder
                       ? SwapFile::in(*plan_.disk.weight_folder, plan_.disk.window_bytes)
                       : nullptr),
      groups_in_use_(std::max<size_t>(1, options.groups.size())),
      monitor_(plan_.monitor, groups_.all),
      reducer_(parameters_, plan_, groups_.data, monitor_.stopwatch(), updater_.swap()),
      prefetcher_(plan_.gather_limits(sizes_of(parameters_), device().is_cpu()),
                  parameters_.size()),
      loss_scale_(plan_.loss_scale),
      accumulation_(plan_.accumulation) {
  ModelBackup backup;
  try {
    shard_parameters(setup.parameters, options, backup);
    require_disk_space();
    attach_parameters();
    const PlainTensors plain;
    for (ParameterState& state : parameters_) {
      if (state.wants_training()) updater_.prepare(*state.sharded, state.optimizer);
      if (state.sharded->spec().has_frozen_master)
        updater_.add_frozen_master(*state.sharded, state.optimizer);
    }
    const NamedTensors buffers = list_all_buffers(model_);
    backup.add(buffers);
    place_buffers(buffers, device(), plan_.buffer_dtype);
    synchronize_ranks();
    flush_swap_files();
  } catch (...) {
    const auto undo = c10::make_scope_exit([&] {
      attachments_.clear();
      std::ignore = failure_of([&] { backup.restore(); });
    });
    explain_if_out_of_memory();
    throw;
  }
  // What follows cannot be undone, and does not fail.
  record_ = ModelRecord(model_);
  for (ParameterState& state : parameters_) {
    follow_requires_grad(state);
    state.sharded->unrounded().drop();
  }
  // When the engine ends, a model that was never resharded or split becomes an ordinary one again.
  // Only a sharded parameter can be quantized or have an adapter, so such a model stays sharded.
  const auto must_stay_sharded = [](const ParameterState& state) {
    return state.sharded->spec().encoding || state.adapter() != nullptr;
  };
  if (!plan_.reshard_weights && mesh_.tensor_size() == 1 &&
      std::ranges::none_of(parameters_, must_stay_sharded)) {
    for (ShardedParameter::Attachment& attachment : attachments_) attachment.end_as_ordinary();
  }
  guarded_regions_.emplace([this](const GuardedRegion& region) { return replays(region); });
  monitor_.restart();
}

/// Starts taking the parameter's gradients if it has come to require them.
void Engine::State::follow_requires_grad(ParameterState& state) {
  if (state.is_trained() || !state.requires_grad()) return;
  if (!state.is_excluded) return start_training(state);
  if (!state.dropping_hook) state.dropping_hook.emplace(state, [](const at::Tensor&) {});
}

/// Gives a parameter its optimizer state, unless it has that already, and takes its gradients from
/// now on.
void Engine::State::start_training(ParameterState& state) {
  const PlainTensors plain;
  refuse_training_if_fixed(state);
  const size_t groups = std::max(groups_in_use_, state.optimizer.group + 1);
  check_rate_lists(plan_, groups, updater_.groups().size());
  if (!state.optimizer.prepared) updater_.prepare(*state.sharded, state.optimizer);
  state.hook.emplace(
      state, [this, &state](at::Tensor gradient) { post_backward(state, std::move(gradient)); });
  // Gradients may have been accumulated already, and a missing marker would then mean `zero_grad`.
  if (reducer_.has_gradients()) state.hook->show_marker();
  reducer_.forget_buckets();
  groups_in_use_ = groups;
  trains_ = true;
}

/// Gives each parameter the groups, the dtype and the offload that the plan asks for.
void Engine::State::shard_parameters(std::vector<ModelParameter>& parameters,
                                     const EngineOptions& options, ModelBackup& backup) {
  const Placement wanted = Placement::of_engine(plan_, groups_, weight_swap_);
  const auto stays_fp32 = find_in_lists(parameters_, {options.fp32_parameters}, "fp32_parameters");
  const bool has_base = is_fine_tuned(model_, parameters);
  int64_t kept_elements = 0;
  adopt_parameters(parameters, list_buffers(model_), groups_.all, [&](size_t index) {
    ParameterState& state = parameters_[index];
    const ShardingSpec present = present_spec(parameters[index], groups_);
    backup.add(parameters[index], present);
    const auto is_persistent = [&] {
      return state.is_persistent = plan_.keeps_whole(state.slice().shape, kept_elements);
    };
    // Otherwise a save would round what was never trained. A base has its own files instead.
    const bool keeps_values = !has_base && !state.wants_training() && state.given_dtype == at::kFloat;
    return place(present, wanted,
                 {&parameters[index], stays_fp32[index].has_value(), keeps_values, is_persistent});
  });
  for (size_t i = 0; i < parameters.size(); ++i) {
    parameters_[i].sharded = parameters[i].sharded;
    index_[parameters[i].sharded.get()] = &parameters_[i];
  }
}

/// Collective. Checks the room for the state that is not on disk yet, before any of it is written.
void Engine::State::require_disk_space() const {
  if (swap_files().empty()) return;
  std::map<const SwapFile*, int64_t> needed;
  for (const ParameterState& state : parameters_) {
    const ShardedParameter& parameter = *state.sharded;
    if (!parameter.store().padded().defined())
      needed[parameter.spec().swap.get()] += parameter.store().bytes();
    if (!state.wants_training()) continue;
    const at::ScalarType gradient =
        plan_.accumulation > 1 ? plan_.master_dtype(parameter.dtype()) : parameter.dtype();
    needed[updater_.swap().get()] +=
        updater_.bytes_for(parameter, state.optimizer) +
        parameter.layout().partition.chunk * static_cast<int64_t>(at::elementSize(gradient));
  }
  // The ranks of one host that name the same folders share the disk.
  const std::string host = text(boost::asio::ip::host_name(), plan_.disk.weight_folder.value_or(""),
                                plan_.disk.optimizer_folder.value_or(""));
  const int64_t ranks =
      Job::get().environment().rehearses
          ? 1
          : std::ranges::count(groups_.all.all_gather_object(host, "find the hosts", 64), host);
  groups_.all.run_or_fail_all("check the disk's space", [&] {
    for (const SwapFile* file : swap_files()) {
      require_space(file->folder(), ranks * needed[file], "the offloaded state",
                    "Free some space, choose another nvme_path, or use AdamW8bit or LoRA.");
    }
  });
}

/// Makes this engine the owner of every parameter, and materializes each one, either as a shard or
/// as a persistent copy.
void Engine::State::attach_parameters() {
  std::vector<ParameterPtr> all;
  std::vector<ParameterPtr> resharded;
  for (const ParameterState& state : parameters_) {
    const ParameterPtr& parameter = all.emplace_back(state.sharded);
    attachments_.push_back(parameter->attach(*this));
    (state.is_persistent ? persistent_ : resharded).push_back(parameter);
  }
  agree_on_recipes(all);
  materialize(resharded);
  make_persistent(persistent_);
}

/// Makes the state that is not sharded equal on the ranks that need it equal.
void Engine::State::synchronize_ranks() {
  broadcast_buffers(list_all_buffers(model_), groups_.all);

  // Tensor-parallel ranks compute one model on one batch, so their dropout masks must be the same.
  RandomState random(device());
  std::vector<at::Tensor> states{random.host};
  if (random.accelerator.defined()) states.push_back(random.accelerator);
  groups_.tensor.broadcast_coalesced(states, "take the first tensor-parallel rank's random state");
  random.restore();
}

}  // namespace zeroshard
