#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// What the fallback needs to know about an operator. Each operator is classified once, from its
/// schema and tags, and from a short table of exceptions.
struct Operator {
  enum class Kind : uint8_t {
    kReadsData,    // Any operator that is of no other kind. Its arguments need their data.
    kIgnoresData,  // Views and shape queries.
    kDecomposes,   // May be a view or a copy, like `reshape`. The fallback sees its inner calls.
    kFactory,      // Makes a tensor. A tensor argument supplies only a shape and options.
    kInitializer,  // Replaces every element of its output without reading it.
    kCopy,         // copy_
    kConvert,      // _to_copy and clone
    kPointwise,    // Each element of the result depends only on the same element of the inputs.
    kJoin,         // cat and stack
    kEqual,        // equal
    kSet,          // set_
    kSetData,      // The check that `set_data` makes before it replaces a tensor's storage.
    kResize,       // resize_ and resize_as_
    kReinterpret,  // A view with another dtype.
    kCudnnProbe,   // The question whether a recurrent module's weights suit cuDNN.
  };
  /// The values that a factory or an initializer writes.
  enum class Fill : uint8_t { kNone, kZeros, kOnes, kConstant, kUniform, kNormal, kEye };

  static const Operator& of(const c10::OperatorHandle& op);

  Kind kind = Kind::kReadsData;
  Fill fill = Fill::kNone;
  /// Whether the number of times that backward reads a weight may depend on the shapes of the other
  /// arguments. A recurrent layer reads its weights once for each position.
  bool backward_varies = false;
  uint64_t written = 0;        // One bit for each argument that the schema says is written.
  uint64_t maybe_written = 0;  // The same for writes that the schema omits, as batch_norm's does.
};

/// One call that reached the fallback.
class Call {
 public:
  /// A tensor among the arguments whose storage is a ManagedStorage.
  struct Managed {
    at::Tensor tensor;
    StoragePtr storage;
    size_t argument;  // Its position in the schema. The tensors of a list share one position.
  };

  Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack);

  std::span<c10::IValue> arguments() const {
    return std::span(stack_).last(op.schema().arguments().size());
  }
  torch::jit::Stack& stack() const { return stack_; }
  /// The argument of this name, or None.
  const c10::IValue& named(std::string_view name) const;
  bool writes(size_t argument) const;
  /// Whether LibTorch will run this call on a copy of a negated or conjugated view. The call then
  /// reads, and may write, the view's data, even if it is one that only changes shapes.
  bool resolves_view() const;
  /// Whether autograd would record this call.
  bool differentiable() const;

  /// Runs the operator with nothing intercepted inside it.
  void run() const;
  /// Runs the operator, and intercepts those that it calls.
  void decompose() const;
  /// The result after `run`, for an operator that has one result.
  c10::IValue& result() const { return stack_.back(); }
  /// Makes `result` the call's result, without running the operator.
  void finish(c10::IValue result) const;

  const c10::OperatorHandle& op;
  const Operator& traits;
  c10::SmallVector<Managed, 4> managed;

 private:
  template <typename Visit>
  void for_each_tensor(const Visit& visit) const;

  c10::DispatchKeySet keys_;
  torch::jit::Stack& stack_;
};

}  // namespace zeroshard
