#include "engine/unguarded_writes.h"

#include <c10/util/ScopeExit.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "kernels/checksum.h"

namespace zeroshard {

UnguardedWrites::UnguardedWrites(std::vector<ParameterPtr> parameters, ProcessGroups& groups,
                                 int64_t model, std::function<void()> before,
                                 std::function<void(ShardedParameter&)> after)
    : parameters_(std::move(parameters)),
      ranks_(groups.data),
      before_(std::move(before)),
      after_(std::move(after)),
      task_(
          Task::Kind::kWrite, groups.mesh.handle(), model,
          [this](const TaskContext& context) { run(context); },
          [] { return "write to a weight"; }) {}

void UnguardedWrites::write(const ShardedParameter& parameter, at::Tensor values,
                            at::Tensor unrounded) {
  const auto index = std::ranges::find(parameters_, &parameter, &ParameterPtr::get);
  wanted_ = {index - parameters_.begin(), std::move(values), std::move(unrounded)};
  const auto forget = c10::make_scope_exit([&] { wanted_.reset(); });
  // A lower rank may be writing to another weight.
  while (wanted_) task_.request_between_passes();
}

void UnguardedWrites::run(const TaskContext& context) {
  const PlainTensors plain;
  // A rank's report is the index of its parameter, a checksum, and '+' if it has unrounded values.
  std::string own;
  if (context.is_wanted) {
    const at::Tensor values = wanted_->values.cpu();
    const std::span<char> bytes = bytes_of(values);
    own = text(wanted_->parameter, " ", checksum_block({bytes.data(), bytes.size()}),
               wanted_->unrounded.defined() ? "+" : "");
  }
  const std::vector<std::string> reports = ranks_.all_gather_object(own, "write to a weight");
  const auto first = std::ranges::find_if_not(reports, &std::string::empty);
  const auto root = static_cast<int>(first - reports.begin());
  const int64_t index = std::stoll(*first);
  ShardedParameter& parameter = *parameters_[index];
  const auto other = std::ranges::find_if(reports, [&](const std::string& each) {
    return !each.empty() && std::stoll(each) == index && each != *first;
  });
  if (other != reports.end()) {
    fail(
        "ranks ", root, " and ", other - reports.begin(), " wrote different values to ",
        parameter.label(),
        ", so neither write was made. Write alike on all ranks, or on one alone, or use a writable "
        "GatheredParameters guard. Keep running statistics in buffers.");
  }
  const auto take = [&](at::Tensor Write::* part, at::ScalarType dtype) {
    at::Tensor whole = root == ranks_.rank() ? ((*wanted_).*part).to(ranks_.device())
                                             : allocate(parameter.numel(), dtype, ranks_.device());
    ranks_.broadcast(whole, root, text("take rank ", root, "'s ", parameter.label())).wait();
    return whole;
  };

  before_();
  parameter.reshard();
  const at::Tensor values = take(&Write::values, parameter.dtype());
  if (parameter.is_open()) parameter.unsharded().copy_(values);
  parameter.assign(slice(values, parameter.range()));
  if (first->ends_with('+')) {
    parameter.unrounded().offer(parameter.shard(),
                                slice(take(&Write::unrounded, at::kFloat), parameter.range()));
  }
  after_(parameter);
  if (context.is_wanted && wanted_->parameter == index) wanted_.reset();
}

}  // namespace zeroshard
