#include "dispatch/operator.h"

#include <unordered_map>

#include <torch/csrc/utils/schema_info.h>

#include "base/plain_tensors.h"

namespace zeroshard {
namespace {

using Kind = Operator::Kind;
using Fill = Operator::Fill;

constexpr size_t kMostArguments = 64;

/// The operators that cannot be classified by their schema and tags. A key is an operator's name,
/// or its name and overload.
const std::unordered_map<std::string_view, Operator>& special_operators() {
  static const auto* const kTable = new std::unordered_map<std::string_view, Operator>{
      {"empty", {Kind::kFactory}},
      {"empty_like", {Kind::kFactory}},
      {"new_empty", {Kind::kFactory}},
      {"zeros", {Kind::kFactory, Fill::kZeros}},
      {"zeros_like", {Kind::kFactory, Fill::kZeros}},
      {"new_zeros", {Kind::kFactory, Fill::kZeros}},
      {"ones", {Kind::kFactory, Fill::kOnes}},
      {"ones_like", {Kind::kFactory, Fill::kOnes}},
      {"new_ones", {Kind::kFactory, Fill::kOnes}},
      {"full", {Kind::kFactory, Fill::kConstant}},
      {"full_like", {Kind::kFactory, Fill::kConstant}},
      {"new_full", {Kind::kFactory, Fill::kConstant}},
      {"rand", {Kind::kFactory, Fill::kUniform}},
      {"rand_like", {Kind::kFactory, Fill::kUniform}},
      {"randn", {Kind::kFactory, Fill::kNormal}},
      {"randn_like", {Kind::kFactory, Fill::kNormal}},
      {"normal.float_float", {Kind::kFactory, Fill::kNormal}},
      {"eye", {Kind::kFactory, Fill::kEye}},
      {"zero_", {Kind::kInitializer, Fill::kZeros}},
      {"fill_", {Kind::kInitializer, Fill::kConstant}},
      {"uniform_", {Kind::kInitializer, Fill::kUniform}},
      {"normal_", {Kind::kInitializer, Fill::kNormal}},
      {"eye.out", {Kind::kInitializer, Fill::kEye}},
      {"eye.m_out", {Kind::kInitializer, Fill::kEye}},
      {"copy_", {Kind::kCopy}},
      {"_to_copy", {Kind::kConvert}},
      {"clone", {Kind::kConvert}},
      {"cat", {Kind::kJoin}},
      {"stack", {Kind::kJoin}},
      {"equal", {Kind::kEqual}},
      {"set_", {Kind::kSet}},
      {"_has_compatible_shallow_copy_type", {Kind::kSetData}},
      {"resize_", {Kind::kResize}},
      {"resize_as_", {Kind::kResize}},
      {"view.dtype", {Kind::kReinterpret}},
      {"cudnn_is_acceptable", {Kind::kCudnnProbe}},
      {"fill_diagonal_", {Kind::kDecomposes}},
      {"type_as", {Kind::kDecomposes}},
      {"_unsafe_view", {Kind::kIgnoresData}},
      {"new_empty_strided", {Kind::kIgnoresData}},
      {"is_same_size", {Kind::kIgnoresData}},
      {"result_type", {Kind::kIgnoresData}},
      {"size", {Kind::kIgnoresData}},
      {"stride", {Kind::kIgnoresData}},
  };
  return *kTable;
}

Operator classify(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  Operator traits;
  torch::utils::SchemaInfo info(schema);
  for (size_t i = 0; i < std::min(schema.arguments().size(), kMostArguments); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->isWrite()) {
      traits.written |= uint64_t{1} << i;
    } else if (alias == nullptr && info.is_mutable({c10::SchemaArgType::input, i})) {
      traits.maybe_written |= uint64_t{1} << i;
    }
  }

  constexpr std::string_view kAten = "aten::";
  const std::string name =
      schema.name().starts_with(kAten) ? schema.name().substr(kAten.size()) : "";
  const auto is_tensor_list = [](const c10::Argument& argument) {
    return argument.type()->isSubtypeOf(*c10::ListType::ofTensors());
  };
  const bool composite = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  traits.backward_varies =
      composite && (std::ranges::any_of(schema.arguments(), is_tensor_list) || name == "tensordot");
  const auto& table = special_operators();
  auto special = table.find(name + "." + schema.overload_name());
  const bool has_out = std::ranges::any_of(schema.arguments(), &c10::Argument::is_out);
  if (special == table.end() && !has_out) special = table.find(name);

