#pragma once

// What `recompute` and `tiled` need to run a function again in backward.

#include <functional>
#include <vector>

#include <ATen/autocast_mode.h>

#include "device/random_state.h"

namespace zeroshard {

/// The state besides its inputs on which a function's result depends: random numbers and autocast.
class Circumstances {
 public:
  explicit Circumstances(at::Device device)
      : random_(device),
        autocast_(at::autocast::is_autocast_enabled(device.type())),
        autocast_dtype_(at::autocast::get_autocast_dtype(device.type())) {}

  /// Runs `work` with this state, which it advances, and then brings back the present one.
  void rerun(const std::function<void()>& work);

 private:
  void restore() const;

  RandomState random_;
  bool autocast_;
  at::ScalarType autocast_dtype_;
};

/// Runs `work` so that autograd records a graph of its own.
void record_graph(const std::function<void()>& work);

/// Returns the gradient for each of the `sources`, which is undefined if there is none.
std::vector<at::Tensor> differentiate(const std::vector<at::Tensor>& roots,
                                      const std::vector<at::Tensor>& seeds,
                                      const std::vector<at::Tensor>& sources);

}  // namespace zeroshard
