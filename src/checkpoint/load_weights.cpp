#include "checkpoint/load_weights.h"

#include "base/plain_tensors.h"
#include "checkpoint/base_model.h"
#include "checkpoint/file_share.h"
#include "model/shard_model.h"
#include "parameter/init_ops.h"
#include "parameter/materialize.h"
#include "parameter/owner.h"

namespace zeroshard {
namespace {

/// What `commit` will read for the parameter. Replicas divide the reading only if the parameter has
/// an owner, because any other parameter is read by its recipe, which cannot communicate.
Need need_of(const StoredTensor& tensor, const ShardedParameter& parameter) {
  const ShardLayout& layout = parameter.layout();
  return {tensor.name, parameter.owner() != nullptr ? FileShare(layout).range : layout.range(),
          layout.slice()};
}

void read_into_ordinary(const StoredTensor& tensor, const at::Tensor& target) {
  if (target.is_contiguous() && !target.is_conj() && !target.is_neg())
    return tensor.read_into(target);
  target.copy_(read_whole(tensor));
}

void before_write(const std::vector<ModelParameter>& parameters) {
  for (const ModelParameter& parameter : parameters) {
    if (!parameter.sharded->is_guarded()) continue;
    fail("zs::load_weights would change ", parameter.sharded->label(),
         " inside a zs::GatheredParameters guard. End the guard first.");
  }
  for (ParameterOwner* owner : owners_of(parameters)) owner->before_write("zs::load_weights");
}

}  // namespace

void WeightLoad::complete_source() {
  const FineTuning& tuning = source_.fine_tuning();
  require_same_scales(tuning.adapters, source_.path, parameters_);
  if (keeps_base_) return;
  add_base(source_, {});
  is_merged_ =
      !tuning.adapters.empty() && std::ranges::none_of(parameters_, &ModelParameter::adapter);
  if (is_merged_) merge_adapters(source_);
}

void WeightLoad::prepare(const fs::path& path, const LoadWeightsOptions& options) {
  source_ = WeightSource::open(path, options.tag);
  is_lazy_ = options.lazy;
  complete_source();
  std::set<std::string> of_base;
  for (const auto& tensor : source_.fine_tuning().base) of_base.insert(tensor.names.front());
  std::vector<Wanted> wanted;
  wanted.reserve(parameters_.size() + buffers_.size());
  for (const ModelParameter& parameter : parameters_) {
    wanted.push_back({.names = parameter.names,
                      .shape = parameter.slice().shape,
                      .is_optional = keeps_base_ && of_base.contains(parameter.names.front())});
  }
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const auto& [name, buffer] = buffers_[i];
    wanted.push_back({{name},
                      buffer.sizes().vec(),
                      /*is_buffer=*/true,
                      !buffer_shapes_.empty() && buffer_shapes_[i].varies});
  }
  matches_ = match_tensors(source_, wanted, options, report_);
  if (!source_.checkpoint) return;

  std::vector<Need> needs;
  for (size_t i = 0; i < matches_.size(); ++i) {
    if (matches_[i] == nullptr || of_base.contains(matches_[i]->name)) continue;
    if (i < parameters_.size() && group_ != nullptr) {
      needs.push_back(need_of(*matches_[i], *parameters_[i].sharded));
    } else if (reads_whole()) {
      needs.push_back({matches_[i]->name, {0, matches_[i]->numel()}});
    }
  }
  source_.checkpoint->require_files(needs);
  source_.checkpoint->verify(needs);
}

std::vector<std::string> WeightLoad::resizable_buffers() const {
  std::vector<std::string> names;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const StoredTensor* match = matches_[parameters_.size() + i];
    if (match != nullptr && match->resizable) names.push_back(buffers_[i].first);
  }
  return names;
}

void WeightLoad::compare_sources() const {
  std::vector<std::string> lines{text("missing [", listing(report_.missing), "]"),
                                 text("mismatched [", listing(report_.mismatched), "]")};
  if (source_.checkpoint) {
    uint64_t identity = 0;
    for (const auto& part : source_.checkpoint->manifest().files)
      identity = identity * 31 + part.header_checksum;
    lines.push_back(text("the checkpoint ", to_hex(identity)));
  }
  group_->agree(lines, "compare what was found to load",
                "Give every rank the same checkpoint, or name a tag that all have.");
  if (keeps_base_) require_same_base(source_, parameters_, *group_);
}

bool WeightLoad::is_read_later(const ModelParameter& parameter) const {
  return parameter.sharded && parameter.sharded->owner() == nullptr &&
         (is_lazy_ || awaits_freezing(parameter));
}

