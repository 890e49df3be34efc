#pragma once

// The writes to a guarded parameter that do not go through the dispatcher.

#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// Notices writes through raw pointers to open parameters.
class PointerWrites {
 public:
  explicit PointerWrites(Parameters parameters);

  /// One byte for each parameter, on their device, which is 1 if the parameter's values have
  /// changed with no writable guard. Does not wait for a GPU.
  at::Tensor find(Parameters parameters) const;

 private:
  std::vector<at::Tensor> checksums_;
  std::vector<int64_t> writable_guards_begun_;
};

/// If `set_data` has pointed a parameter's tensor at other memory, copies the values from there
/// into the parameter, and points the tensor back. Returns false if their shape is another.
bool take_assigned_data(ShardedParameter& parameter);

}  // namespace zeroshard
