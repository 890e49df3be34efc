#pragma once

#include "device/swap_file.h"
#include "engine/parameter_state.h"

namespace zeroshard {

/// Adds `term` to `sum` in `dtype`. The addition is in place only if no other tensor shares the
/// memory of `sum`. Autograd hands over views, so one parameter's gradient may also be the gradient
/// of another parameter, or a value that backward has yet to read.
void accumulate(at::Tensor& sum, at::ScalarType dtype, const at::Tensor& term);

/// Adds the results of reductions to each parameter's `gradient.reduced`, which is on the device
/// or, if the optimizer is offloaded, on the host or on disk. No call waits for a GPU.
class GradientStore {
 public:
  /// A parameter's chunk of one reduction, on its way into `gradient.reduced`.
  struct Arrival {
    ParameterState* state;
    at::Tensor piece;
    at::Tensor earlier;  // The sum that `piece` is added to, if there is one.
    Transfer reading;    // It fills `earlier`, if that sum is on disk.
  };

  /// `swap` is null unless the gradients are kept on disk.
  explicit GradientStore(const TrainingPlan& plan, std::shared_ptr<SwapFile> swap = nullptr)
      : plan_(plan), swap_(std::move(swap)) {}

  bool offloaded() const { return plan_.offloads_optimizer(); }

  // In the next two calls, `lasting` says whether a new buffer will be kept for later steps.

  /// Returns the parameter's own buffer if a reduction in `dtype` can write straight into it, and
  /// an undefined tensor otherwise.
  at::Tensor claim(ParameterState& state, at::ScalarType dtype, bool lasting) const;
  /// Prepares for a reduction that will write to `piece`. Returns nothing if `piece` itself has
  /// become the parameter's buffer. Otherwise the result must be given to `store`.
  std::optional<Arrival> expect(ParameterState& state, const at::Tensor& piece, bool lasting) const;
  /// Stores pieces whose reductions the current stream has waited for. That may be a side stream,
  /// and the arrivals must then stay alive until its work has ended.
  void store(const std::vector<Arrival>& arrivals) const;

  /// For a rank with no peers and no offload: adds a gradient from autograd, or keeps it as it is.
  void add_unreduced(ParameterState& state) const;

 private:
  /// The dtype in which the first piece of an update is kept, if that piece has `dtype`.
  at::ScalarType first_dtype(const ParameterState& state, at::ScalarType dtype) const;
  void provide_buffer(ParameterState& state, at::ScalarType dtype, bool lasting) const;

  const TrainingPlan& plan_;
  std::shared_ptr<SwapFile> swap_;
};

}  // namespace zeroshard
