#pragma once

#include <mutex>

#include <zeroshard/checkpoint.h>

#include "base/fail.h"
#include "comm/group.h"
#include "formats/stored_tensor.h"

namespace zeroshard {

/// Holds back the errors that occur while a load overwrites a model, until the load has ended. A
/// rank that stopped halfway would leave old and new values mixed, and its peers waiting in a
/// collective.
class LoadFailures {
 public:
  /// From now on, a read of `tensor` that fails gives zeros.
  void watch(StoredTensor& tensor) const {
    tensor.read = [read = std::move(tensor.read), kept = kept_](std::span<char> out,
                                                                int64_t first) {
      const auto failure = failure_of([&] { read(out, first); });
      if (!failure) return;
      std::ranges::fill(out, 0);
      const std::scoped_lock lock(kept->mutex);
      if (!kept->read_error) kept->read_error = failure;
    };
  }

  /// Wraps `progress`. If `progress` throws, the wrapper keeps the exception and stops calling it.
  Progress watch(const Progress& progress) const {
    return [progress, kept = kept_](int64_t done, int64_t total) {
      try {
        if (progress && !kept->callback_error) progress(done, total);
      } catch (...) {
        kept->callback_error = std::current_exception();
      }
    };
  }

  /// Collective, unless `group` is null. Throws on every rank if a read failed on any.
  void throw_read_error(Group* group) const {
    const auto check = [&] {
      if (!kept_->read_error) return;
      fail(*kept_->read_error,
           " The read failed after the load had begun, so the model is partly overwritten. Load it "
           "again from intact files.");
    };
    group != nullptr ? group->run_or_fail_all("finish loading", check) : check();
  }

  void throw_callback_error() const {
    if (kept_->callback_error) std::rethrow_exception(kept_->callback_error);
  }

 private:
  struct Kept {
    std::mutex mutex;
    std::optional<std::string> read_error;
    std::exception_ptr callback_error;
  };
  std::shared_ptr<Kept> kept_ = std::make_shared<Kept>();
};

}  // namespace zeroshard
