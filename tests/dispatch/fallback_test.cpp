#include <dlfcn.h>

#include <ATen/autocast_mode.h>
#include <torch/autograd.h>

#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Traps, MaxNormWritesAlikeOrIsRefused, 2) {
  const auto table = build([] { return nn::Embedding(nn::EmbeddingOptions(5, 9).max_norm(0.5)); });
  const auto look_up = [&] {
    return table.ptr()->forward(torch::full({1}, 4 * rank(), device()).to(torch::kLong));
  };
  look_up();
  const Tensor norms = whole(table->weight).norm(2, {1});
  EXPECT_NEAR(norms[0].item<double>(), 0.5, 1e-5);
  EXPECT_GT(norms[4].item<double>(), 1);
  const Engine engine(table, Config());
  EXPECT_ERROR(look_up(), "weight", "different values");
}

RANKS_TEST(Traps, ModuleToAndTorchLoadKeepParametersSharded, 3) {
  const nn::Linear plain(200, 101);
  const std::string file = scratch() / text("layer", rank());
  plain.ptr()->to(device());
  assign(plain, whole(build([] { return nn::Linear(200, 101); }, Config(), {}, 9)));
  torch::save(plain, file);
  auto layer = build([] { return nn::Linear(200, 101); });
  const int64_t id = info(layer->weight).value().id;
  torch::load(layer, file);
  EXPECT_TRUE(same(whole(layer), whole(plain)));
  layer->to(torch::kDouble);
  EXPECT_EQ(info(layer->weight).value().id, id);
  EXPECT_FALSE(has_data(layer->weight));
  EXPECT_TRUE(same(whole(layer->weight), whole(plain->weight).to(torch::kDouble)));
  const Engine engine(layer, Config());
  EXPECT_ERROR(layer->to(torch::kFloat), "weight", "engine");
}

RANKS_TEST(Traps, AutogradSeesInPlaceOperationsAndUpdates, 2) {
  const auto layer = build([] { return nn::Linear(200, 100); });
  {
    const ZeroInit scope;
    const Tensor sum = torch::ones({100, 200}, device());
    sum.mul_(3).mul_(layer->weight).sum().backward();
    EXPECT_TRUE(
        same(std::exchange(layer->weight.mutable_grad(), {}), torch::full({100, 200}, 3.0)));
  }
  Tensor stale = layer->weight.square().sum();
  layer->weight.detach().mul_(2);
  EXPECT_ERROR(stale.backward(), "modified by an inplace operation");
  Engine engine(layer, Config());
  stale = layer->weight.square().sum();
  engine.backward(layer->weight.sum());
  engine.step();
  EXPECT_ERROR(engine.backward(stale), "modified by an inplace operation");
}

RANKS_TEST(Traps, StockOptimizersAndClippingAreErrors, 2) {
  const auto net = build(make_net);
  torch::optim::SGD stock(net->up->parameters(), 0.1);
  net->loss({}).backward();
  EXPECT_ERROR(stock.step(), "Optimizer", "Engine");
  Engine engine(net, Config());
  engine.backward(net->loss({}));
  EXPECT_ERROR(stock.step(), "up.weight", "Optimizer");
  EXPECT_ERROR(nn::utils::clip_grad_norm_(net->parameters(), 1), "engine clips", "Optimizer");
  EXPECT_ERROR(net->loss({}).backward(), "engine.backward");
  net->zero_grad();
  EXPECT_ERROR(net->loss({}).backward(), "engine.backward");
  EXPECT_TRUE(engine.step().applied);
}

RANKS_TEST(Traps, AutocastGivesThePlainResult, 2) {
  const auto loss = [](Net& net, Turn turn) {
    at::autocast::set_autocast_enabled(device().type(), true);
    Tensor result = net.loss(turn);
    at::autocast::set_autocast_enabled(device().type(), false);
    at::autocast::clear_cache();
    return result;
  };
  expect_twin(make_net, loss, config_of(3, kSgd), {.steps = 1, .sgd = true});
}

// The test program contains the library's objects, so loading libzeroshard.so adds a second copy.
RANKS_TEST(Traps, ASecondCopyOfTheLibrarySaysWhatIsWrong, 1) {
  const fs::path library =
      fs::read_symlink("/proc/self/exe").parent_path() / "../lib/libzeroshard.so";
  ASSERT_TRUE(fs::exists(library));
  EXPECT_DEATH(::dlopen(library.c_str(), RTLD_NOW), "second copy of zeroshard");
}

struct Cube : torch::autograd::Function<Cube> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return x.pow(3);
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    return {gradients[0] * 3 * context->get_saved_variables()[0].square()};
  }
};

RANKS_TEST(Traps, GradientsAreExactThroughViewsFunctionsAndDoubleBackward, 3) {
  const auto make = [] { return bag([](Bag& m) { m.add("w", torch::randn({6, 5}) * 0.5); }); };
  const auto loss = [](Bag& m, Turn turn) {
    const Tensor x = data({2, 3}, turn.seed()).requires_grad_();
    const auto halves = m["w"].chunk(2);
    const Tensor y = x.mm(halves[0]).tanh().mm(Cube::apply(halves[1]).t()).sum();
    return y + torch::autograd::grad({y}, {x}, {}, true, true)[0].square().sum();
  };
  expect_twin(make, loss, config_of(3, kSgd), {.sgd = true});
}

}  // namespace
}  // namespace zeroshard::test
