#include "checkpoint/load_weights.h"

#include "base/plain_tensors.h"
#include "checkpoint/base_model.h"
#include "checkpoint/file_share.h"
#include "checkpoint/origins.h"
#include "checkpoint/record.h"
#include "model/shard_model.h"
#include "parameter/init_ops.h"
#include "parameter/materialize.h"
#include "parameter/owner.h"

namespace zeroshard {
namespace {

/// What `commit` will read for the parameter. Replicas divide the reading only if the parameter has
/// an owner, because any other parameter is read by its recipe, which cannot communicate.
Need need_of(const std::string& name, const ShardedParameter& parameter) {
  const ShardLayout& layout = parameter.layout();
  return {name, parameter.owner() != nullptr ? FileShare(layout).range : layout.range(),
          layout.slice()};
}

void read_into_ordinary(const StoredTensor& tensor, const at::Tensor& target) {
  if (target.is_contiguous() && !target.is_conj() && !target.is_neg())
    return tensor.read_into(target);
  target.copy_(read_whole(tensor));
}

void before_write(const std::vector<ModelParameter>& parameters) {
  for (const ModelParameter& parameter : parameters) {
    if (!parameter.sharded->guards().any()) continue;
    fail("load_weights would change ", parameter.sharded->label(),
         " inside a GatheredParameters guard. End the guard first.");
  }
  for (ParameterOwner* owner : owners_of(parameters)) owner->before_write("load_weights");
}

}  // namespace

void WeightLoad::convert_source(const DerivedTensors& conversions) {
  const DerivedTensor::Lookup lookup = lookup_in(source_.tensors, source_.path);
  const auto earlier = std::exchange(formulas_, {});
  std::map<std::string, std::optional<Encoding>> codes;
  for (const StoredTensor& tensor : std::exchange(source_.tensors, {}))
    codes[tensor.name] = tensor.codes;
  for (DerivedTensor tensor : conversions) {
    source_.tensors.push_back(tensor.stored(tensor.evaluate(lookup)));
    if (const json::string* name = tensor.formula.if_string())
      source_.tensors.back().codes = codes[std::string(*name)];
    tensor.substitute(earlier);
    formulas_[tensor.name] = tensor.formula;
  }
}

void WeightLoad::convert_as_library() {
  DerivedTensors stored = copies_of(source_.tensors);
  // The loader knows only single names, and would not see that two of them are tied.
  DerivedTensors each_name;
  for (const DerivedTensor& tensor : stored) {
    each_name.push_back(tensor);
    for (const std::string& alias : tensor.aliases) each_name.emplace_back(tensor).name = alias;
  }
  DerivedTensors converted = DerivedTensor::from_json(
      parse_json(model_.library.convert(compact_json(DerivedTensor::to_json(each_name))),
                 "the loaded tensors"));
  std::set<std::string> used;
  for (const DerivedTensor& tensor : converted) {
    used.merge(tensor.sources());
    used.insert(tensor.name);
  }
  // The others are left for `match_tensors` to report.
  std::ranges::copy_if(stored, std::back_inserter(converted),
                       [&](const DerivedTensor& tensor) { return !used.contains(tensor.name); });
  convert_source(converted);
}

size_t WeightLoad::count_known(const DerivedTensors& tensors,
                               const LoadWeightsOptions& options) const {
  std::set<std::string> names;
  for (const ModelParameter& parameter : parameters_)
    names.insert(parameter.names.begin(), parameter.names.end());
  return std::ranges::count_if(tensors, [&](const DerivedTensor& tensor) {
    return names.contains(options.rename ? options.rename(tensor.name) : tensor.name);
  });
}

void WeightLoad::complete_source(const LoadWeightsOptions& options) {
  const FineTuning& tuning = source_.fine_tuning();
  require_same_scales(tuning.adapters, source_.path, parameters_);
  bool has_published_names = !source_.checkpoint;
  if (source_.checkpoint && !keeps_base_) {
    std::ranges::move(base_tensors(source_, {}), std::back_inserter(source_.tensors));
    DerivedTensors tensors = copies_of(source_.tensors);
    std::map<std::string, json::value> merged;
    const bool has_adapters = std::ranges::any_of(parameters_, &ModelParameter::adapter);
    if (!has_adapters) merged = merge_adapters(tuning.adapters, tensors);
    // The same model may have other names without PEFT's wrappers, or in C++.
    const size_t known = count_known(tensors, options);
    if (known < parameters_.size() && !has_adapters && !model_.library.has_adapters) {
      const Record record(*source_.checkpoint);
      std::optional<ModelFolder> folder;
      const auto failure = failure_of([&] { folder = record.folder(/*merged=*/true); });
      if (failure && known == 0) fail(*failure);
      has_published_names = folder && count_known(folder->tensors(), options) > known;
      if (has_published_names) tensors = folder->tensors();
    }
    for (DerivedTensor& tensor : tensors) {
      tensor.substitute(merged);
      if (!tensor.formula.is_string() || has_published_names)
        tensor.dtype = at::isFloatingType(tensor.dtype)
                           ? at::promote_types(tensor.dtype, at::kFloat)
                           : tensor.dtype;
    }
    if (!merged.empty() || has_published_names) convert_source(tensors);
  }
  if (has_published_names && model_.library.convert && !options.rename) convert_as_library();
}

void WeightLoad::read_extra_state() {
  const auto is_extra = [](const StoredTensor& tensor) {
    return tensor.name.ends_with("_extra_state");
  };
  if (!model_.set_extra_state) return;
  StoredTensors stored;
  if (source_.checkpoint) {
    const bool has_own =
        group_ != nullptr && source_.checkpoint->manifest().world_size == group_->size();
    stored = source_.checkpoint->extra_state(has_own ? group_->rank() : 0);
  } else {
    std::ranges::copy_if(source_.tensors, std::back_inserter(stored), is_extra);
    std::erase_if(source_.tensors, is_extra);
  }
  for (const StoredTensor& tensor : stored)
    extra_state_.emplace_back(tensor.name, read_whole(tensor));
}

void WeightLoad::prepare(const fs::path& path, const LoadWeightsOptions& options) {
  source_ = WeightSource::open(path, options.tag);
  is_lazy_ = options.lazy;
  is_lasting_ = !may_expire(source_.path);
  read_extra_state();
  complete_source(options);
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
    if (matches_[i] == nullptr) continue;
    const bool is_sharded = i < parameters_.size() && group_ != nullptr;
    const DerivedTensor made{.formula = formula_of(*matches_[i])};
    for (const std::string& name : made.sources()) {
      if (of_base.contains(name)) {
        // The first read verifies the whole tensor.
        if (matches_[i]->numel() > 0) matches_[i]->read_into(at::empty({1}));
      } else if (is_sharded && made.formula.is_string()) {
        needs.push_back(need_of(name, *parameters_[i].sharded));
      } else if (is_sharded || reads_whole()) {
        needs.push_back({name, {0, source_.checkpoint->numel_of(name)}});
      }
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

json::value WeightLoad::formula_of(const StoredTensor& match) const {
  const auto found = formulas_.find(match.name);
  return found != formulas_.end() ? found->second : json::value(match.name);
}

std::optional<Origin> WeightLoad::origin_of(const StoredTensor& match) const {
  // A run's own checkpoint, or the file of its adapters, is no base.
  if (keeps_base_ || source_.path.stem() == "adapter_model") return std::nullopt;
  const json::value formula = formula_of(match);
  for (const auto& tensor : source_.fine_tuning().base) {
    if (formula == json::value(tensor.names.front()))
      return {{tensor.source, json::serialize(tensor.formula)}};
  }
  return {{fs::absolute(source_.path).string(), json::serialize(formula), is_lasting_}};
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
    parameter->record(Region({0, parameter->numel()}), file_op("read " + matches_[i]->name, own));
  }
  agree_on_recipes(unowned);
}

void WeightLoad::read_unowned(const Progress& progress) const {
  std::vector<ParameterPtr> unowned;
  for (const ModelParameter& parameter : parameters_) {
    if (parameter.sharded->owner() != nullptr || is_read_later(parameter)) continue;
    // Only now is it known whether the values come in codes that can be kept.
    ShardingSpec spec = parameter.sharded->spec();
    spec.encoding = encoding_for(parameter, spec);
    change_spec(*parameter.sharded, spec);
    unowned.push_back(parameter.sharded);
  }
  materialize(unowned, progress);
}

void WeightLoad::commit_parameter(const ModelParameter& parameter,
                                  const StoredTensor* match) const {
  const ParameterPtr& sharded = parameter.sharded;
  if (group_ == nullptr) {
    if (match != nullptr) read_into_ordinary(*match, parameter.leaves.front());
  } else if (sharded->owner() != nullptr && match != nullptr) {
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
  const auto is_unowned = [&](size_t i) {
    return group_ != nullptr && parameters_[i].sharded->owner() == nullptr;
  };
  int64_t done = 0;
  for (size_t i = 0; i < parameters_.size(); ++i)
    done += matches_[i] != nullptr && is_unowned(i) ? matches_[i]->bytes() : 0;
  // A shard's dtype may differ from its file's, in whose bytes the progress is counted.
  if (group_ != nullptr) {
    read_unowned([&](int64_t read, int64_t all) {
      progress(std::llround(static_cast<double>(done) * static_cast<double>(read) /
                            static_cast<double>(std::max<int64_t>(all, 1))),
               total);
    });
  }
  std::vector<ModelParameter> loaded;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    commit_parameter(parameters_[i], matches_[i]);
    if (matches_[i] == nullptr) continue;
    parameters_[i].bump_version();
    note_origin(parameters_[i], origin_of(*matches_[i]));
    loaded.push_back(parameters_[i]);
    if (!is_unowned(i)) progress(done += matches_[i]->bytes(), total);
  }
  for (ParameterOwner* owner : owners_of(loaded)) owner->after_write();
  commit_buffers();
  if (!extra_state_.empty()) model_.set_extra_state(extra_state_);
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
  WeightLoad load(model, parameters, group);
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
    load.commit(failures, failures.watch(options.progress ? options.progress : print_progress()));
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
