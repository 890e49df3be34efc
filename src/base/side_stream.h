#pragma once

#include <memory>
#include <optional>

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace zeroshard {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// The end of the work queued on a device's current stream. On the CPU that work is already done.
class Fence {
 public:
  Fence() = default;
  explicit Fence(c10::Device device) : device_(device) {
    if (device.is_cpu()) return;
    event_ = std::make_shared<c10::Event>(device.type());
    event_->record(current_stream(device));
  }

  void block_stream() const {
    if (event_) event_->block(current_stream(device_));
  }
  void block_host() const {
    if (event_) event_->synchronize();
  }
  /// Also after an error on the device, which the thread that computes will meet and report.
  bool is_over() const {
    try {
      return !event_ || event_->query();
    } catch (const c10::Error&) {
      return true;
    }
  }

 private:
  c10::Device device_ = c10::kCPU;
  std::shared_ptr<c10::Event> event_;
};

/// Runs copies between host and device beside the computation.
class SideStream {
 public:
  explicit SideStream(c10::Device device) : device_(device) {
    if (device.is_cpu()) return;
    stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  }

  /// Queues `work` behind what the current stream holds, which may still be using its buffers.
  /// The caller keeps those buffers alive until it has blocked on the fence.
  template <typename Work>
  Fence run(const Work& work) const {
    const Fence earlier(device_);
    const c10::OptionalStreamGuard guard(stream_);
    earlier.block_stream();
    work();
    return Fence(device_);
  }

 private:
  c10::Device device_;
  std::optional<c10::Stream> stream_;
};

}  // namespace zeroshard
