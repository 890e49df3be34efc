// ATen's kernels for the CUDA dispatch key. Nearly all are the CPU's, run on shadows.

#include <set>
#include <span>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "simulator/devices.h"
#include "simulator/shadows.h"
#include "simulator/storage_operators.h"
#include "simulator/uninitialized.h"

namespace zeroshard::simulator {
namespace {

constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

/// Lends a device generator's state to the CPU's default generator, since some of the CPU's random
/// kernels take no other.
class LentGenerator {
 public:
  explicit LentGenerator(at::Generator lender) : lender_(std::move(lender)) { swap(); }
  LentGenerator(const LentGenerator&) = delete;
  LentGenerator& operator=(const LentGenerator&) = delete;
  ~LentGenerator() { swap(); }

 private:
  void swap() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    const at::Tensor state = host.get_state();
    host.set_state(lender_.get_state());
    lender_.set_state(state);
  }

  at::Generator lender_;
};

/// Replaces every defined tensor in a value, or in a copy of the list that the value holds.
template <typename Map>
void map_tensors(c10::IValue& value, const Map& map) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = map(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    const c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      map_tensors(item, map);
      list.set(i, std::move(item));
    }
    value = list;
  }
}

std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

std::vector<at::Tensor> tensors_in(std::span<const c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (c10::IValue value : values)
    map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

bool is_foreach(const c10::OperatorHandle& op) {
  return op.schema().name().starts_with("aten::_foreach_");
}

/// Whether the operator computes with every element of the argument. Otherwise the operator only
/// overwrites, moves or selects elements, and those may be uninitialized.
bool computes_with(const c10::OperatorHandle& op, const c10::Argument& argument) {
  static const auto& kMoving = *new std::set<std::string_view>{
      "_foreach_copy_", "_foreach_zero_",       "cat",          "fill_",         "gather", "index",
      "index_select",   "masked_fill",          "masked_fill_", "masked_select", "take",   "where",
      "zero_",          "split_with_sizes_copy"};
  const std::string& name = argument.name();
  if (kMoving.contains(std::string_view(op.schema().name()).substr(std::strlen("aten::"))))
    return name == "index" || name == "indices" || name == "mask" || name == "condition";
  const c10::AliasInfo* alias = argument.alias_info();
  if (alias == nullptr || !alias->isWrite()) return true;
  return !argument.is_out() && (op.hasTag(at::Tag::pointwise) || is_foreach(op));
}

/// One call of a CPU kernel in place of a CUDA one.
class ShadowCall {
 public:
  ShadowCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), stack_(stack), launch_(launch_kernel(op.schema().name(), stream())) {}

  void run() {
    const c10::FunctionSchema& schema = op_.schema();
    at::Generator generator = at::globalContext().defaultGenerator(launch_.stream.device());
    bool host_needs_result = op_.hasTag(at::Tag::data_dependent_output) ||
                             (op_.hasTag(at::Tag::dynamic_output_shape) && !is_index());
    for (size_t i = 0; c10::IValue& value : arguments_of(op_, stack_)) {
      const c10::Argument& argument = schema.arguments()[i++];
      const bool indices = value.isOptionalTensorList();
      map_tensors(value, [&](const at::Tensor& tensor) {
        // The host needs to count a mask, but integer indices need no wait.
        if (is_index() && indices && tensor.scalar_type() == at::kBool) host_needs_result = true;
        return to_host(tensor, argument, indices);
      });
      if (value.isDevice()) value = at::Device(at::kCPU);
      if (value.isGenerator() && value.toGenerator().defined())
        generator = std::exchange(value, c10::IValue()).toGenerator();
    }
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator");
    {
      std::optional<LentGenerator> lent;
      if (op_.hasTag(at::Tag::nondeterministic_seeded)) lent.emplace(generator);
      op_.redispatchBoxed(kCpuKeys, &stack_);
    }
    for (const auto& [device, host, address] : arguments_) {
      if (host.sizes() == device.sizes() && host.const_data_ptr() == address) continue;
      shadow_of(launch_, resize_on_device(device, host.sizes(), {}), Use::kWrite).copy_(host);
    }
    for (c10::IValue& value : std::span(stack_).last(schema.returns().size()))
      map_tensors(value, [&](const at::Tensor& tensor) { return to_device(tensor); });
    if (host_needs_result) block_host(launch_.clock);
  }

 private:
  struct Argument {
    at::Tensor device;
    at::Tensor host;
    const void* address;  // It changes if the kernel resizes an `out` argument.
  };

  bool is_index() const { return op_.schema().name() == "aten::index"; }

  c10::Stream stream() const {
    for (const at::Tensor& tensor : tensors_in(arguments_of(op_, stack_))) {
      if (tensor.is_cuda()) return current_stream(tensor.device());
    }
    for (const c10::IValue& value : arguments_of(op_, stack_)) {
      if (value.isDevice()) return current_stream(value.toDevice());
    }
    return current_stream(current_device());
  }

  at::Tensor to_host(const at::Tensor& tensor, const c10::Argument& argument, bool indices) {
    const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    // Scalars and indices on the CPU are legal beside CUDA tensors.
    if (tensor.is_cpu() && !written && (tensor.dim() == 0 || indices)) return tensor;
    require_device(launch_.name, launch_.stream, tensor);
    at::Tensor host = shadow_of(launch_, tensor, written ? Use::kWrite : Use::kRead);
    if (computes_with(op_, argument)) require_initialized(launch_, host);
    for (const Argument& known : arguments_) {
      if (known.device.is_same(tensor)) return known.host;
    }
    arguments_.push_back({tensor, host, host.const_data_ptr()});
    return host;
  }

  at::Tensor to_device(const at::Tensor& host) const {
    for (const Argument& known : arguments_) {
      if (known.host.is_same(host)) return known.device;
    }
    const at::Tensor dense = host.is_non_overlapping_and_dense() ? host : host.contiguous();
    at::Tensor result = allocate_like(dense, launch_.stream.device(), launch_.name);
    shadow_of(launch_, result, Use::kWrite).copy_(dense);
    return result;
  }

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  Launch launch_;
  std::vector<Argument> arguments_;
};

