#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "parameter/managed_storage.h"

namespace zeroshard {

/// What paging needs to know about an operator. It is worked out once for each.
struct Operator {
  enum class Kind : uint8_t {
    kReadsData,
    kIgnoresData,  // Views and shape queries.
    kDecomposes,   // A view or a copy, depending on its arguments: its parts are intercepted.
    kFactory,      // Any tensor argument supplies only a shape and options.
    kInitializer,  // Replaces every element of its output without reading it.
    kCopy,         // copy_
    kConvert,      // _to_copy and clone
    kPointwise,
    kSet,
    kSetData,
    kResize,
    kReinterpret,
    kCudnnProbe,
  };
  enum class Fill : uint8_t { kNone, kZeros, kOnes, kConstant, kUniform, kNormal, kEye };

  static const Operator& of(const c10::OperatorHandle& op);

  Kind kind = Kind::kReadsData;
  Fill fill = Fill::kNone;
  uint64_t written = 0;        // One bit for each argument that the schema says is written.
  uint64_t maybe_written = 0;  // Those written without saying so, as by batch_norm in training.
};

/// One call that reached the fallback.
class Call {
 public:
  struct Paged {
    at::Tensor tensor;
    PagePtr page;
    size_t argument;
  };

  Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack);

  std::span<c10::IValue> arguments() const {
    return std::span(stack_).last(op.schema().arguments().size());
  }
  /// The argument of this name, or None.
  const c10::IValue& named(std::string_view name) const;
  bool writes(size_t argument) const;
  /// Whether autograd would record this call.
  bool differentiable() const;

  /// Runs the operator with nothing intercepted inside it.
  void run() const;
  /// Runs the operator, and intercepts those that it calls.
  void decompose() const;
  /// After `run`, for an operator with one result.
  c10::IValue& result() const { return stack_.back(); }
  /// Returns `result` without running the operator.
  void finish(c10::IValue result) const;

  const c10::OperatorHandle& op;
  const Operator& traits;
  c10::SmallVector<Paged, 4> paged;

 private:
  template <typename Visit>
  void for_each_tensor(const Visit& visit) const;

  c10::DispatchKeySet keys_;
  torch::jit::Stack& stack_;
};

}  // namespace zeroshard
