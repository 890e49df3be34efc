#pragma once

#include <zeroshard/error.h>

namespace zeroshard {

/// Has `rethrow` called with each Error that an operation on a managed tensor throws. Such an error
/// leaves through PyTorch's own bindings, which keep the type of an exception only if they know it.
ZEROSHARD_API void rethrow_operation_errors_with(void (*rethrow)(const Error&));

}  // namespace zeroshard
