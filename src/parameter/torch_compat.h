#pragma once

#include <c10/core/StorageImpl.h>

namespace zeroshard {

/// Turns on or off the error that `release_data_and_set_meta_custom_data_ptr_error_msg_` set.
/// Call `set_data_ptr_noswap` afterwards, which refreshes the storage's summary of its checks.
void set_data_access_fails(c10::StorageImpl& storage, bool fails);

}  // namespace zeroshard
