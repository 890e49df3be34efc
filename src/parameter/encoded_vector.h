#pragma once

#include "device/local_vector.h"
#include "kernels/encoding_math.h"

namespace zeroshard {

/// Returns the `numel` values that `bytes` encodes, as an fp32 vector. Writing to that vector
/// encodes the new values into `bytes`, after it has shown them to `before_write`.
LocalVector decoded_view(const Encoding& encoding, LocalVector bytes, int64_t numel,
                         LocalVector::Visit before_write = {});

}  // namespace zeroshard
