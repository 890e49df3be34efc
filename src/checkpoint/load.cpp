#include <set>

#include "base/plain_tensors.h"
#include "checkpoint/file_share.h"
#include "checkpoint/folder.h"
#include "checkpoint/load_failures.h"
#include "checkpoint/source.h"
#include "checkpoint/training_state.h"
#include "device/random_state.h"
#include "parameter/init_ops.h"

namespace zeroshard {
namespace {

/// Collective among replicas. Fills a vector over the page's range, reading only this rank's part.
void read_shard(const StoredTensor& unsplit, const Page& page, const at::Tensor& local) {
  const StoredTensor tensor = unsplit.sliced(page.split());
  Group& replicas = page.home.groups->replica;
  if (replicas.size() == 1) return tensor.read_into(local, page.range().begin);
  const FileShare own(page);
  const at::Tensor all = allocate(own.share * replicas.size(), local.scalar_type(), page.device());
  tensor.read_into(slice(all, own.in_shard), own.range.begin);
  replicas
      .all_gather(all, all.narrow(0, replicas.rank() * own.share, own.share),
                  "share " + tensor.name)
      .wait();
  local.copy_(all.narrow(0, 0, local.numel()));
}

/// What loading will read for the page. Only an engine's replicas share the reading.
Need need_of(const StoredTensor& tensor, const Page& page) {
  return {tensor.name, page.owner != nullptr ? FileShare(page).range : page.range(), page.split()};
}

at::Tensor read_whole(const StoredTensor& tensor) {
  at::Tensor values = at::empty(tensor.shape, tensor.dtype);
  tensor.read_into(values);
  return values;
}

/// The weights and buffers of one load. Nothing changes before `commit`.
class WeightLoad {
 public:
  WeightLoad(std::vector<Parameter> parameters, NamedTensors buffers, Group* group)
      : parameters_(std::move(parameters)), buffers_(std::move(buffers)), group_(group) {}

  /// Local. Matches the names, and checks every byte that `commit` will read.
  void prepare(const fs::path& path, const LoadWeightsOptions& options) {
    source = WeightSource::open(path, options.tag);
    std::vector<Wanted> wanted;
    wanted.reserve(parameters_.size() + buffers_.size());
    for (const Parameter& parameter : parameters_)
      wanted.push_back({parameter.names, parameter.split().shape});
    for (const auto& [name, buffer] : buffers_) wanted.push_back({{name}, buffer.sizes().vec()});
    matches_ = match_tensors(source, wanted, options, report);

    std::vector<Need> needs;
    for (size_t i = 0; i < matches_.size(); ++i) {
      if (matches_[i] == nullptr) continue;
      const bool cut = i < parameters_.size() && group_ != nullptr;
      if (cut) needs.push_back(need_of(*matches_[i], *parameters_[i].page));
      if (!cut && reads_whole()) needs.push_back({matches_[i]->name, {0, matches_[i]->numel()}});
    }
    if (!source.checkpoint) return;
    source.checkpoint->require_files(needs);
    source.checkpoint->verify(needs);
  }

  /// Collective. Ranks with their own folders might have found different checkpoints there.
  void compare_sources() const {
    std::vector<std::string> lines{text("missing [", listing(report.missing), "]"),
                                   text("mismatched [", listing(report.mismatched), "]")};
    if (source.checkpoint) {
      uint64_t identity = 0;
      for (const auto& part : source.checkpoint->manifest().files)
        identity = identity * 31 + part.header_checksum;
      lines.push_back(text("the checkpoint ", to_hex(identity)));
    }
    group_->agree(lines, "compare what was found to load",
                  "Give every rank the same checkpoint, or name a tag that all have.");
  }

