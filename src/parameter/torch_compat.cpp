// Everything that depends on LibTorch's private members is in this file.

#include "parameter/torch_compat.h"

namespace zeroshard {
namespace {

using Flag = bool c10::StorageImpl::*;
Flag access_error_flag();

// LibTorch 2.10 has no public way to clear the flag. C++ does not check access in an explicit
// instantiation, so the one below can name the private member.
template <Flag kFlag>
struct Reveal {
  friend Flag access_error_flag() { return kFlag; }
};
template struct Reveal<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

void set_data_access_fails(c10::StorageImpl& storage, bool fails) {
  storage.*access_error_flag() = fails;
}

}  // namespace zeroshard