void run_on_shadows(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const CpuKernelScope scope;
  ShadowCall(op, *stack).run();
}

// For kernels that touch no data themselves. A view must alias the device's storage.
void run_in_place(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(kCpuKeys, stack);
}

// As on a GPU, dense device tensors share one launch, and any others are taken one by one.
void run_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const bool fused =
      std::ranges::all_of(tensors_in(arguments_of(op, *stack)), [](const at::Tensor& tensor) {
        return tensor.is_cuda() && tensor.is_non_overlapping_and_dense();
      });
  (fused ? run_on_shadows : run_in_place)(op, stack);
}

bool ignores_data(const c10::OperatorHandle& op) {
  const auto& returns = op.schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns.front().alias_info();
  return (alias != nullptr && !alias->isWrite()) || op.hasTag(at::Tag::inplace_view) ||
         op.schema().name() == "aten::is_set_to";
}

/// A convolution's composite kernel chooses its algorithm by the device, and the CPU build lacks
/// those that it chooses for CUDA.
bool is_convolution(const c10::OperatorName& name) {
  return name.overload_name.empty() &&
         (name.name == "aten::convolution" || name.name == "aten::convolution_backward");
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  register_storage_operators(library);
  // One by one, because a backend fallback would lose to an operator's composite kernel.
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") ||
        op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
      continue;
    }
    using torch::CppFunction;
    const std::string full_name = c10::toString(name);
    // The second has a CUDA kernel that copies all its pieces, and no CPU kernel of its own.
    if (is_foreach(*op) || full_name == "aten::split_with_sizes_copy.out") {
      library.impl(full_name.c_str(), CppFunction::makeFromBoxedFunction<&run_foreach>());
    } else if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || is_convolution(name)) {
      library.impl(full_name.c_str(), ignores_data(*op)
                                          ? CppFunction::makeFromBoxedFunction<&run_in_place>()
                                          : CppFunction::makeFromBoxedFunction<&run_on_shadows>());
    }
  }
}

}  // namespace zeroshard::simulator
