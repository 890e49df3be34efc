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
#include "engine/expert_parallel.h"
#include "engine/parameter_groups.h"
#include "engine/state.h"
#include "engine/stats.h"
#include "model/placement.h"
#include "model/shard_model.h"
#include "optim/torch_plugin.h"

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

int sequence_size_of(const std::vector<ModelParameter>& parameters) {
  int degree = 1;
  for (const ModelParameter& parameter : parameters) {
    if (const ManagedStorage* storage = ManagedStorage::of(parameter.leaves.front()))
      degree = std::max(degree, storage->spec().sequences.parallel_size.value_or(1));
  }
  return degree;
}

void check_available(const std::vector<ModelParameter>& parameters, const Mesh& mesh) {
  for (const ModelParameter& parameter : parameters) {
    if (!parameter.sharded) continue;
    if (parameter.requires_grad()) refuse_training_if_fixed(parameter);
    if (parameter.sharded->owner() != nullptr || parameter.sharded->is_open()) {
      fail(parameter.names.front(),
           " is held by another engine or by a GatheredParameters "
           "guard. Destroy or close that first. For several optimizers of one model, give them all "
           "to one Optimizer.");
    }
    if (&parameter.sharded->groups().mesh != &mesh.impl()) {
      fail(parameter.names.front(),
           " was built for another mesh than the engine's. Give "
           "ZeroInit and Engine the same one.");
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
        "this model was built outside ZeroInit, so every rank held all of it until "
        "now. Build it inside a scope to avoid that.");
  }
}

std::shared_ptr<Plugin> factory_plugin(const EngineOptions& options, const GroupSettings& group,
                                       at::Device device) {
  const auto make = [factory = options.optimizer](const Plugin::Item& item) {
    return factory({{item.weight}, item.rate, item.weight_decay});
  };
  return torch_plugins(make, group, device);
}

bool has_fp16(const std::vector<ModelParameter>& parameters) {
  return std::ranges::any_of(parameters, [](const ModelParameter& parameter) {
    return parameter.leaves.front().scalar_type() == at::kHalf;
  });
}

/// Collective. Checks the room for the state that is not on disk yet, before any of it is written.
void require_disk_space(const OwnedModel& model, const Updater& updater) {
  const TrainingPlan& plan = model.plan();
  Group& all = model.groups().all;
  if (model.swap_files().empty()) return;
  std::map<const SwapFile*, int64_t> needed;
  for (const ParameterState& state : model.parameters()) {
    const ShardedParameter& parameter = *state.sharded;
    if (!parameter.store().padded().defined())
      needed[parameter.spec().swap.get()] += parameter.store().bytes();
    if (!state.wants_training()) continue;
    const at::ScalarType gradient =
        plan.accumulation > 1 ? plan.master_dtype(parameter.dtype()) : parameter.dtype();
    needed[model.optimizer_swap().get()] +=
        updater.bytes_for(parameter, state.optimizer) +
        parameter.layout().partition.chunk * static_cast<int64_t>(at::elementSize(gradient));
  }
  // The ranks of one host that name the same folders share the disk.
  const std::string host = text(boost::asio::ip::host_name(), plan.disk.weight_folder.value_or(""),
                                plan.disk.optimizer_folder.value_or(""));
  const int64_t ranks =
      Job::get().environment().rehearses
          ? 1
          : std::ranges::count(all.all_gather_object(host, "find the hosts", 64), host);
  all.run_or_fail_all("check the disk's space", [&] {
    for (const SwapFile* file : model.swap_files()) {
      require_space(file->folder(), ranks * needed[file], "the offloaded state",
                    "Free some space, choose another nvme_path, or use AdamW8bit or LoRA.");
    }
  });
}

/// Makes the state that is not sharded equal on the ranks that need it equal.
void synchronize_ranks(const OwnedModel& model) {
  ProcessGroups& groups = model.groups();
  broadcast_buffers(list_all_buffers(model.view()), groups.all);

  // Tensor-parallel ranks compute one model on one batch, so their dropout masks must be the same.
  RandomState random(groups.device());
  std::vector<at::Tensor> states{random.host};
  if (random.accelerator.defined()) states.push_back(random.accelerator);
  groups.tensor.broadcast_coalesced(states, "take the first tensor-parallel rank's random state");
  random.restore();
}

}  // namespace

