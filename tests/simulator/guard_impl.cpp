// How c10's guards, streams and events reach the simulated devices. Each call makes a context
// where its counterpart in c10/cuda/impl/CUDAGuardImpl.h does.

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "simulator/allocators.h"
#include "simulator/devices.h"
#include "simulator/report.h"
#include "simulator/streams.h"

namespace zeroshard::simulator {
namespace {

// What this thread saw when it last asked about work that the host had not waited for.
thread_local std::optional<Clock> last_query;
thread_local bool records_events = false;

/// If a query always succeeded, every query would count as a wait and hide races. So the GPU looks
/// busy until a thread asks twice in a row with no new work in between, as a polling loop does. A
/// thread that only watches the events of others, like a watchdog, is answered at once but gains no
/// guarantee of order.
bool query(const Clock& clock, bool watching) {
  if (!collectives_have_ended(clock)) return false;
  if (watching || host_clock().covers(clock)) return true;
  Clock now = clock_of(current_stream(current_device()));
  now.join(clock);
  const auto before = std::exchange(last_query, now);
  if (!before || !before->covers(now)) return false;
  block_host(clock);
  return true;
}

struct GuardImpl final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }
  // A guard restores the earlier device with this call, which makes no context.
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    set_current_device(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = current_device();
    if (with_index(device) != before) use_context(device, "setting the device");
    set_current_device(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, with_index(device));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    return pooled_stream(device, high_priority);
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return pooled_stream(device, priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = current_stream(stream.device());
    set_current_stream(stream);
    return before;
  }
  bool queryStream(const c10::Stream& stream) const override {
    use_context(stream.device(), "querying a stream");
    return query(clock_of(stream), /*watching=*/false);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    use_context(stream.device(), "waiting for a stream");
    block_host(clock_of(stream));
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    synchronize_device({c10::kCUDA, index});
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device_allocator().recordStream(data, stream);
  }

  // An event is the clock of the stream at the time when the event was recorded.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    use_context(stream.device(), "recording an event");
    records_events = true;
    last_query.reset();
    if (*event == nullptr) *event = new Clock;
    *static_cast<Clock*>(*event) = clock_of(stream);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    use_context(stream.device(), "making a stream wait for an event");
    block_stream(stream, *static_cast<Clock*>(event));
  }
  // The last three make a context on the calling thread's device, and not on the event's.
  void synchronizeEvent(void* event) const override {
    if (event == nullptr) return;
    use_context(current_device(), "waiting for an event");
    block_host(*static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override {
    if (event == nullptr) return true;
    use_context(current_device(), "querying an event");
    return query(*static_cast<Clock*>(event), /*watching=*/!records_events);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    if (event != nullptr) use_context(current_device(), "destroying an event");
    delete static_cast<Clock*>(event);
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, GuardImpl)

}  // namespace
}  // namespace zeroshard::simulator
