#pragma once

#include "support/twin.h"

namespace zeroshard::test {

/// Linear layers that a test can run in any order, skip or repeat.
struct Stack : nn::Module {
  explicit Stack(int count = 4, int64_t width = 5) {
    for (int i = 0; i < count; ++i)
      layers.push_back(register_module(text("layer", i), nn::Linear(width, width)));
  }
  Tensor run(Tensor x, const std::vector<int>& order) {
    for (const int i : order) x = layers[i](x).tanh();
    return x;
  }
  Tensor loss(Turn turn, const std::vector<int>& order) {
    return run(data({3, 5}, turn.seed()), order).square().mean();
  }

  std::vector<nn::Linear> layers;
};
inline std::shared_ptr<Stack> make_stack() { return std::make_shared<Stack>(); }

inline const std::string kSmallBuckets =
    R"("reduce_bucket_size": 1, "stage3_prefetch_bucket_size": 40,)";

template <typename StackLoss>
void expect_twin_at_every_stage(const StackLoss& loss, const std::string& keys = "") {
  for (int stage = 0; stage <= 3; ++stage) {
    SCOPED_TRACE(text("stage ", stage));
    expect_twin(make_stack, loss, config_of(stage, kAdamW + keys, kSmallBuckets), {.steps = 6});
  }
}

}  // namespace zeroshard::test
