#include "dispatch/combine.h"

#include <ATen/ATen.h>

#include "base/plain_tensors.h"
#include "dispatch/record.h"
#include "dispatch/scope.h"
#include "parameter/init_ops.h"

namespace zeroshard {
namespace {

// A recipe is run once for each run of a part, which would be slow for shorter runs.
constexpr int64_t kShortestJoinedRun = 1024;
constexpr int64_t kComparedAtOnce = int64_t{1} << 20;

/// The tensors of the call, if all are deferred, contiguous, and alike in dtype and device.
std::optional<std::vector<Source>> sources_of(const Call& call, size_t tensors) {
  if (call.managed.size() != tensors) return std::nullopt;
  std::vector<Source> sources;
  for (const auto& [tensor, storage, argument] : call.managed) {
    if (!is_replayable(tensor) || !tensor.is_contiguous() || storage->spec().split ||
        !tensor.options().type_equal(call.managed.front().tensor.options()))
      return std::nullopt;
    sources.push_back({storage->recipe(), tensor.storage_offset()});
  }
  return sources;
}

}  // namespace

bool defer_join(const Call& call) {
  const auto is_parameter = [](const Call::Managed& each) {
    return each.storage->parameter() != nullptr;
  };
  if (Scope::current() == nullptr || call.differentiable() ||
      std::ranges::any_of(call.managed, is_parameter))
    return false;
  const auto sources = sources_of(call, call.named("tensors").toListRef().size());
  if (!sources) return false;

  const PlainTensors plain;
  // The operator itself checks the shapes, on tensors that have no data.
  std::vector<at::Tensor> shapes;
  for (const Call::Managed& each : call.managed)
    shapes.push_back(at::empty(each.tensor.sizes(), at::kMeta));
  const int64_t dim = call.named("dim").toInt();
  torch::jit::Stack stack{shapes, dim};
  call.op.callBoxed(stack);
  const Shape shape = stack.front().toTensor().sizes().vec();
  const int64_t rounds =
      element_count(std::span(shape).first(at::maybe_wrap_dim(dim, std::ssize(shape))));
  std::vector<JoinedPart> parts;
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (rounds == 0 || shapes[i].numel() / rounds < kShortestJoinedRun) return false;
    parts.push_back({(*sources)[i], shapes[i].numel() / rounds});
  }
  const at::Tensor& first = call.managed.front().tensor;
  const at::Tensor result =
      c10::make_intrusive<ManagedStorage>(
          Recipe(first.scalar_type(), element_count(shape), join_op(std::move(parts))), shape,
          first.device(), *Scope::current())
          ->make_tensor();
  Scope::watch(result);
  call.finish(result);
  return true;
}

bool compare_recipes(const Call& call) {
  const auto sources = sources_of(call, 2);
  if (!sources) return false;
  const at::Tensor& first = call.managed.front().tensor;
  // The ranks must get the same answer, which only recipes without inputs of their own ensure.
  RankInputs inputs;
  for (const Source& source : *sources) source.recipe.collect(inputs);
  if (!inputs.keys.empty() || !inputs.values.empty() || inputs.sliced) return false;

  const PlainTensors plain;
  bool equal = first.sizes() == call.managed.back().tensor.sizes();
  const at::Tensor pieces =
      at::empty({2, std::min(first.numel(), kComparedAtOnce)}, first.scalar_type());
  for (int64_t start = 0; equal && start < first.numel(); start += kComparedAtOnce) {
    const at::Tensor used = pieces.narrow(1, 0, std::min(kComparedAtOnce, first.numel() - start));
    for (const int side : {0, 1})
      (*sources)[side].recipe.evaluate(used[side], start + (*sources)[side].shift);
    equal = used[0].equal(used[1]);
  }
  call.finish(equal);
  return true;
}

}  // namespace zeroshard
