#include "parameter/sharded_parameter.h"

#include <ranges>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "kernels/encoding.h"
#include "parameter/held_weights.h"
#include "parameter/init_ops.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

constexpr size_t kMostNames = 4;

}  // namespace

ShardedParameter::ShardedParameter(ManagedStorage& storage, int64_t id, Shape shape,
                                   ShardingSpec spec, const Recipe& values)
    : storage_(storage), id_(id), recipe_(values) {
  reset(std::move(spec), std::move(shape), values);
  storage_.explain_missing_data(label());
}

ShardedParameter::~ShardedParameter() {
  gather_task_.reset();
  HeldWeights::get().forget(*this);
}

void ShardedParameter::set_name(std::string name) {
  name_ = std::move(name);
  if (!is_open()) storage_.explain_missing_data(name_);
}

ShardedParameter* ShardedParameter::of(const at::Tensor& tensor) {
  const ManagedStorage* storage = ManagedStorage::of(tensor);
  return storage != nullptr ? storage->parameter() : nullptr;
}

ParameterPtr ShardedParameter::share() { return ParameterPtr(storage_.share()); }

std::string ShardedParameter::label() const {
  if (!name_.empty()) return name_;
  return text("parameter ", id_, " ", at::IntArrayRef(layout().slice().shape));
}

void ShardedParameter::require(const char* action, bool condition, const char* otherwise) const {
  if (condition) return;
  fail("cannot ", action, " ", label(), ", which is ", otherwise,
       ". This is a bug in zeroshard: please report it, with the calls that led here.");
}

void ShardedParameter::require(const char* action, std::initializer_list<Residency> allowed) const {
  constexpr std::array kNames{"not materialized", "sharded", "being gathered", "unsharded",
                              "persistent"};
  require(action, std::ranges::find(allowed, residency_) != allowed.end(),
          kNames.at(static_cast<size_t>(residency_)));
}

void ShardedParameter::transition(const char* action, std::initializer_list<Residency> from,
                                  Residency to) {
  require(action, from);
  residency_ = to;
}

void ShardedParameter::record(const Region& region, InitOpPtr op) {
  // A rank that is still in an earlier pass must get the old values.
  gather_task_->finish_serving();
  note_change();
  require("record a write to", owner_ == nullptr, "owned by an engine");
  reshard();  // An unsharded copy would miss the write.
  recipe_.append(region, std::move(op));
  agreement_.is_reached = false;
}

void ShardedParameter::materialize() {
  require("materialize", agreement_.is_reached, "not yet compared between the ranks");
  if (!is_everywhere_) reshard();
  const PlainTensors plain;
  const LocalVector given =
      keeps_unrounded() && recipe_.rounds()
          ? unrounded_.run(recipe_, store_, spec().offloaded ? at::kCPU : device())
          : LocalVector();
  const bool is_new = residency_ == Residency::kUnmaterialized;
  const LocalVector padded = is_new ? store_.allocate() : store_.padded();
  if (spec().encoding) set_checksum(0);
  if (given.defined() && recipe_.is_one_write()) {
    store_.values_in(padded).copy_from(given);  // Running the recipe again would read a file twice.
  } else {
    const bool from_zero = is_new || recipe_.is_one_write();
    store_.values_in(padded).for_each_piece(from_zero ? Direction::kWrite : Direction::kReadWrite,
                                            [&](const at::Tensor& piece, Range part) {
                                              const int64_t first = range().begin + part.begin;
                                              from_zero ? recipe_.evaluate(piece, first)
                                                        : recipe_.apply(piece, first);
                                            });
  }
  if (is_new) {
    transition("materialize", {Residency::kUnmaterialized}, Residency::kSharded);
    store_.keep(padded);
  }
  recipe_ = Recipe(dtype(), numel());
}

void ShardedParameter::materialize_from(const at::Tensor& values) {
  recipe_ = Recipe(values.scalar_type(), numel(), values_op(values)).cast(dtype());
  agreement_.is_reached = true;
  materialize();
}

bool ShardedParameter::try_keeping_shard(const ShardingSpec& spec) {
  require("change the spec of", owner_ == nullptr, "owned by an engine");
  return store_.try_spec(spec);
}

