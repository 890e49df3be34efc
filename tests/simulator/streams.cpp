#include "simulator/streams.h"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <list>
#include <unordered_map>

#include "simulator/devices.h"
#include "simulator/memory.h"
#include "simulator/overlap.h"
#include "simulator/report.h"

namespace zeroshard::simulator {
namespace {

struct Order {
  Clock host;
  std::unordered_map<c10::Stream, Clock> streams;
  std::list<std::pair<c10::Stream, int64_t>> running_collectives;
  std::condition_variable_any collective_ended;
  std::array<int, 2> pooled_streams_taken{};
};

thread_local std::array<int16_t, kMostDevices> thread_streams{};

Launch append_launch(std::string name, c10::Stream stream) {
  use_context(stream.device(), name);
  const std::scoped_lock lock(state_mutex());
  Clock& clock = lasting<Order>().streams[stream];
  clock.join(lasting<Order>().host);
  clock.raise(stream, clock.at(stream) + 1);
  return {std::move(name), stream, clock};
}

}  // namespace

int64_t Clock::at(c10::Stream stream) const {
  for (const auto& [known, count] : counts_) {
    if (known == stream) return count;
  }
  return 0;
}

void Clock::raise(c10::Stream stream, int64_t count) {
  for (auto& entry : counts_) {
    if (entry.first != stream) continue;
    entry.second = std::max(entry.second, count);
    return;
  }
  counts_.emplace_back(stream, count);
}

void Clock::join(const Clock& other) {
  for (const auto& [stream, count] : other.counts_) raise(stream, count);
}

bool Clock::covers(const Clock& other) const {
  return std::ranges::all_of(other.counts_,
                             [&](const auto& entry) { return entry.second <= at(entry.first); });
}

std::string describe(c10::Stream stream) {
  return text("stream ", stream.id(), " of ", stream.device());
}

c10::Stream current_stream(c10::Device device) {
  device = with_index(device);
  return c10::Stream(c10::Stream::UNSAFE, device, thread_streams.at(device.index()));
}

void set_current_stream(c10::Stream stream) {
  thread_streams.at(stream.device_index()) = static_cast<int16_t>(stream.id());
}

c10::Stream pooled_stream(c10::Device device, bool high_priority) {
  constexpr int kPoolSize = 32;  // As in LibTorch, a pool hands its streams out in turn.
  use_context(device, "taking a stream");
  const std::scoped_lock lock(state_mutex());
  const int taken = lasting<Order>().pooled_streams_taken.at(high_priority ? 1 : 0)++;
  return c10::Stream(c10::Stream::UNSAFE, with_index(device),
                     (high_priority ? 101 : 1) + taken % kPoolSize);
}

Clock host_clock() {
  const std::scoped_lock lock(state_mutex());
  return lasting<Order>().host;
}

Clock clock_of(c10::Stream stream) {
  const std::scoped_lock lock(state_mutex());
  Clock& clock = lasting<Order>().streams[stream];
  clock.join(lasting<Order>().host);
  return clock;
}

Launch launch_kernel(std::string name, c10::Stream stream) {
  ++counts().launches;
  Launch launch = append_launch(std::move(name), stream);
  {
    const std::scoped_lock lock(state_mutex());
    note_kernel(launch);
  }
  await_collectives(launch.clock);
  return launch;
}

Launch begin_collective(std::string name, c10::Stream stream) {
  ++counts().collectives;
  const std::scoped_lock lock(state_mutex());
  Launch launch = append_launch(std::move(name), stream);
  lasting<Order>().running_collectives.emplace_back(stream, launch.number());
  note_collective(launch);
  return launch;
}

void end_collective(const Launch& launch) {
  const std::scoped_lock lock(state_mutex());
  lasting<Order>().running_collectives.remove({launch.stream, launch.number()});
  lasting<Order>().collective_ended.notify_all();
}

bool collectives_have_ended(const Clock& clock) {
  const std::scoped_lock lock(state_mutex());
  return std::ranges::none_of(lasting<Order>().running_collectives, [&](const auto& running) {
    return running.second <= clock.at(running.first);
  });
}

void await_collectives(const Clock& clock) {
  std::unique_lock lock(state_mutex());
  lasting<Order>().collective_ended.wait(lock, [&] { return collectives_have_ended(clock); });
}

void block_stream(c10::Stream stream, const Clock& until) {
  const std::scoped_lock lock(state_mutex());
  lasting<Order>().streams[stream].join(until);
}

void block_host(const Clock& until) {
  ++counts().host_syncs;
  await_collectives(until);
  const std::scoped_lock lock(state_mutex());
  lasting<Order>().host.join(until);
  release_memory(lasting<Order>().host);
}

void synchronize_device(c10::Device device) {
  device = with_index(device);
  use_context(device, "synchronizing a device");
  Clock all;
  {
    const std::scoped_lock lock(state_mutex());
    for (const auto& [stream, clock] : lasting<Order>().streams) {
      if (stream.device() == device) all.join(clock);
    }
  }
  block_host(all);
}

}  // namespace zeroshard::simulator
