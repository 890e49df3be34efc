#pragma once

#include <memory>
#include <optional>

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace zeroshard {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// Marks the end of the work queued so far on a device's current stream, like a recorded CUDA
/// event. On the CPU that work is already done, so waiting does nothing.
///
/// Any thread may use a fence. A new thread starts on GPU 0, so the fence selects its own device
/// before it synchronizes, queries or destroys the event. Otherwise CUDA would create a context on
/// the wrong GPU.
class Fence {
 public:
  Fence() = default;
  explicit Fence(c10::Device device) : device_(device) {
    if (device.is_cpu()) return;
    event_.reset(new c10::Event(device.type()), [device](const c10::Event* event) {
      try {
        const c10::DeviceGuard guard(device);
        delete event;
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): CUDA has failed or shut down.
      }
    });
    event_->record(current_stream(device));
  }

  /// Makes the device's current stream wait for the fence. The calling thread does not wait.
  void block_stream() const {
    if (event_) event_->block(current_stream(device_));
  }
  /// Blocks the calling thread until the device reaches the fence.
  void block_host() const {
    if (!event_) return;
    const c10::DeviceGuard guard(device_);
    event_->synchronize();
  }
  /// Returns true if the device has reached the fence. Also returns true after a device error,
  /// which the training thread will report when it next uses the device.
  bool is_over() const {
    if (!event_) return true;
    try {
      const c10::DeviceGuard guard(device_);
      return event_->query();
    } catch (const c10::Error&) {
      return true;
    }
  }

 private:
  c10::Device device_ = c10::kCPU;
  std::shared_ptr<c10::Event> event_;
};

/// Remembers the stream that was current when some work began. A model may run its parts on several
/// streams, so a different stream may be current when that work is continued. On the CPU, every
/// call does nothing.
class HomeStream {
 public:
  HomeStream() = default;
  explicit HomeStream(c10::Device device) {
    if (!device.is_cpu()) stream_ = current_stream(device);
  }

  /// Makes the home stream current for the lifetime of the returned guard.
  c10::OptionalStreamGuard enter() const { return c10::OptionalStreamGuard(stream_); }

  /// Lets the current stream use a tensor that the home stream has allocated and written.
  void lend(const at::Tensor& tensor) const {
    if (stream_) hand_over(tensor, *stream_, current_stream(stream_->device()));
  }
  /// Lets the home stream use a tensor that the current stream has allocated and written.
  void borrow(const at::Tensor& tensor) const {
    if (stream_) hand_over(tensor, current_stream(stream_->device()), *stream_);
  }

 private:
  static void hand_over(const at::Tensor& tensor, c10::Stream from, c10::Stream to) {
    if (from == to) return;
    c10::StreamGuard guard(from);
    const Fence written(from.device());
    guard.reset_stream(to);
    written.block_stream();
    // Tell the allocator that `to` uses the tensor. Otherwise, freeing the tensor would let `from`
    // reuse memory that `to` still reads.
    c10::impl::VirtualGuardImpl(to.device_type())
        .recordDataPtrOnStream(tensor.storage().data_ptr(), to);
  }

  std::optional<c10::Stream> stream_;
};

/// Tracks work on a side stream that uses buffers of the current stream. The destructor makes the
/// buffers' stream wait for the work. Declare a SideWork after the members that own those buffers,
/// so that the wait is queued before the buffers are freed.
class SideWork {
 public:
  SideWork(c10::Device device, Fence end) : home_(device), end_(std::move(end)) {}
  SideWork(const SideWork&) = delete;
  SideWork& operator=(const SideWork&) = delete;
  ~SideWork() {
    try {
      const auto home = home_.enter();
      end_.block_stream();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): CUDA has failed or shut down.
    }
  }

 private:
  HomeStream home_;
  Fence end_;
};

/// A second stream, for work such as copies between host and device that should overlap with
/// computation. On the CPU, the work runs immediately.
class SideStream {
 public:
  explicit SideStream(c10::Device device) : device_(device) {
    if (device.is_cpu()) return;
    stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  }

  /// Runs `work` on the side stream, after everything already queued on the current stream, because
  /// those operations may still use the same buffers. The caller must keep the buffers alive until
  /// it has waited on the returned fence.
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
