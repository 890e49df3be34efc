#include "support/common.h"

#include <malloc.h>

#include <fstream>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/DeviceAccelerator.h>

#include "base/hash.h"
#include "comm/process_groups.h"

namespace zeroshard::test {
namespace {

int64_t proc_value(const char* file, const std::string& key) {
  std::ifstream in(file);
  for (std::string word; in >> word;) {
    if (int64_t value = 0; word == key && in >> value) return value;
  }
  fail(file, " has no ", key);
}

template <typename Compare>
testing::AssertionResult each(const StateDict& actual, const StateDict& expected,
                              const Compare& compare) {
  if (actual.keys() != expected.keys() || expected.is_empty()) {
    return testing::AssertionFailure() << "keys [" << listing(actual.keys(), 99) << "] against ["
                                       << listing(expected.keys(), 99) << "]";
  }
  for (const auto& item : expected) {
    if (auto result = compare(actual[item.key()], item.value()); !result)
      return result << " in " << item.key();
  }
  return testing::AssertionSuccess();
}

}  // namespace

std::string error_of(const std::function<void()>& action) {
  return failure_of(action).value_or("");
}

testing::AssertionResult has_all(const std::string& message,
                                 const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    if (message.find(part) == std::string::npos)
      return testing::AssertionFailure() << "'" << part << "' is not in '" << message << "'";
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult close(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.sizes() != expected.sizes())
    return testing::AssertionFailure()
           << text("shape ", actual.sizes(), " against ", expected.sizes());
  if (actual.numel() == 0) return testing::AssertionSuccess();
  const auto gap = (whole(actual).to(torch::kDouble) - whole(expected).to(torch::kDouble))
                       .abs()
                       .max()
                       .item<double>();
  return gap <= tolerance ? testing::AssertionSuccess()
                          : testing::AssertionFailure() << "a difference of " << gap;
}

testing::AssertionResult same(const Tensor& actual, const Tensor& expected) {
  if (actual.scalar_type() == expected.scalar_type()) return close(actual, expected, 0);
  return testing::AssertionFailure()
         << text(actual.scalar_type(), " against ", expected.scalar_type());
}

testing::AssertionResult same(const StateDict& actual, const StateDict& expected) {
  return each(actual, expected, [](const Tensor& a, const Tensor& b) { return same(a, b); });
}

testing::AssertionResult close(const StateDict& actual, const StateDict& expected,
                               double tolerance) {
  return each(actual, expected,
              [&](const Tensor& a, const Tensor& b) { return close(a, b, tolerance); });
}

Tensor whole(const Tensor& tensor) {
  const ZeroInit::Pause pause;
  const torch::NoGradGuard no_grad;
  return torch::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
}

StateDict whole(ModuleRef module) {
  StateDict state;
  for (const auto& named : {module.get().named_parameters(), module.get().named_buffers()}) {
    for (const auto& item : named) state.insert(item.key(), whole(item.value()));
  }
  return state;
}

void assign(ModuleRef plain, const StateDict& state) {
  const torch::NoGradGuard no_grad;
  for (const auto& named : {plain.get().named_parameters(), plain.get().named_buffers()}) {
    for (const auto& item : named) item.value().copy_(state[item.key()]);
  }
}

bool has_data(const Tensor& tensor) {
  return error_of([&] { std::ignore = tensor.data_ptr(); }).empty();
}

bool agreed(const Tensor& tensor) {
  const Tensor copy = whole(tensor);
  const std::string hash =
      text(hash_bytes({static_cast<const char*>(copy.data_ptr()), copy.nbytes()}));
  const auto all = Mesh().impl().groups(device()).all.all_gather_object(hash, "compare in a test");
  return std::ranges::count(all, hash) == std::ssize(all);
}

Tensor data(torch::IntArrayRef shape, int64_t seed) {
  const ZeroInit::Pause pause;
  return torch::randn(shape, at::detail::createCPUGenerator(seed)).to(device());
}

fs::path fixture(const std::string& name) {
  return fs::read_symlink("/proc/self/exe").parent_path() / "../fixtures" / name;
}

fs::path write(const fs::path& name, std::string_view bytes) {
  fs::path path = scratch() / name;
  fs::create_directories(path.parent_path());
  File::create(path).write(0, bytes);
  return path;
}

Config config_of(int stage, const std::string& rest, const std::string& zero) {
  return Config::from_json(
      text("{", rest, R"("zero_optimization": {)", zero, R"("stage": )", stage, "}}"));
}

MemoryMeter::MemoryMeter(torch::Device device) : device_(device) {
  if (device.is_cpu()) {
    ::malloc_trim(0);
    std::ofstream("/proc/self/clear_refs") << "5";
  } else {
    std::ignore = torch::empty({1}, device);
    at::accelerator::resetPeakStats(device.index());
  }
  base_ = read(false);
}

double MemoryMeter::read(bool peak) const {
  if (device_.is_cpu()) {
    if (!peak) ::malloc_trim(0);
    return static_cast<double>(proc_value("/proc/self/status", peak ? "VmHWM:" : "VmRSS:")) / 1024;
  }
  const auto bytes = at::accelerator::getDeviceStats(device_.index()).allocated_bytes[0];
  return static_cast<double>(peak ? bytes.peak : bytes.current) / (1 << 20);
}

double MemoryMeter::now() const { return read(false) - base_; }
double MemoryMeter::peak() const { return read(true) - base_; }

int64_t bytes_read() { return proc_value("/proc/self/io", "rchar:"); }
int64_t collectives() { return Mesh().impl().groups(device()).all.collectives(); }

}  // namespace zeroshard::test
