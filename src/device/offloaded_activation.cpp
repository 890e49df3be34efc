#include "device/offloaded_activation.h"

#include <map>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "device/memory.h"

namespace zeroshard {
namespace {

// LibTorch rounds pinned memory up to a power of two, which wastes nothing on pieces of this size.
constexpr int64_t kPinnedPieceBytes = int64_t{16} << 20;

/// The two directions have a stream each, since a GPU can copy both ways at once.
const SideStream& activation_stream(at::Device device, bool downloads) {
  thread_local std::map<std::pair<int, bool>, SideStream> streams;
  return streams.try_emplace({device.index(), downloads}, device).first->second;
}

}  // namespace

bool OffloadedActivation::suits(const at::Tensor& tensor) {
  return tensor.is_cuda() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         tensor.nbytes() >= 1024 && !tensor.key_set().has(c10::DispatchKey::Python);
}

std::shared_ptr<OffloadedActivation> OffloadedActivation::start(const at::Tensor& tensor) {
  thread_local std::weak_ptr<OffloadedActivation> latest;
  if (const auto earlier = latest.lock()) earlier->leave_device();
  const auto made = std::make_shared<OffloadedActivation>();
  made->earlier_ = std::exchange(latest, made);
  // `detach` shares the version counter, and leaves out the graph.
  made->on_device_ =
      tensor.is_non_overlapping_and_dense() ? tensor.detach() : tensor.detach().contiguous();
  made->version_ = made->on_device_._version();
  made->sizes_ = made->on_device_.sizes().vec();
  made->strides_ = made->on_device_.strides().vec();
  made->options_ = tensor.options();
  made->start_copy(/*downloads=*/true);
  return made;
}

void OffloadedActivation::start_copy(bool downloads) {
  const PlainTensors plain;
  const at::Device device = options_.device();
  const std::vector<at::Tensor> places = on_device_.as_strided({on_device_.numel()}, {1})
                                             .split(kPinnedPieceBytes / on_device_.element_size());
  for (size_t i = pieces_.size(); i < places.size(); ++i)
    pieces_.push_back(allocate_pinned(places[i].numel(), places[i].scalar_type(), device));
  home_ = HomeStream(device);
  copy_.emplace(device, activation_stream(device, downloads).run([&] {
    for (size_t i = 0; i < places.size(); ++i) {
      downloads ? pieces_[i].copy_(places[i], /*non_blocking=*/true)
                : places[i].copy_(pieces_[i], /*non_blocking=*/true);
    }
  }));
}

void OffloadedActivation::leave_device() {
  copy_.reset();
  if (version_) was_overwritten_ = on_device_._version() != std::exchange(version_, std::nullopt);
  on_device_.reset();
}

void OffloadedActivation::start_return() {
  if (on_device_.defined()) return;
  const PlainTensors plain;
  on_device_ = at::empty_strided(sizes_, strides_, options_);
  start_copy(/*downloads=*/false);
}

at::Tensor OffloadedActivation::fetch() {
  start_return();
  at::Tensor values = on_device_;
  leave_device();
  if (was_overwritten_) {
    fail("an activation of shape ", values.sizes(),
         " that backward needs was changed in place while it was being offloaded. Change a copy.");
  }
  home_.lend(values);
  if (const auto earlier = earlier_.lock()) earlier->start_return();
  return values;
}

}  // namespace zeroshard
