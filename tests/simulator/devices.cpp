#include "simulator/devices.h"

#include <numeric>
#include <vector>

#include "simulator/report.h"

namespace zeroshard::simulator {
namespace {

thread_local c10::DeviceIndex thread_device = 0;

struct VisibleDevices {
  VisibleDevices() : indices(std::stoi(variable("ZEROSHARD_SIMULATOR_GPUS").value_or("8"))) {
    const int installed = static_cast<int>(indices.size());
    TORCH_CHECK(installed <= kMostDevices, "the simulator has at most ", kMostDevices, " GPUs");
    std::iota(indices.begin(), indices.end(), 0);
    const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
    if (listed == nullptr) return;
    indices.clear();
    // As in CUDA, the list ends at its first invalid entry.
    std::istringstream list(listed);
    for (int index = 0; list >> index && index >= 0 && index < installed; list.ignore())
      indices.push_back(index);
  }

  std::vector<int> indices;
};

}  // namespace

c10::DeviceIndex device_count() {
  return static_cast<c10::DeviceIndex>(lasting<VisibleDevices>().indices.size());
}

int physical_index(c10::Device device) {
  return lasting<VisibleDevices>().indices.at(with_index(device).index());
}

c10::Device current_device() { return {c10::kCUDA, thread_device}; }

void set_current_device(c10::Device device) { thread_device = with_index(device).index(); }

c10::Device with_index(c10::Device device) {
  if (!device.has_index()) device = current_device();
  TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
  return device;
}

void use_context(c10::Device device, std::string_view operation) {
  device = with_index(device);
  const int own = place().local_rank % device_count();
  if (place().size == 1 || device.index() == own) return;
  report_and_abort(text("a context on another rank's GPU: ", operation, " uses ", device,
                        ", but this rank's GPU is cuda:", own,
                        ". Set the device first, on every thread."));
}

}  // namespace zeroshard::simulator
