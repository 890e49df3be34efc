#include "model/model_view.h"

#include "checkpoint/load_weights.h"
#include "checkpoint/save_weights.h"
#include "engine/client_optimizer.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

/// A model that is no torch::nn::Module, as one from another language would be.
struct LooseTensors {
  ModelView view() {
    return {[this] { return NamedTensors{{"weight", weight}, {"bias", bias}}; },
            [this] { return NamedTensors{{"calls", calls}}; }};
  }
  Tensor loss(int step, int of_rank) {
    calls = calls + 1;  // This replaces the buffer with another tensor.
    return torch::linear(data({3, 5}, 10 * step + of_rank), weight, bias).square().mean();
  }

  Tensor weight = torch::randn({7, 5}).requires_grad_();
  Tensor bias = torch::randn({7}).requires_grad_();
  Tensor calls = torch::zeros({}, torch::kLong);
};

RANKS_TEST(ModelView, NamedTensorsTrainSaveAndLoadWithoutAModule, 1, 3) {
  const auto make = [] { return std::make_unique<LooseTensors>(); };
  const Config config = config_of(3, kSgd + R"("gradient_clipping": 0,)");
  const auto model = build(make, config);
  Engine engine(model->view(), config, {}, {});
  LooseTensors twin;
  twin.weight = whole(model->weight).to(device()).requires_grad_();
  twin.bias = whole(model->bias).to(device()).requires_grad_();
  torch::optim::SGD sgd({twin.weight, twin.bias},
                        torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.01));
  for (int step = 0; step < 3; ++step) {
    engine.backward(model->loss(step, rank()));
    engine.step();
    sgd.zero_grad();
    for (int r = 0; r < world_size(); ++r) (twin.loss(step, r) / world_size()).backward();
    sgd.step();
  }
  EXPECT_TRUE(close(whole(model->weight), whole(twin.weight)));
  EXPECT_TRUE(close(whole(model->bias), whole(twin.bias)));

  save_weights(model->view(), scratch() / "loose.safetensors", "", {});
  for (const fs::path& saved :
       {engine.save_checkpoint(scratch() / "run", {}), scratch() / "loose.safetensors"}) {
    const auto loaded = build(make, config, {}, /*seed=*/2);
    load_weights(loaded->view(), saved, {});
    EXPECT_TRUE(same(whole(loaded->weight), whole(model->weight)));
    EXPECT_EQ(loaded->calls.item<int64_t>(), 3);
  }
}

}  // namespace
}  // namespace zeroshard::test
