#pragma once

#include <mutex>

#include <ATen/Context.h>

#include "base/plain_tensors.h"

namespace zeroshard {

/// A snapshot of the default random generators of the CPU and of one device. Each state is a byte
/// tensor. `accelerator` is undefined if the device is the CPU.
struct RandomState {
  explicit RandomState(at::Device device) : device(device), host(read(at::kCPU)) {
    if (!device.is_cpu()) accelerator = read(device);
  }

  void restore() const {
    write(at::kCPU, host);
    if (accelerator.defined()) write(device, accelerator);
  }

  at::Device device;
  at::Tensor host;
  at::Tensor accelerator;

 private:
  static at::Tensor read(at::Device device) {
    const PlainTensors plain;
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    return generator.get_state();
  }
  static void write(at::Device device, const at::Tensor& state) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
};

}  // namespace zeroshard