void ShardedParameter::reset(ShardingSpec spec, Shape shape, const Recipe& values) {
  require("reset", owner_ == nullptr, "owned by an engine");
  reshard();
  transition("reset", {Residency::kUnmaterialized, Residency::kSharded},
             Residency::kUnmaterialized);
  unrounded_.drop();
  const at::ScalarType before = dtype();
  recipe_ = values.cast(spec.dtype.value_or(values.dtype()));
  if (dtype() != before) storage_.note_conversion_from(before);
  if (!gather_task_ || &spec.groups->mesh != &groups().mesh) {
    gather_task_.emplace(
        Task::Kind::kGather, spec.groups->mesh.handle(), id_,
        [this](const TaskContext& context) { run_gather_task(*this, context); },
        [this] { return "gather " + label(); });
  }
  store_ = ShardStore(std::move(spec), std::move(shape), dtype());
  storage_.set_nbytes(numel() * at::elementSize(dtype()));
  storage_.hide(device());
}

ShardedParameter::Backup::Backup(const ShardedParameter& parameter)
    : recipe_(parameter.recipe_),
      agreed_(parameter.agreement_.is_reached),
      store_(parameter.store_),
      unrounded_(parameter.unrounded_),
      origin_(parameter.provenance_.origin) {}

void ShardedParameter::restore(const Backup& backup) {
  reset(backup.store_.spec(), backup.store_.layout().shape, backup.recipe_);
  agreement_.is_reached = backup.agreed_;
  store_ = backup.store_;
  unrounded_ = backup.unrounded_;
  provenance_.origin = backup.origin_;
  if (store_.padded().defined())
    transition("restore", {Residency::kUnmaterialized}, Residency::kSharded);
}

LocalVector ShardedParameter::shard() const {
  if (store_.padded().defined()) return store_.values_in(store_.padded());
  require("read", agreement_.is_reached, "not yet compared between the ranks");
  return LocalVector::computed(
      range().size(), dtype(),
      [recipe = recipe_, begin = range().begin](const at::Tensor& out, int64_t first) {
        recipe.evaluate(out, begin + first);
      });
}

uint64_t ShardedParameter::checksum() {
  if (store_.checksum() == nullptr) store_.set_checksum(store_.checksum_of(shard()));
  return *store_.checksum();
}

bool ShardedParameter::keeps_unrounded() const {
  // A frozen parameter usually gets no master weights, and the extra copy would triple its memory.
  const at::Tensor tensor = storage_.main_tensor();
  return at::isReducedFloatingType(dtype()) && spec().expects_masters && !spec().encoding &&
         (spec().has_frozen_master || (tensor.defined() && tensor.requires_grad()));
}

void ShardedParameter::note_change() {
  // A copy that this rank holds for itself would keep the old values.
  if (!is_everywhere_) reshard();
  store_.forget_checksum();
  provenance_.give_up([this] { return label(); });
}

void ShardedParameter::assign(const LocalVector& values) {
  require("overwrite", is_up_to_date(), "not materialized");
  note_change();
  shard().copy_from(values);
}

void ShardedParameter::begin_unshard(at::Tensor buffer, std::shared_ptr<AllGather> gather) {
  require("gather", is_up_to_date(), "not materialized");
  if (residency_ == Residency::kSharded) {
    // With one rank the buffer is the shard itself, which belongs to no stream in particular.
    gathered_on_ = buffer.is_same(store_.padded().tensor()) ? HomeStream() : HomeStream(device());
  }
  if (residency_ != Residency::kPersistent)
    transition("gather", {Residency::kSharded, Residency::kUnsharded}, Residency::kGathering);
  unsharded_ = std::move(buffer);
  gather_ = std::move(gather);
  is_everywhere_ = true;
}

void ShardedParameter::begin_spare_gather(std::shared_ptr<AllGather> gather) {
  require("gather again", {Residency::kUnsharded});
  spare_gather_ = std::move(gather);
  is_everywhere_ = true;
}

void ShardedParameter::launch_gather() {
  if (gather_) gather_->launch();
  if (!spare_gather_) return;
  const PlainTensors plain;
  spare_gather_->launch();
  std::exchange(spare_gather_, nullptr)->wait();
}

void ShardedParameter::end_unshard_everywhere() {
  is_everywhere_ = false;
  if (spare_gather_ && spare_gather_->is_launched())
    std::ignore = failure_of([&] { launch_gather(); });
  spare_gather_.reset();
}

void ShardedParameter::wait_for_unshard() {
  if (gather_) gather_->launch();
  if (residency_ != Residency::kPersistent)
    transition("wait for", {Residency::kGathering, Residency::kUnsharded}, Residency::kUnsharded);
  if (gather_) {
    const PlainTensors plain;
    std::exchange(gather_, nullptr)->wait();
  }
  if (residency_ != Residency::kPersistent) gathered_on_.lend(unsharded_);
}

