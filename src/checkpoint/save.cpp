#include "checkpoint/save.h"

#include <c10/util/ScopeExit.h>

#include "base/notice.h"
#include "base/plain_tensors.h"
#include "base/remove_tree.h"
#include "checkpoint/folder.h"
#include "checkpoint/snapshot.h"
#include "comm/job.h"
#include "formats/long_integers.h"
#include "model/shard_model.h"
#include "parameter/materialize.h"

namespace zeroshard {
namespace {

/// Gives this rank's report, and waits for those of all other ranks.
using Exchange = std::function<Reports(const Report& own, const std::string& label)>;

std::string encode(const Report& report) { return (report.failed ? "-" : "+") + report.message; }

/// Takes every rank's encoded report.
Reports parse_reports(std::vector<std::string> messages) {
  for (int rank = 0; rank < std::ssize(messages); ++rank) {
    const bool failed = messages[rank].starts_with('-');
    messages[rank].erase(0, 1);
    if (failed) return {.failure = std::pair(rank, messages[rank])};
  }
  return {.messages = std::move(messages)};
}

void add_claim(FolderClaims& claims, const fs::path& folder, const std::string& job) {
  // Each claim keeps a file open, and a program may save into a new folder every time.
  constexpr size_t kMostClaims = 16;
  const FolderLock& added = claims.emplace_back(folder, job);
  claims.remove_if([&](const FolderLock& claim) {
    return &claim != &added && claim.folder() == added.folder();
  });
  if (claims.size() > kMostClaims) claims.pop_front();
}

fs::path save_parameters(const ModelView& model, const std::vector<ModelParameter>& parameters,
                         const fs::path& folder, const SaveOptions& options) {
  const PlainTensors plain;
  ProcessGroups& groups = groups_of_model(parameters);
  const NamedTensors buffers = list_buffers(model);
  CheckpointContents contents;
  contents.add_model(model, parameters, groups.all);
  contents.add_buffers(buffers, compare_buffer_shapes(buffers, {}, groups.all, "save_checkpoint"));
  FolderClaims claims;
  return write_checkpoint(contents, groups, folder, options, claims);
}

/// One save. Each rank writes its files into a hidden staging folder. When all ranks have
/// succeeded, the manifest is added and the folder is renamed, so a checkpoint is either complete
/// or absent.
class Save {
 public:
  /// Collective. Checks the options, claims the folder, and writes nothing.
  Save(const CheckpointContents& contents, ProcessGroups& groups, fs::path folder,
       SaveOptions options, FolderClaims& claims)
      : snapshot_(contents, groups),
        folder_(std::move(folder)),
        options_(std::move(options)),
        is_first_(groups.all.rank() == 0) {
    if (Job::get().environment().rehearses && groups.all.size() > 1) {
      fail("a rehearsal has only one rank's shards, and cannot save. Unset ZEROSHARD_REHEARSE.");
    }
    Group& group = groups.all;
    if (options_.tag.empty()) options_.tag = text("step-", contents.steps);
    static const std::string kProcess = unique_name();
    static std::atomic<int64_t> saves = 0;
    // All ranks must write into the same staging folder, so they all take rank 0's names for the
    // save and the job.
    const std::string offer =
        text(kProcess, "-", ++saves, " ", Job::get().environment().job_name());
    const std::string chosen =
        group.all_gather_object(offer, "save_checkpoint", /*usual_bytes=*/128).front();
    name_ = chosen.substr(0, chosen.find(' '));
    const std::string job = chosen.substr(name_.size() + 1);
    group.agree({"the tag " + options_.tag}, "save_checkpoint", "Give every rank the same tag.");
    group.run_or_fail_all("save_checkpoint", [&] {
      if (group.rank() == 0) check_tag(folder_, options_.tag);
      if (options_.keep_last.value_or(1) < 1)
        fail("keep_last is ", *options_.keep_last, ". Keep 1 or more.");
      // The manifest nests the user's state one level deeper, and must stay within the parser's
      // limit.
      parse_json(options_.user_state, "the option user_state");
      parse_json("[" + wrap_long_integers(options_.user_state) + "]", "the option user_state");
      if (!options_.model_config.empty())
        parse_relaxed_json(options_.model_config, "the option model_config");
      lock_ = std::make_unique<FolderLock>(folder_, job);
      lock_->mark(staging_folder(folder_, name_).filename().string());
      if (group.rank() != 0) return;
      add_claim(claims, folder_, job);
      if (contents.record) add_record(contents);
    });
    const std::string state = group
                                  .all_gather_object(group.rank() == 0 ? options_.user_state : "",
                                                     "share the user's state")
                                  .front();
    const std::string wrapped = wrap_long_integers(state);
    if (wrapped != state) snapshot_.manifest.version = 3;
    snapshot_.manifest.user_state = parse_json(wrapped, "the option user_state");
    snapshot_.manifest.model_config = options_.model_config;
    snapshot_.manifest.tag = options_.tag;
    snapshot_.manifest.permanent = options_.permanent;
  }

  fs::path path() const { return folder_ / options_.tag; }
  std::string name() const { return "the save " + name_; }

  void copy_to_host() { snapshot_.copy_to_host(); }

