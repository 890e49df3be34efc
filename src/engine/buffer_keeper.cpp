#include "engine/buffer_keeper.h"

#include "base/plain_tensors.h"

namespace zeroshard {
namespace {

// Statistics are small. A larger buffer is a constant table or mask, and is not worth a copy in
// every step.
constexpr int64_t kLargestKept = 1 << 16;

thread_local BufferKeeper* current_keeper = nullptr;

}  // namespace

BufferKeeper::BufferKeeper(const ModelView& model)
    : model_(model), outer_(std::exchange(current_keeper, this)) {}

BufferKeeper::~BufferKeeper() { current_keeper = outer_; }

void BufferKeeper::rerun(const std::function<void()>& call) {
  for (BufferKeeper* keeper = current_keeper; keeper != nullptr; keeper = keeper->outer_)
    keeper->copy_buffers();
  call();
  for (BufferKeeper* keeper = current_keeper; keeper != nullptr; keeper = keeper->outer_) {
    if (!keeper->kept_) continue;
    for (Kept& kept : *keeper->kept_) kept.version = kept.buffer._version();
  }
}

void BufferKeeper::copy_buffers() {
  if (!kept_) {
    kept_.emplace();
    for (const auto& [name, buffer] : model_.buffers()) {
      if (buffer.numel() <= kLargestKept && !buffer.is_inference()) kept_->push_back({buffer});
    }
  }
  const c10::NoGradGuard no_grad;
  for (Kept& kept : *kept_) {
    if (kept.changed_since()) kept.values = kept.buffer.clone();
  }
}

void BufferKeeper::restore() const {
  if (!kept_) return;
  const PlainTensors plain;
  for (const Kept& kept : *kept_) {
    // Writing through `variable_data` leaves the version alone, so that a retained graph stays
    // usable.
    if (!kept.changed_since() && kept.buffer.sizes() == kept.values.sizes())
      kept.buffer.variable_data().copy_(kept.values);
  }
}

}  // namespace zeroshard