// The checkpoints of a run come and go, so only weights from files that last have an origin.
std::optional<ShardedParameter::Origin> WeightLoad::origin_of(const StoredTensor& match) const {
  if (keeps_base_ || is_merged_) return std::nullopt;
  if (source_.fine_tuning().empty() && !source_.may_expire())
    return {{fs::absolute(source_.path).string(), match.name}};
  for (const auto& tensor : source_.fine_tuning().base) {
    if (tensor.names.front() == match.name) return {{tensor.source, tensor.stored_name}};
  }
  return std::nullopt;
}

/// For a parameter without an owner, reading the file becomes the only write in the recipe. The
/// constructor's initialization is dropped from the recipe, and so never runs.
void WeightLoad::record_reads(const LoadFailures& failures) const {
  std::vector<ParameterPtr> unowned;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const ParameterPtr& parameter = parameters_[i].sharded;
    if (parameter->owner() != nullptr) continue;
    unowned.push_back(parameter);
    if (matches_[i] == nullptr) continue;
    StoredTensor own = matches_[i]->sliced(parameter->layout().slice());
    // An error in a later read is thrown to the caller that needs the values.
    if (!is_read_later(parameters_[i])) failures.watch(own);
    const auto read = [own](const at::Tensor& out, int64_t first) { own.read_into(out, first); };
    parameter->record(Region({0, parameter->numel()}),
                      read_op("read " + matches_[i]->name, matches_[i]->dtype, read));
  }
  agree_on_recipes(unowned);
}

void WeightLoad::commit_parameter(const ModelParameter& parameter,
                                  const StoredTensor* match) const {
  const ParameterPtr& sharded = parameter.sharded;
  if (group_ == nullptr) {
    if (match != nullptr) read_into_ordinary(*match, parameter.leaves.front());
  } else if (sharded->owner() == nullptr) {
    if (!is_read_later(parameter)) materialize(std::array{sharded});
  } else if (match != nullptr) {
    const LocalVector master = sharded->owner()->master(*sharded);
    read_shard(*match, sharded->layout(), master);
    sharded->assign(master);
  }
}

void WeightLoad::commit_buffers() const {
  std::vector<at::Tensor> loaded;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const StoredTensor* match = matches_[parameters_.size() + i];
    if (match == nullptr) continue;
    resize_buffer(buffers_[i].second, match->shape);
    if (reads_whole()) read_into_ordinary(*match, buffers_[i].second);
    loaded.push_back(buffers_[i].second);
  }
  if (group_ != nullptr) group_->broadcast_coalesced(loaded, "take rank 0's buffers");
}

void WeightLoad::commit(const LoadFailures& failures, const Progress& progress) {
  if (group_ != nullptr) record_reads(failures);
  for (StoredTensor& tensor : source_.tensors) failures.watch(tensor);
  int64_t total = 0;
  for (const StoredTensor* match : matches_) total += match != nullptr ? match->bytes() : 0;
  int64_t done = 0;
  std::vector<ModelParameter> loaded;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    commit_parameter(parameters_[i], matches_[i]);
    if (matches_[i] == nullptr) continue;
    parameters_[i].bump_version();
    if (group_ != nullptr) parameters_[i].sharded->set_origin(origin_of(*matches_[i]));
    loaded.push_back(parameters_[i]);
    progress(done += matches_[i]->bytes(), total);
  }
  for (ParameterOwner* owner : owners_of(loaded)) owner->after_write();
  commit_buffers();
  progress(total, total);
}

LoadReport load_weights(const ModelView& model, const fs::path& source,
                        const LoadWeightsOptions& options) {
  std::vector<ModelParameter> parameters = list_parameters(model);
  const NamedTensors buffers = list_buffers(model);
  check_buffers(buffers);
  for (const ParameterOwner* owner : owners_of(parameters)) owner->refuse_if_model_changed();
  Group* group = nullptr;
  if (!is_plain(parameters)) {
    group = &adopt_parameters(parameters, buffers).all;
    place_buffers(list_all_buffers(model), group->device(), std::nullopt);
  }
  const PlainTensors plain;
  WeightLoad load(parameters, buffers, group);
  if (group == nullptr) {
    load.prepare(source, options);
  } else {
    before_write(parameters);
    load.allow_resizing(compare_buffer_shapes(buffers, {}, *group, "load_weights"));
    group->run_or_fail_all("load_weights", [&] { load.prepare(source, options); });
    load.compare_sources();
  }
  const LoadFailures failures;
  try {
    load.commit(failures, failures.watch(options.progress));
    failures.throw_read_error(group);
  } catch (...) {
    for (ParameterOwner* owner : owners_of(parameters)) owner->after_failed_write();
    throw;
  }
  failures.throw_callback_error();
  return load.report();
}

LoadReport load_weights(ModuleRef module, const fs::path& source,
                        const LoadWeightsOptions& options) {
  return load_weights(view_of(module.get()), source, options);
}

}  // namespace zeroshard
