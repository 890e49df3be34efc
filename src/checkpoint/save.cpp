#include <future>
#include <iostream>

#include "base/plain_tensors.h"
#include "base/remove_tree.h"
#include "checkpoint/folder.h"
#include "checkpoint/snapshot.h"
#include "checkpoint/training_state.h"
#include "comm/job.h"
#include "device/random_state.h"

namespace zeroshard {
namespace {

using Role = Manifest::Role;
using Exchange =
    std::function<std::vector<std::string>(const std::string& message, const std::string& label)>;

/// One save, from the point where each rank works alone.
class Save {
 public:
  /// Collective.
  Save(ProcessGroups& groups, fs::path folder, SaveOptions options, int64_t steps)
      : snapshot(groups), folder_(std::move(folder)), options_(std::move(options)) {
    if (Job::get().environment().rehearses && groups.all.size() > 1) {
      fail("a rehearsal has only one rank's shards, and cannot save. Unset ZEROSHARD_REHEARSE.");
    }
    Group& group = groups.all;
    if (options_.tag.empty()) options_.tag = text("step-", steps);
    static const std::string kJob = unique_name();
    static int64_t saves = 0;
    // Rank 0 names the save, and its state is the one that is kept.
    const std::string offer = text(kJob, " ", ++saves);
    std::istringstream chosen(group.all_gather_object(offer, "save_checkpoint").front());
    chosen.imbue(std::locale::classic());
    chosen >> job_ >> id_;
    group.agree({"the tag " + options_.tag}, "save_checkpoint", "Give every rank the same tag.");
    group.run_or_fail_all("save_checkpoint", [&] {
      check_tag(folder_, options_.tag);
      if (options_.keep_last.value_or(1) < 1)
        fail("keep_last is ", *options_.keep_last, ". Keep 1 or more.");
      // Wrapped, to count the level that the manifest adds towards the limit on nesting.
      parse_json("[" + options_.user_state + "]", "SaveOptions::user_state");
      parse_json(options_.user_state, "SaveOptions::user_state");
      if (!options_.model_config.empty())
        parse_relaxed_json(options_.model_config, "SaveOptions::model_config");
    });
    const std::string state = group
                                  .all_gather_object(group.rank() == 0 ? options_.user_state : "",
                                                     "share the user's state")
                                  .front();
    snapshot.manifest.user_state = parse_json(state, "SaveOptions::user_state");
    snapshot.manifest.model_config = options_.model_config;
  }

  fs::path path() const { return folder_ / options_.tag; }
  std::string name() const { return text("the save ", job_, "-", id_); }

  /// Collective through `exchange`.
  void run(const Exchange& exchange) {
    const PlainTensors plain;
    const fs::path staging = staging_folder(folder_, job_, id_);
    const fs::path claim = staging / "claim";
    bool commits = false;
    try {
      const auto reports = together(exchange, "write the checkpoint", [&] {
        fs::create_directories(staging);
        // One rank for each folder, so that this also works when every host has its own disk.
        commits = fs::create_directory(claim);
        if (commits) tidy_folder(folder_, job_);
        json::array parts;
        for (const Manifest::Part& part : snapshot.write(staging)) parts.push_back(to_json(part));
        return json::serialize(parts);
      });
      together(exchange, "commit the checkpoint", [&] {
        if (!commits) return std::string();
        for (const std::string& report : reports) {
          const json::value parts = json::parse(report);
          for (const json::value& part : parts.as_array())
            snapshot.manifest.files.push_back(part_from_json(part));
        }
        snapshot.manifest.sequence = next_sequence(folder_);
        fs::remove(claim);
        replace_file(staging / Manifest::kFileName, snapshot.manifest.encode());
        commit_checkpoint(staging, options_.tag, options_.keep_last);
        return std::string();
      });
    } catch (...) {
      std::error_code ignored;
      if (commits) remove_tree(staging, ignored);
      throw;
    }
  }

  Snapshot snapshot;

 private:
  std::vector<std::string> together(const Exchange& exchange, const std::string& label,
                                    const std::function<std::string()>& work) const {
    std::string report;
    if (const auto failure = failure_of([&] { report = "+" + work(); })) report = "-" + *failure;
    std::vector<std::string> reports = exchange(report, label);
    for (size_t rank = 0; rank < reports.size(); ++rank) {
      const bool failed = reports[rank].starts_with('-');
      reports[rank].erase(0, 1);
      if (!failed) continue;
      fail("rank ", rank, " could not save ", path(), ": ", reports[rank],
           ". Earlier checkpoints are intact. Check the disk's space and permissions.");
    }
    return reports;
  }