  void commit(const LoadFailures& failures, const Progress& progress) {
    for (StoredTensor& tensor : source.tensors) failures.watch(tensor);
    std::set<Engine::State*> engines;
    std::vector<PagePtr> unowned;
    for (size_t i = 0; group_ != nullptr && i < parameters_.size(); ++i) {
      const PagePtr& page = parameters_[i].page;
      if (page->owner == nullptr) unowned.push_back(page);
      if (page->owner == nullptr && matches_[i] != nullptr) record_read(*page, *matches_[i]);
    }
    agree_on(unowned);

    int64_t total = 0;
    for (const StoredTensor* match : matches_) total += match != nullptr ? match->bytes() : 0;
    int64_t done = 0;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const Parameter& parameter = parameters_[i];
      if (group_ != nullptr && parameter.page->owner == nullptr) {
        settle(std::array{parameter.page});
      } else if (matches_[i] != nullptr && group_ == nullptr) {
        read_plain(*matches_[i], parameter.leaves.front());
      } else if (matches_[i] != nullptr) {
        auto& engine = dynamic_cast<Engine::State&>(*parameter.page->owner);
        ParameterState& slot = *engine.slot_index.at(parameter.page.get());
        read_shard(*matches_[i], *slot.page, slot.weight());
        Engine::State::assign(slot, slot.weight());
        engines.insert(&engine);
      }
      if (matches_[i] == nullptr) continue;
      for (const at::Tensor& leaf : parameter.leaves) leaf.unsafeGetTensorImpl()->bump_version();
      progress(done += matches_[i]->bytes(), total);
    }
    // In the model's order, which unlike that of pointers is the same on every rank.
    for (const Parameter& parameter : parameters_) {
      auto* engine = parameter.page ? dynamic_cast<Engine::State*>(parameter.page->owner) : nullptr;
      if (engines.erase(engine) > 0) engine->publish();
    }
    commit_buffers();
    progress(total, total);
  }

  WeightSource source;
  LoadReport report;

 private:
  bool reads_whole() const { return group_ == nullptr || group_->rank() == 0; }

  static void record_read(Page& page, const StoredTensor& tensor) {
    page.recipe.append(Region({0, page.numel()}),
                       read_op("read " + tensor.name, [own = tensor.sliced(page.split())](
                                                          const at::Tensor& out, int64_t first) {
                         own.read_into(out, first);
                       }));
    page.agreed = false;
  }

  static void read_plain(const StoredTensor& tensor, const at::Tensor& target) {
    if (target.is_contiguous()) return tensor.read_into(target);
    target.copy_(read_whole(tensor));
  }

  void commit_buffers() const {
    std::vector<at::Tensor> loaded;
    for (size_t i = 0; i < buffers_.size(); ++i) {
      const StoredTensor* match = matches_[parameters_.size() + i];
      if (match == nullptr) continue;
      if (reads_whole()) read_plain(*match, buffers_[i].second);
      loaded.push_back(buffers_[i].second);
    }
    if (group_ != nullptr) group_->broadcast_coalesced(loaded, "take rank 0's buffers");
  }

  std::vector<Parameter> parameters_;
  NamedTensors buffers_;
  Group* group_;  // Null for a plain module.
  std::vector<const StoredTensor*> matches_;
};

/// Moments that were read before a load was known to succeed. They held zeros, and go back to that
/// unless they are kept.
class EarlyMoments {
 public:
  EarlyMoments() = default;
  EarlyMoments(const EarlyMoments&) = delete;
  EarlyMoments& operator=(const EarlyMoments&) = delete;
  ~EarlyMoments() {
    for (const auto& [tensor, moment] : read_) moment.zero_();
  }

  void read(const StoredTensor& tensor, const Page& page, const at::Tensor& moment) {
    read_shard(tensor, page, read_[&tensor] = moment);
  }
  /// Whether the tensor has been read.
  bool keep(const StoredTensor& tensor) { return read_.erase(&tensor) > 0; }