/// What must be known before an engine's members can be built. Making it changes nothing in the
/// model.
struct Engine::State::Setup {
  /// Collective.
  static Setup resolve(const ModelView& model, const Config& config, const EngineOptions& options,
                       const EngineUse& use) {
    std::vector<ModelParameter> parameters = list_parameters(model);
    ProcessGroups& before = groups_before_engine(parameters, options);
    const Mesh mesh = (options.mesh ? options.mesh->impl() : before.mesh).handle();
    check_available(parameters, mesh);
    refuse_complex_parameters(model.parameters());
    Settings settings = config.settings();
    if (!settings.stage) {
      settings.set_stage(is_plain(parameters) ? 0 : 3);
      settings.lines.push_back(text("no stage, and so stage ", *settings.stage));
    }
    if (!settings.expert_size) settings.expert_size = expert_size_of(parameters);
    const int sequence_size =
        stated_sequence_size(settings, options.mesh).value_or(sequence_size_of(parameters));
    settings.sequences.parallel_size = sequence_size;
    if (sequence_size > 1) settings.lines.push_back(text("sequences divided by ", sequence_size));
    // A plain loop clips for itself.
    if (use.has_plain_loop) settings.clipping = settings.clipping.value_or(0);
    TrainingPlan plan = make_plan(settings, options.automatic, mesh.data_size());
    if (use.has_plain_loop && plan.accumulation > 1) {
      fail(
          plan.origin, " asks for ", plan.accumulation,
          " accumulation steps, but an Optimizer updates at every step. Remove the batch sizes and "
          "gradient_accumulation_steps, and call backward several times before each step.");
    }
    require_experts(model, parameters, plan);
    // With no precision named, the model computes in its own.
    const bool has_precision = settings.precision() || options.automatic.precision;
    if (use.has_fp16_autocast || (!has_precision && has_fp16(parameters)))
      plan.loss_scale = settings.loss_scale;
    // Compare the configs first, because they decide which groups the ranks form next.
    before.all.agree(plan.lines, "compare configs", "Give every rank the same config.");
    ProcessGroups& groups = mesh.impl().groups(
        options.device ? resolve_device(options.device) : before.device(), plan.shard_size);
    print_notices(plan, parameters, mesh.data_size());
    return {std::move(parameters), mesh.impl().handle(sequence_size), std::move(plan), groups};
  }

  std::vector<ModelParameter> parameters;
  Mesh mesh;
  TrainingPlan plan;
  ProcessGroups& groups;
};

std::shared_ptr<Engine::State> Engine::State::make(const ModelView& model, const Config& config,
                                                   const EngineOptions& options,
                                                   const EngineUse& use) {
  std::shared_ptr<State> state(
      new State(model, Setup::resolve(model, config, options, use), options, use));
  state->gradients_.start(state);
  state->accumulation_.start(state->mesh_.impl().handle(), state->model_.id(),
                             state->model_.groups().all);
  state->monitor_.restart();
  return state;
}

Engine::State::State(ModelView model, Setup setup, const EngineOptions& options,
                     const EngineUse& use)
    : mesh_(setup.mesh),
      plan_(std::move(setup.plan)),
      trims_pool_(setup.groups.pool.get()),
      schedule_(options.schedule),
      client_(use.client),
      saves_at_any_time_(use.saves_at_any_time),
      monitor_(plan_.monitor, setup.groups.all),
      model_(
          std::move(model), setup.parameters, plan_, setup.groups, monitor_.stopwatch(),
          [this] {
            return has_plain_loop() ? gradients_.reduces() : accumulation_.at_last_micro_batch();
          },
          [this] {
            follow_zero_grad();
            return gradients_.own_pass_awaits_step();
          }),
      updater_(plan_, model_.optimizer_swap()),
      gradients_(
          model_,
          use.has_plain_loop ? GradientSync::Driver::kAutograd : GradientSync::Driver::kEngine,
          [this] { return has_failed_save(); }),
      groups_in_use_(std::max<size_t>(1, options.groups.size())),
      accumulation_(plan_.accumulation) {
  const at::Device device = setup.groups.device();
  std::vector<GroupSettings> groups =
      client_ ? assign_groups(model_.parameters(), client_->groups(plan_))
              : assign_groups(model_.parameters(), options, plan_);
  for (GroupSettings& group : groups) {
    if (use.make_plugin) group.plugin = use.make_plugin(group);
    if (options.optimizer)
      group.plugin = factory_plugin(options, group, plan_.offloads_optimizer() ? at::kCPU : device);
  }
  updater_.set_groups(std::move(groups));
  ModelBackup backup;
  try {
    model_.shard(setup.parameters, options.fp32_parameters, backup);
    require_disk_space(model_, updater_);
    model_.attach();
    prepare_optimizer_states();
    const PlainTensors plain;
    for (ParameterState& state : model_.parameters()) {
      if (state.sharded->spec().has_frozen_master)
        updater_.add_frozen_master(*state.sharded, state.optimizer);
    }
    const NamedTensors buffers = list_all_buffers(model_.view());
    backup.add(buffers);
    place_buffers(buffers, device, plan_.buffer_dtype);
    synchronize_ranks(model_);
    start_expert_parallelism(model_);
    model_.flush_swap_files();
  } catch (...) {
    const auto undo = c10::make_scope_exit([&] {
      model_.abandon();
      std::ignore = failure_of([&] { backup.restore(); });
    });
    explain_if_out_of_memory(model_);
    throw;
  }
  model_.keep();
}

void Engine::State::follow_groups() {
  if (client_) updater_.set_groups(assign_groups(model_.parameters(), client_->groups(plan_)));
  prepare_optimizer_states();
}

void Engine::State::prepare_optimizer_states() {
  const PlainTensors plain;
  for (ParameterState& state : model_.parameters()) {
    // A parameter may have been frozen since its backward pass.
    if (state.is_excluded || !(state.requires_grad() || state.is_trained())) continue;
    if (state.optimizer.group >= groups_in_use_) {
      check_rate_lists(plan_, state.optimizer.group + 1, updater_.groups().size());
      groups_in_use_ = state.optimizer.group + 1;
    }
    if (state.optimizer.prepared) continue;
    refuse_training_if_fixed(state);
    updater_.prepare(*state.sharded, state.optimizer);
  }
}

}  // namespace zeroshard
