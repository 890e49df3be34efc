#include "model/guard_writes.h"

#include <ATen/ATen.h>

#include "base/plain_tensors.h"
#include "kernels/checksum.h"

namespace zeroshard {
namespace {

at::Tensor checksum_of(const ShardedParameter& parameter) {
  const at::Tensor values = parameter.unsharded();
  if (values.is_cpu()) {
    const std::span<char> bytes = bytes_of(values);
    return at::scalar_tensor(static_cast<int64_t>(checksum_block({bytes.data(), bytes.size()})),
                             at::kLong);
  }
  // As in Fletcher's checksum, the sum of the running sums weighs each value by its place, so two
  // changes seldom cancel. The sums are 64 bits wide, so a large parameter goes in pieces.
  constexpr int64_t kPiece = int64_t{1} << 22;
  at::Tensor sum;
  for (const at::Tensor& piece : values.view(at::kShort).split(kPiece))
    sum = sum.defined() ? sum + piece.cumsum(0).sum() : piece.cumsum(0).sum();
  return sum;
}

}  // namespace

PointerWrites::PointerWrites(Parameters parameters) {
  const PlainTensors plain;
  for (const ParameterPtr& parameter : parameters) {
    checksums_.push_back(checksum_of(*parameter));
    writable_guards_begun_.push_back(parameter->guards().writable_begun());
  }
}

at::Tensor PointerWrites::find(Parameters parameters) const {
  const PlainTensors plain;
  std::vector<at::Tensor> now;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const bool may_change = parameters[i]->guards().any_writable() ||
                            parameters[i]->guards().writable_begun() != writable_guards_begun_[i];
    now.push_back(may_change ? checksums_[i] : checksum_of(*parameters[i]));
  }
  return at::stack(now) != at::stack(checksums_);
}

bool take_assigned_data(ShardedParameter& parameter) {
  const at::Tensor leaf = parameter.storage().main_tensor();
  if (!leaf.defined() || ShardedParameter::of(leaf) == &parameter) return true;
  const at::Tensor assigned = leaf.variable_data();
  {
    const PlainTensors plain;
    leaf.set_data(parameter.storage().make_tensor());
  }
  if (assigned.sizes() != parameter.shape()) return false;
  const c10::NoGradGuard no_grad;
  leaf.copy_(assigned);
  return true;
}

}  // namespace zeroshard