 private:
  std::map<const StoredTensor*, at::Tensor> read_;
};

/// The rest of an engine's state. Without `commit`, the engine ends up as it was.
class TrainingLoad {
 public:
  TrainingLoad(Engine::State& state, const WeightSource& source) : state_(state) {
    if (!source.checkpoint) {
      fail(source.path,
           " is not a zeroshard checkpoint, so only its weights can be loaded. Set weights_only.");
    }
    CheckpointReader& reader = *source.checkpoint;
    restore_counters_ = prepare_training(state, reader.manifest().training, source.path.string());
    for (StoredTensor& tensor : reader.tensors(/*optimizer=*/true))
      saved_.emplace(tensor.name, std::move(tensor));
    for (const Manifest::Tensor& tensor : reader.manifest().tensors) {
      if (tensor.value) scalars_[tensor.name] = *tensor.value;
    }
    std::vector<Need> needs;
    std::vector<std::tuple<const StoredTensor*, const Page*, at::Tensor>> blanks;
    for (const ParameterState& slot : state.slots) {
      for (const auto& [key, tensor] : entries(slot)) {
        const bool scalar = scalars_.contains(tensor->name);
        if (!scalar && tensor->shape != slot.split().shape)
          fail(source.path, ": ", tensor->name, " has the wrong shape.");
        bytes += tensor->bytes();
        const bool first = state.groups.all.rank() == 0;
        needs.push_back(scalar ? Need{tensor->name, {0, first ? 1 : 0}}
                               : need_of(*tensor, *slot.page));
        const at::Tensor moment = moment_of(slot, key);
        if (slot.blank && !scalar && moment.defined())
          blanks.emplace_back(tensor, slot.page.get(), moment);
      }
    }
    reader.require_files(needs);
    // A new engine has no moments to lose, so they are checked as they are read, in one pass.
    // Replicas read collectively, which has to wait until no rank can fail.
    if (state.groups.replica.size() == 1) {
      for (const auto& [tensor, page, moment] : blanks) early_.read(*tensor, *page, moment);
    }
    reader.verify(needs);
    if (reader.manifest().world_size != state.groups.all.size() ||
        reader.manifest().tensor_size != state.groups.tensor.size()) {
      return;
    }
    for (const StoredTensor& tensor : reader.private_tensors(state.groups.all.rank())) {
      own_[tensor.name] = read_whole(tensor);
    }
  }

  void commit(const LoadFailures& failures, const Progress& progress) {
    for (auto& [name, tensor] : saved_) failures.watch(tensor);
    restore_counters_();
    state_.reducer.clear();
    state_.divergences.clear();
    int64_t done = 0;
    for (ParameterState& slot : state_.slots) {
      if (slot.trainable) restore_optimizer(slot);
      for (const auto& [key, tensor] : entries(slot)) done += tensor->bytes();
      progress(done, bytes);
    }
    for (const auto& [name, buffer] : list_buffers(*state_.model)) {
      if (const auto found = own_.find(kOwnBufferPrefix + name); found != own_.end())
        buffer.copy_(found->second);
    }
    RandomState random(state_.groups.device());
    if (own_.contains(kHostRandomKey)) random.host = own_[kHostRandomKey];
    if (random.accelerator.defined() && own_.contains(kDeviceRandomKey))
      random.accelerator = own_[kDeviceRandomKey];
    random.restore();
  }

  int64_t bytes = 0;  // Of the optimizer state, on all ranks.

 private:
  std::vector<std::pair<std::string, const StoredTensor*>> entries(
      const ParameterState& slot) const {
    std::vector<std::pair<std::string, const StoredTensor*>> found;
    const std::string prefix = optimizer_prefix(slot.names.front());
    for (auto it = saved_.lower_bound(prefix);
         slot.trainable && it != saved_.end() && it->first.starts_with(prefix); ++it) {
      found.emplace_back(it->first.substr(prefix.size()), &it->second);
    }
    return found;
  }

  static at::Tensor moment_of(const ParameterState& slot, const std::string& key) {
    const auto found = std::ranges::find(slot.moments, key, &NamedTensors::value_type::first);
    return found != slot.moments.end() ? found->second : at::Tensor();
  }

  void restore_optimizer(ParameterState& slot) {
    NamedTensors state;
    for (const auto& [key, tensor] : entries(slot)) {
      if (const auto scalar = scalars_.find(tensor->name); scalar != scalars_.end()) {
        state.emplace_back(key, at::scalar_tensor(scalar->second, tensor->dtype));
        continue;
      }
      const at::Tensor moment = moment_of(slot, key);
      state.emplace_back(key, moment.defined() ? moment : at::empty_like(slot.weight()));
      if (!early_.keep(*tensor)) read_shard(*tensor, *slot.page, state.back().second);
    }
    state_.optimizer.restore(slot, state);
  }

