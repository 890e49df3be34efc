#pragma once

#include <deque>

#include "config/settings.h"
#include "engine/parameter_state.h"

namespace zeroshard {

/// Adds in place only to memory that `sum` alone holds. Autograd hands over views, so a parameter's
/// gradient may also be another's, or one that backward has yet to read.
void accumulate(at::Tensor& sum, at::ScalarType dtype, const at::Tensor& term);

/// Adds reduced gradients into the slots' shards, on the device or, under offload, on the host.
class GradientStore {
 public:
  GradientStore(ProcessGroups& groups, const Settings& settings)
      : groups_(groups),
        offloaded_(settings.offload_optimizer),
        accumulates_(settings.accumulation.value_or(1) > 1),
        reduce_dtype_(settings.reduce_dtype) {}

  /// The slot's own buffer, if a reduction in `dtype` can write straight into it.
  at::Tensor claim(ParameterState& slot, at::ScalarType dtype);
  /// `piece` is one chunk. If it is `disposable`, the slot may keep it in place of a copy.
  void add(ParameterState& slot, const at::Tensor& piece, bool disposable);
  /// Waits for the copies to the host.
  void finish() { finish_downloads(0); }

 private:
  struct Download {
    Fence fence;
    at::Tensor source;
    at::Tensor staging;  // Undefined if the copy goes straight into the slot.
    ParameterState* slot;
  };

  void provide(ParameterState& slot, at::ScalarType dtype) const;
  void download(ParameterState& slot, const at::Tensor& piece);
  void finish_downloads(size_t left);

  ProcessGroups& groups_;
  bool offloaded_;
  bool accumulates_;
  std::optional<at::ScalarType> reduce_dtype_;
  std::deque<Download> downloads_;
};

}  // namespace zeroshard
