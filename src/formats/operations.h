#pragma once

#include "formats/derived_tensor.h"

namespace zeroshard {

/// One operation of a DerivedTensor's formula. The result is computed range by range as it is read,
/// and only a "call" needs its operands whole. `operation` may come from a file, so this throws
/// if it would read outside an operand.
Elements apply_operation(const json::object& operation, const std::vector<Elements>& operands,
                         const DerivedTensor::Call& call);

}  // namespace zeroshard