  Engine::State& state_;
  std::function<void()> restore_counters_;
  std::map<std::string, StoredTensor> saved_;
  std::map<std::string, double> scalars_;
  std::map<std::string, at::Tensor> own_;
  EarlyMoments early_;
};

/// The engines that own any of the parameters, in the model's order.
std::vector<Engine::State*> engines_of(const std::vector<Parameter>& parameters) {
  std::vector<Engine::State*> engines;
  for (const Parameter& parameter : parameters) {
    auto* engine = dynamic_cast<Engine::State*>(parameter.page->owner);
    if (engine != nullptr && std::ranges::count(engines, engine) == 0) engines.push_back(engine);
  }
  return engines;
}

void check_writable(const std::vector<Parameter>& parameters, std::string_view use) {
  for (const Parameter& parameter : parameters) {
    if (parameter.page->guards == 0) continue;
    fail(use, " would change ", parameter.page->label(),
         " inside a zs::GatheredParameters guard. End the guard first.");
  }
  for (Engine::State* engine : engines_of(parameters)) engine->prepare_to_write(use);
}

}  // namespace

LoadReport load_weights(ModuleRef module, const fs::path& source,
                        const LoadWeightsOptions& options) {
  std::vector<Parameter> parameters = list_parameters(module.get());
  const NamedTensors buffers = list_buffers(module.get());
  const LoadFailures failures;
  if (is_plain(parameters)) {
    const PlainTensors plain;
    WeightLoad load(parameters, buffers, nullptr);
    load.prepare(source, options);
    load.commit(failures, failures.watch(options.progress));
    failures.throw_read_error(nullptr);
    failures.throw_callback_error();
    return load.report;
  }
  ProcessGroups& groups = present_topology(parameters);
  adopt_parameters(parameters, buffers, groups.all,
                   [&](const Parameter& parameter) { return present_home(parameter, groups); });
  place_buffers(buffers, groups.device(), std::nullopt);
  const PlainTensors plain;
  WeightLoad load(parameters, buffers, &groups.all);
  check_writable(parameters, "zs::load_weights");
  groups.all.run_or_fail_all("load_weights", [&] { load.prepare(source, options); });
  load.compare_sources();
  try {
    load.commit(failures, failures.watch(options.progress));
    failures.throw_read_error(&groups.all);
  } catch (...) {
    for (Engine::State* engine : engines_of(parameters)) engine->half_loaded.weights = true;
    throw;
  }
  failures.throw_callback_error();
  return load.report;
}

LoadedCheckpoint Engine::load_checkpoint(const fs::path& folder, const LoadOptions& options) {
  const PlainTensors plain;
  State& state = *state_;
  state.finish_background();
  state.prepare_to_write("engine.load_checkpoint");
  WeightLoad weights({state.slots.begin(), state.slots.end()}, list_buffers(*state.model),
                     &state.groups.all);
  std::optional<TrainingLoad> training;
  state.groups.all.run_or_fail_all("load_checkpoint", [&] {
    const fs::path path = options.weights_only && options.tag.empty()
                              ? folder
                              : require_checkpoint(folder, options.tag);
    weights.prepare(path, {.allow_unexpected = false});
    if (!options.weights_only) training.emplace(state, weights.source);
  });
  weights.compare_sources();
  const LoadFailures failures;
  const Progress progress = failures.watch(options.progress);
  int64_t weight_bytes = 0;
  const auto report = [&](int64_t done) {
    progress(done, weight_bytes + (training ? training->bytes : 0));
  };
  state.half_loaded.weights = true;
  weights.commit(failures, [&](int64_t done, int64_t total) {
    weight_bytes = total;
    report(done);
  });
  if (training) {
    state.half_loaded.optimizer = true;
    training->commit(failures, [&](int64_t done, int64_t) { report(weight_bytes + done); });
  }
  failures.throw_read_error(&state.groups.all);
  state.half_loaded.weights = false;
  if (training) state.half_loaded.optimizer = false;
  state.monitor.restart();
  failures.throw_callback_error();

  LoadedCheckpoint loaded{.path = weights.source.path, .user_state = "{}"};
  if (const auto& reader = weights.source.checkpoint) {
    const json::value* steps = reader->manifest().training.if_contains("steps");
    loaded.steps = steps != nullptr && steps->is_int64() ? steps->get_int64() : 0;
    loaded.user_state = json::serialize(reader->manifest().user_state);
  }
  return loaded;
}

}  // namespace zeroshard