void ShardedParameter::reshard() {
  if (is_open() || !unsharded_.defined()) return;
  end_unshard_everywhere();
  // A gather that is still reading from disk keeps the buffer alive, and may never be needed.
  if (gather_ && !gather_->is_launched()) gather_.reset();
  // The buffer must not be reused while the all-gather still writes to it. Destructors call this
  // method, so it must not throw. If the job has failed, the next collective says so.
  std::ignore = failure_of([&] { wait_for_unshard(); });
  gather_.reset();
  transition("reshard", {Residency::kGathering, Residency::kUnsharded}, Residency::kSharded);
  unsharded_.reset();
}

void ShardedParameter::persist() {
  require("keep", owner_ != nullptr, "not owned by an engine");
  require("keep", agreement_.is_reached, "not yet compared between the ranks");
  const PlainTensors plain;
  if (residency_ == Residency::kUnmaterialized) {
    if (keeps_unrounded() && recipe_.rounds()) unrounded_.run(recipe_, store_, device());
    const at::Tensor all = allocate(layout().partition.padded(), dtype(), device());
    recipe_.evaluate(slice(all, {0, numel()}), 0);
    slice(all, {numel(), all.numel()}).zero_();
    recipe_ = Recipe(dtype(), numel());
    unsharded_ = all;
  }
  transition("keep", {Residency::kUnmaterialized, Residency::kUnsharded}, Residency::kPersistent);
  const Group& group = groups().shard;
  const int64_t chunk = layout().partition.chunk;
  is_everywhere_ = true;
  store_.keep(group.size() == 1 ? unsharded_ : unsharded_.narrow(0, group.rank() * chunk, chunk));
  open();
}

void ShardedParameter::open() {
  require("open", {Residency::kUnsharded, Residency::kPersistent});
  if (decoded_.defined()) {
    decoded_on_.lend(decoded_);
  } else if (spec().encoding) {
    const PlainTensors plain;
    decoded_ = groups().pool->take(numel(), dtype());
    decoded_on_ = HomeStream(device());
    decode(*spec().encoding, unsharded_, decoded_);
  }
  if (open_count_++ == 0) storage_.show((spec().encoding ? decoded_ : unsharded_).data_ptr());
}

void ShardedParameter::close() {
  require("close", is_open(), "not open");
  if (--open_count_ > 0) return;
  storage_.hide(device());
  decoded_.reset();
}

at::Tensor ShardedParameter::give_up_unsharded() {
  if (residency_ != Residency::kUnsharded || open_count_ != 1 || is_everywhere_ ||
      spec().encoding || unsharded_.is_same(store_.padded().tensor()))
    return {};
  transition("give up the buffer of", {Residency::kUnsharded}, Residency::kSharded);
  return std::exchange(unsharded_, {});
}

ShardedParameter::Attachment ShardedParameter::attach(ParameterOwner& owner) {
  require("attach an engine to", owner_ == nullptr, "owned by an engine");
  owner_ = &owner;
  return Attachment(share());
}

void ShardedParameter::detach(bool ends_ordinary) {
  const PlainTensors plain;
  owner_ = nullptr;
  // Drop a gather without waiting for it, because the other ranks may have failed.
  gather_.reset();
  spare_gather_.reset();
  if (residency_ == Residency::kPersistent) {
    if (ends_ordinary) note_change();
    // This call destroys the parameter, so nothing may follow it.
    if (ends_ordinary && !guards_.any()) return storage_.dissolve_parameter(at::Tensor(unsharded_));
    // If there is no memory for the copy, the shard stays a view, and keeps the whole buffer alive.
    if (!store_.padded().tensor().is_same(unsharded_))
      std::ignore = failure_of([&] { store_.keep(store_.padded().tensor().clone()); });
    transition("release", {Residency::kPersistent}, Residency::kUnsharded);
    gathered_on_ = HomeStream();
    close();
  }
  if (!guards_.any()) end_unshard_everywhere();
  reshard();
}

std::string names_of(Parameters parameters) {
  const auto label = [](const ParameterPtr& parameter) { return parameter->label(); };
  return listing(parameters | std::views::transform(label), kMostNames);
}

std::string label_of(Parameters parameters) {
  if (parameters.size() <= kMostNames) return names_of(parameters);
  uint64_t ids = 0;
  for (const ParameterPtr& parameter : parameters) ids = (ids * 31 + parameter->id()) % 999983;
  return text(names_of(parameters), " #", ids);
}

}  // namespace zeroshard
