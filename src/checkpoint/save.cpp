#include "checkpoint/save.h"

#include "base/notice.h"
#include "base/plain_tensors.h"
#include "base/remove_tree.h"
#include "checkpoint/folder.h"
#include "checkpoint/snapshot.h"
#include "comm/job.h"
#include "model/shard_model.h"
#include "parameter/owner.h"

namespace zeroshard {
namespace {

/// Returns every rank's message, like `Group::all_gather_object`.
using Exchange =
    std::function<std::vector<std::string>(const std::string& message, const std::string& label)>;

/// One save. Each rank writes its files into a hidden staging folder. When all ranks have
/// succeeded, the manifest is added and the folder is renamed, so a checkpoint is either complete
/// or absent.
class Save {
 public:
  /// Collective. Checks the options, and writes nothing.
  Save(const CheckpointContents& contents, ProcessGroups& groups, fs::path folder,
       SaveOptions options)
      : snapshot_(contents, groups), folder_(std::move(folder)), options_(std::move(options)) {
    if (Job::get().environment().rehearses && groups.all.size() > 1) {
      fail("a rehearsal has only one rank's shards, and cannot save. Unset ZEROSHARD_REHEARSE.");
    }
    Group& group = groups.all;
    if (options_.tag.empty()) options_.tag = text("step-", contents.steps);
    static const std::string kJob = unique_name();
    static int64_t saves = 0;
    // All ranks must write into the same staging folder, so they all take rank 0's name for the
    // save.
    const std::string offer = text(kJob, " ", ++saves);
    std::istringstream chosen(group.all_gather_object(offer, "save_checkpoint").front());
    chosen.imbue(std::locale::classic());
    chosen >> job_ >> id_;
    group.agree({"the tag " + options_.tag}, "save_checkpoint", "Give every rank the same tag.");
    group.run_or_fail_all("save_checkpoint", [&] {
      check_tag(folder_, options_.tag);
      if (options_.keep_last.value_or(1) < 1)
        fail("keep_last is ", *options_.keep_last, ". Keep 1 or more.");
      // The manifest nests the user's state one level deeper, and must stay within the parser's
      // limit.
      parse_json("[" + options_.user_state + "]", "SaveOptions::user_state");
      parse_json(options_.user_state, "SaveOptions::user_state");
      if (!options_.model_config.empty())
        parse_relaxed_json(options_.model_config, "SaveOptions::model_config");
    });
    const std::string state = group
                                  .all_gather_object(group.rank() == 0 ? options_.user_state : "",
                                                     "share the user's state")
                                  .front();
    snapshot_.manifest.user_state = parse_json(state, "SaveOptions::user_state");
    snapshot_.manifest.model_config = options_.model_config;
  }

  fs::path path() const { return folder_ / options_.tag; }
  std::string name() const { return text("the save ", job_, "-", id_); }

  void copy_to_host() { snapshot_.copy_to_host(); }

  /// Writes and commits the checkpoint. The ranks communicate only through `exchange`.
  void run(const Exchange& exchange) {
    const PlainTensors plain;
    const fs::path staging = staging_folder(folder_, job_, id_);
    const fs::path claim = staging / "claim";
    bool commits = false;
    try {
      const auto reports = on_every_rank(exchange, "write the checkpoint", [&] {
        fs::create_directories(staging);
        // The first rank to create `claim` will commit the folder. If every host has its own disk,
        // this picks one rank on each host.
        commits = fs::create_directory(claim);
        if (commits) tidy_folder(folder_, job_);
        json::array parts;
        for (const Manifest::Part& part : snapshot_.write(staging)) parts.push_back(to_json(part));
        return json::serialize(parts);
      });
      on_every_rank(exchange, "commit the checkpoint", [&] {
        if (!commits) return std::string();
        for (const std::string& report : reports) {
          const json::value parts = json::parse(report);
          for (const json::value& part : parts.as_array())
            snapshot_.manifest.files.push_back(part_from_json(part));
        }
        snapshot_.manifest.sequence = next_sequence(folder_);
        fs::remove(claim);
        replace_file(staging / Manifest::kFileName, snapshot_.manifest.encode());
        commit_checkpoint(staging, options_.tag, options_.keep_last);
        return std::string();
      });
    } catch (...) {
      std::error_code ignored;
      if (commits) remove_tree(staging, ignored);
      throw;
    }
  }

 private:
  /// Runs `work` on each rank, and returns every rank's result. Throws on all ranks if any fails.
  std::vector<std::string> on_every_rank(const Exchange& exchange, const std::string& label,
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

  Snapshot snapshot_;
  fs::path folder_;
  SaveOptions options_;
  std::string job_;
  int64_t id_ = 0;
};

}  // namespace

fs::path write_checkpoint(const CheckpointContents& contents, ProcessGroups& groups,
                          const fs::path& folder, const SaveOptions& options) {
  const PlainTensors plain;
  Save save(contents, groups, folder, options);
  save.run([&](const std::string& message, const std::string& label) {
    return groups.all.all_gather_object(message, label);
  });
  return save.path();
}

BackgroundSave::BackgroundSave(const CheckpointContents& contents, ProcessGroups& groups,
                               const fs::path& folder, const SaveOptions& options) {
  const PlainTensors plain;
  Save save(contents, groups, folder, options);
  save.copy_to_host();
  path_ = save.path();
  result_ = std::async(std::launch::async, [this, save = std::move(save),
                                            members = groups.mesh.members]() mutable {
    try {
      // Move the save into a local, so that its copies of the tensors are freed when the save ends.
      Save running = std::move(save);
      // The training thread is using the process groups, so this thread talks through the store.
      running.run([&](const std::string& message, const std::string& label) {
        return Job::get().all_gather_through_store(members, running.name() + ": " + label, message);
      });
    } catch (...) {
      failed_ = true;
      throw;
    }
  });
}

BackgroundSave::~BackgroundSave() {
  if (!result_.valid()) return;
  if (const auto failure = failure_of([&] { finish(); })) print_notice(*failure);
}

fs::path save_checkpoint(const ModelView& model, const fs::path& folder,
                         const SaveOptions& options) {
  if (options.asynchronous) fail("only an engine can save asynchronously. Turn that option off.");
  const std::vector<ModelParameter> parameters = shard_model(model);
  const PlainTensors plain;
  CheckpointContents contents;
  for (const ModelParameter& parameter : parameters) {
    if (const ParameterOwner* owner = parameter.sharded->owner())
      owner->refuse_if_half_loaded("saving the model");
    contents.add_parameter(parameter);
  }
  contents.add_buffers(list_buffers(model));
  return write_checkpoint(contents, groups_of_model(parameters), folder, options);
}

fs::path save_checkpoint(ModuleRef module, const fs::path& folder, const SaveOptions& options) {
  return save_checkpoint(view_of(module.get()), folder, options);
}

}  // namespace zeroshard