  fs::path folder_;
  SaveOptions options_;
  std::string job_;
  int64_t id_ = 0;
};

class BackgroundSave final : public Background {
 public:
  BackgroundSave(Save save, const std::vector<int>& members)
      : result_(std::async(std::launch::async, [this, save = std::move(save), members]() mutable {
          try {
            // Moved here so that the copies are freed as soon as they are written.
            Save running = std::move(save);
            running.run([&](const std::string& message, const std::string& label) {
              return Job::get().all_gather_through_store(members, running.name() + ": " + label,
                                                         message);
            });
          } catch (...) {
            failed_ = true;
            throw;
          }
        })) {}
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;

  ~BackgroundSave() override {
    try {
      if (result_.valid()) result_.get();
    } catch (const std::exception& error) {
      std::cerr << "zeroshard: " << error.what() << '\n';
    }
  }

  void finish() override { result_.get(); }
  bool failed() const override { return failed_; }

 private:
  std::atomic<bool> failed_ = false;
  std::future<void> result_;
};

void add_parameter(Snapshot& snapshot, const Parameter& parameter, const at::Tensor& local) {
  snapshot.add_cut({.name = parameter.names.front(),
                    .role = Role::kParameter,
                    .dtype = local.scalar_type(),
                    .aliases = {parameter.names.begin() + 1, parameter.names.end()}},
                   *parameter.page, local);
}

void add_buffers(Snapshot& snapshot, const torch::nn::Module& model) {
  for (const auto& [name, buffer] : list_buffers(model)) {
    snapshot.add_whole({name, Role::kBuffer, buffer.scalar_type(), buffer.sizes().vec()}, buffer);
  }
}

void add_optimizer_state(Snapshot& snapshot, const ParameterState& slot) {
  for (const auto& [key, local] : Optimizer::state(slot)) {
    Manifest::Tensor tensor{optimizer_prefix(slot.names.front()) + key, Role::kOptimizer,
                            local.scalar_type()};
    if (local.dim() == 0) {
      tensor.value = local.item<double>();
      snapshot.add_whole(std::move(tensor), local);
    } else {
      snapshot.add_cut(std::move(tensor), *slot.page, local);
    }
  }
}

void run_now(Save& save, Group& group) {
  save.run([&](const std::string& message, const std::string& label) {
    return group.all_gather_object(message, label);
  });
}

}  // namespace

fs::path Engine::save_checkpoint(const fs::path& folder, const SaveOptions& options) {
  const PlainTensors plain;
  State& state = *state_;
  state.refuse_if_half_loaded("engine.save_checkpoint");
  state.finish_background();
  Save save(state.groups, folder, options, state.counters.steps);
  if (state.reducer.has_gradients()) {
    fail(
        "save_checkpoint was called between a backward pass and its update, and would lose those "
        "gradients. Save after a step whose result is applied or skipped.");
  }
  Snapshot& snapshot = save.snapshot;
  snapshot.manifest.training = describe_training(state);
  for (const ParameterState& slot : state.slots) add_parameter(snapshot, slot, slot.weight());
  add_buffers(snapshot, *state.model);
  for (const ParameterState& slot : state.slots) {
    if (slot.trainable) add_optimizer_state(snapshot, slot);
  }
  for (const auto& [name, buffer] : list_buffers(*state.model))
    snapshot.add_private(kOwnBufferPrefix + name, buffer);
  const RandomState random(device());
  snapshot.add_private(kHostRandomKey, random.host);
  if (random.accelerator.defined()) snapshot.add_private(kDeviceRandomKey, random.accelerator);

  fs::path path = save.path();
  if (options.asynchronous) {
    snapshot.detach();
    state.background = std::make_unique<BackgroundSave>(std::move(save), state.mesh.impl().members);
  } else {
    run_now(save, state.groups.all);
  }
  state.monitor.restart();
  return path;
}

fs::path save_checkpoint(ModuleRef module, const fs::path& folder, const SaveOptions& options) {
  if (options.asynchronous) fail("only an engine can save asynchronously. Turn that option off.");
  const std::vector<Parameter> parameters = shard_module(module.get());
  const PlainTensors plain;
  ProcessGroups& groups = present_topology(parameters);
  Save save(groups, folder, options, 0);
  for (const Parameter& parameter : parameters) {
    const auto* engine = dynamic_cast<Engine::State*>(parameter.page->owner);
    if (engine != nullptr) engine->refuse_if_half_loaded("saving the model");
    add_parameter(save.snapshot, parameter,
                  engine != nullptr ? engine->slot_index.at(parameter.page.get())->weight()
                                    : parameter.page->local());
  }
  add_buffers(save.snapshot, module.get());
  run_now(save, groups.all);
  return save.path();
}

}  // namespace zeroshard