  /// Writes and commits the checkpoint. The ranks communicate only through `exchange`.
  void run(const Exchange& exchange) {
    const PlainTensors plain;
    const fs::path staging = staging_folder(folder_, name_);
    const fs::path claim = staging / "claim";
    bool commits = false;
    try {
      // The first rank to create `claim` will commit the folder. If every host has its own disk,
      // this picks one rank on each host. Rank 0 goes first, so that on a shared disk the host that
      // looks the tag up is also the one that creates it. NFS caches failed lookups.
      const auto try_claiming = [&] {
        fs::create_directories(staging);
        commits = fs::create_directory(claim);
        if (!commits) return;
        check_tag(folder_, options_.tag);
        lock_->run_alone([&] { tidy_folder(*lock_, staging); });
      };
      on_every_rank(exchange, "begin the checkpoint", [&] {
        if (is_first_) try_claiming();
        return Report();
      });
      const auto reports = on_every_rank(exchange, "write the checkpoint", [&] {
        if (!is_first_) try_claiming();
        require_space(staging, snapshot_.bytes(), "this rank's part", "Nothing was written");
        json::array parts;
        for (const Manifest::Part& part : snapshot_.write(staging)) parts.push_back(to_json(part));
        return Report{.message = json::serialize(parts), .collects = commits};
      });
      on_every_rank(exchange, "commit the checkpoint", [&] {
        if (!commits) return Report();
        for (const std::string& report : reports) {
          const json::value parts = json::parse(report);
          for (const json::value& part : parts.as_array())
            snapshot_.manifest.files.push_back(part_from_json(part));
        }
        fs::remove(claim);
        lock_->run_alone([&] { commit(staging); });
        return Report();
      });
    } catch (...) {
      std::error_code ignored;
      if (commits) remove_tree(staging, ignored);
      throw;
    }
    refresh_folder(folder_);
  }

 private:
  void add_record(const CheckpointContents& contents) {
    const fs::path scratch = staging_folder(folder_, name_);
    fs::create_directories(scratch);
    const auto clean_up = c10::make_scope_exit([&] {
      std::error_code ignored;
      remove_tree(scratch, ignored);
    });
    snapshot_.add_private(contents.record(scratch));
  }

  void commit(const fs::path& staging) {
    snapshot_.manifest.sequence = next_sequence(folder_);
    commit_checkpoint(staging, snapshot_.manifest, options_.keep_last);
  }

  /// Runs `work` on each rank, and returns every rank's result to the ranks that collect them.
  /// Throws on all ranks if any fails.
  std::vector<std::string> on_every_rank(const Exchange& exchange, const std::string& label,
                                         const std::function<Report()>& work) const {
    Report own;
    if (const auto failure = failure_of([&] { own = work(); }))
      own = {.failed = true, .message = *failure};
    Reports reports = exchange(own, label);
    if (const auto& failure = reports.failure) {
      fail("rank ", failure->first, " could not save ", path(), ": ", failure->second,
           ". Earlier checkpoints are intact. Check the disk's space and permissions.");
    }
    return std::move(reports.messages);
  }

  Snapshot snapshot_;
  fs::path folder_;
  SaveOptions options_;
  bool is_first_;
  std::string name_;  // No other save of any job has it.
  std::unique_ptr<FolderLock> lock_;
};

}  // namespace

fs::path write_checkpoint(const CheckpointContents& contents, ProcessGroups& groups,
                          const fs::path& folder, const SaveOptions& options,
                          FolderClaims& claims) {
  const PlainTensors plain;
  Save save(contents, groups, folder, options, claims);
  save.run([&](const Report& own, const std::string& label) {
    return parse_reports(groups.all.all_gather_object(encode(own), label));
  });
  return save.path();
}

BackgroundSave::BackgroundSave(const CheckpointContents& contents, ProcessGroups& groups,
                               const fs::path& folder, const SaveOptions& options,
                               FolderClaims& claims) {
  const PlainTensors plain;
  Save save(contents, groups, folder, options, claims);
  save.copy_to_host();
  path_ = save.path();
  result_ = std::async(
      std::launch::async, [this, save = std::move(save), members = groups.mesh.members]() mutable {
        try {
          // Move the save into a local, so that its copies of the tensors are freed when the save
          // ends.
          Save running = std::move(save);
          // The training thread is using the process groups, so this thread talks through the
          // store.
          running.run([&](const Report& own, const std::string& label) {
            if (members.size() == 1) return parse_reports({encode(own)});
            return Job::get().store_exchange().report(members, running.name() + ": " + label, own);
          });
        } catch (...) {
          failed_ = true;
          throw;
        }
      });
}

BackgroundSave::~BackgroundSave() {
  if (!result_.valid()) return;
  const auto failure = failure_of([&] { finish(); });
  if (!failure) return;
  print_notice(*failure);
  fail_at_exit();
}

fs::path save_checkpoint(const ModelView& model, const fs::path& folder,
                         const SaveOptions& options) {
  if (options.asynchronous) fail("only an engine can save asynchronously. Turn that option off.");
  std::vector<ModelParameter> parameters = list_parameters(model);
  if (!is_plain(parameters)) {
    prepare_to_read(model, parameters, "saving the model");
    return save_parameters(model, parameters, folder, options);
  }

  // An ordinary model is sharded only while it is saved, so that its own optimizer can go on
  // training it.
  ProcessGroups& groups = groups_of_model(parameters);
  const NamedTensors buffers = list_buffers(model);
  ModelBackup backup;
  const auto restore =
      c10::make_scope_exit([&] { std::ignore = failure_of([&] { backup.restore(); }); });
  adopt_parameters(parameters, buffers, groups.all, [&](size_t index) {
    const ShardingSpec spec = present_spec(parameters[index], groups);
    backup.add(parameters[index], spec);
    return spec;
  });
  materialize(sharded_parameters(parameters));
  backup.add(buffers);
  place_buffers(buffers, groups.device(), std::nullopt);
  return save_parameters(model, parameters, folder, options);
}

fs::path save_checkpoint(ModuleRef module, const fs::path& folder, const SaveOptions& options) {
  return save_checkpoint(view_of(module.get()), folder, options);
}

}  // namespace zeroshard
