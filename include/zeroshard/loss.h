#pragma once

#include <ATen/core/Tensor.h>

namespace zeroshard {

/// The loss of one micro-batch, with the weight that the micro-batch has in an update. If the
/// weight is the number of labelled tokens, the update follows the mean over the tokens of all
/// ranks and micro-batches.
struct WeightedLoss {
  WeightedLoss(at::Tensor mean, double weight) : mean(std::move(mean)), weight(weight) {}

  at::Tensor mean;
  /// A finite number that is not negative. With a weight of 0, the micro-batch adds nothing to the
  /// gradients or to the reported loss, even if `mean` is not a number.
  double weight;
};

}  // namespace zeroshard