  const bool returns_view = traits.written == 0 && !schema.returns().empty() &&
                            schema.returns().front().alias_info() != nullptr;
  if (special != table.end()) {
    traits.kind = special->second.kind;
    traits.fill = special->second.fill;
  } else if (op.hasTag(at::Tag::inplace_view)) {
    traits.kind = Kind::kIgnoresData;
  } else if (returns_view) {
    traits.kind = composite ? Kind::kDecomposes : Kind::kIgnoresData;
  } else if (op.hasTag(at::Tag::pointwise) && !op.hasTag(at::Tag::nondeterministic_seeded) &&
             traits.written <= 1 && schema.returns().size() == 1 &&
             schema.returns().front().type()->kind() == c10::TypeKind::TensorType) {
    traits.kind = Kind::kPointwise;
  }
  return traits;
}

}  // namespace

const Operator& Operator::of(const c10::OperatorHandle& op) {
  // The table is never freed, because static tensors may still be used while the process exits.
  static auto* const kKnown = new std::unordered_map<c10::OperatorHandle, Operator>;
  static auto* const kMutex = new std::mutex;
  const std::scoped_lock lock(*kMutex);
  const auto found = kKnown->find(op);
  return found != kKnown->end() ? found->second : kKnown->emplace(op, classify(op)).first->second;
}

template <typename Visit>
void Call::for_each_tensor(const Visit& visit) const {
  const auto values = arguments();
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].isTensor()) {
      visit(values[i].toTensor(), i);
    } else if (values[i].isList()) {
      for (const c10::IValue& item : values[i].toListRef()) {
        if (item.isTensor()) visit(item.toTensor(), i);
      }
    }
  }
}

Call::Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack)
    : op(op), traits(Operator::of(op)), keys_(keys), stack_(stack) {
  for_each_tensor([&](const at::Tensor& tensor, size_t argument) {
    if (ManagedStorage* storage = ManagedStorage::of(tensor))
      managed.push_back({tensor, storage->share(), argument});
  });
}

const c10::IValue& Call::named(std::string_view name) const {
  static const c10::IValue kNone;
  const auto index = op.schema().argumentIndexWithName(name);
  return index ? arguments()[*index] : kNone;
}

bool Call::writes(size_t argument) const {
  const uint64_t bit = argument < kMostArguments ? uint64_t{1} << argument : 0;
  if ((traits.maybe_written & bit) == 0) return (traits.written & bit) != 0;
  torch::utils::SchemaInfo info(op.schema());
  for (const char* flag : {"training", "train", "use_input_stats"}) {
    if (!named(flag).isNone()) info.addArgumentValue(flag, named(flag));
  }
  info.addArgumentValue(op.schema().arguments()[argument].name(), arguments()[argument]);
  return info.is_mutable({c10::SchemaArgType::input, argument});
}

bool Call::resolves_view() const {
  const auto is_resolved = [this](const Managed& each) {
    const bool lacks_kernel =
        (each.tensor.is_neg() && !op.hasKernelForDispatchKey(c10::DispatchKey::Negative)) ||
        (each.tensor.is_conj() && !op.hasKernelForDispatchKey(c10::DispatchKey::Conjugate));
    return lacks_kernel && writes(each.argument);
  };
  return std::ranges::any_of(managed, is_resolved);
}

bool Call::differentiable() const {
  bool any = false;
  for_each_tensor([&](const at::Tensor& tensor, size_t /*argument*/) {
    any = any || (tensor.defined() && tensor.requires_grad());
  });
  return any && at::GradMode::is_enabled();
}

void Call::run() const {
  const c10::impl::ExcludeDispatchKeyGuard excluded(kDispatchKey);
  // Dispatch afresh and do not redispatch, because arguments may have moved to another device.
  op.callBoxed(stack_);
}

void Call::decompose() const {
  op.redispatchBoxed(keys_ & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kDispatchKey),
                     &stack_);
}

void Call::finish(c10::IValue result) const {
  torch::jit::drop(stack_, op.schema().arguments().size());
  stack_.push_back(std::move(result));
}

}  // namespace zeroshard
