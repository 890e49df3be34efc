#include "optim/muon.h"

#include "support/checkpoints.h"

namespace zeroshard::test {
namespace {

const std::string kMuon =
    R"("gradient_clipping": 0, "optimizer": {"type": "Muon", "params": {"muon_lr": 0.02, "adam_lr": 0.001, "weight_decay": 0.1}},)";

std::shared_ptr<Bag> matrices() {
  return bag([](Bag& m) {
    m.add("tall", torch::randn({13, 5}));
    m.add("wide", torch::randn({5, 11}));
    m.add("experts", torch::randn({3, 7, 5}));
    m.add("filters", torch::randn({5, 2, 3, 3}));
    m.add("embed", torch::randn({7, 3}));
    m.add("bias", torch::randn({7}));
  });
}

/// The gradients do not depend on the weights, and are the same on every rank.
void muon_steps(Engine& engine, const Bag& model, int count) {
  for (int i = 0; i < count; ++i) {
    Tensor loss = torch::zeros({}, device());
    for (const Tensor& weight : model.parameters())
      loss = loss + (weight * data(weight.sizes(), engine.steps()).mul(8).round()).sum();
    engine.backward(loss);
    engine.step();
  }
}

RANKS_TEST(Muon, BringsSingularValuesNearOneInEachMatrixOfAStack, 1) {
  const Tensor stack = torch::randn({3, 24, 9}) * torch::tensor({1.0, 100.0, 0.01}).view({3, 1, 1});
  const Tensor result = orthogonalize(stack, {}).to(torch::kFloat);
  for (int i = 0; i < 3; ++i) {
    const auto [u, values, vh] = torch::linalg_svd(stack[i], false);
    const Tensor diagonal = u.t().mm(result[i]).mm(vh.t());
    EXPECT_TRUE(close(diagonal, torch::eye(9) * 0.92, 0.3));
    EXPECT_TRUE(close(result[i], orthogonalize(stack[i], {}).to(torch::kFloat), 0.03));
  }
}

RANKS_TEST(Muon, TheFirstStepIsAsPublishedAndAdamTakesTheRest, 2) {
  const auto model = build(matrices);
  const StateDict before = whole(model);
  Engine engine(model, config_of(3, kMuon));
  muon_steps(engine, *model, 1);
  for (const auto& item : whole(model)) {
    const Tensor gradient = data(item.value().sizes(), 0).mul(8).round().cpu();
    const bool is_adam = item.key() == "embed" || item.key() == "bias";
    const double rate = is_adam ? 0.001 : 0.02;
    const double factor = item.key() == "tall"      ? std::sqrt(13.0 / 5)
                          : item.key() == "experts" ? std::sqrt(7.0 / 5)
                                                    : 1;
    const Tensor direction =
        is_adam ? gradient.sign() : orthogonalize(gradient, {}).to(torch::kFloat);
    EXPECT_TRUE(close(item.value(),
                      before[item.key()] * (1 - rate * 0.1) - rate * factor * direction,
                      is_adam ? 1e-6 : 2e-3))
        << item.key();
    EXPECT_EQ(engine.optimizer_state((*model)[item.key()]).contains("momentum_buffer"), !is_adam);
  }
}

RANKS_TEST(Muon, AnyMeshGivesOneRanksResultAndResumesIt, 4) {
  const auto alone = build(matrices, Config(), {.mesh = Mesh::solo()});
  Engine reference(alone, config_of(3, kMuon));
  muon_steps(reference, *alone, 2);
  reference.save_checkpoint(scratch() / text(rank()));
  muon_steps(reference, *alone, 2);
  const std::string disk =
      text(R"("offload_optimizer": {"device": "nvme", "nvme_path": )", scratch(), "},");
  for (const Config& config : {config_of(0, kMuon), config_of(2, kMuon, kOffloads[1]),
                               config_of(3, kMuon, disk), config_of(3, kMuon, shards_over(2))}) {
    const auto model = build(matrices, config);
    Engine engine(model, config);
    muon_steps(engine, *model, 4);
    EXPECT_TRUE(close(everything(engine, *model), everything(reference, *alone), 1e-6));
    engine.load_checkpoint(scratch() / "0");
    muon_steps(engine, *model, 2);
    EXPECT_TRUE(close(everything(engine, *model), everything(reference, *alone), 1e-6));
  }
}

RANKS_TEST(Muon, EachDirectionTravelsToOneRankAndBack, 4) {
  const auto sent_with = [](const std::string& optimizer) {
    const auto model = build([] {
      return bag([](Bag& m) {
        for (int i = 0; i < 8; ++i) m.add(text("w", i), torch::randn({64, 32}));
      });
    });
    Engine engine(model, config_of(3, optimizer));
    muon_steps(engine, *model, 1);
    const int64_t before = engine.stats().bytes_sent;
    muon_steps(engine, *model, 1);
    return engine.stats().bytes_sent - before;
  };
  // In bf16, a rank sends its quarter of 6 matrices, and hands back three quarters of 2.
  EXPECT_EQ(sent_with(kMuon) - sent_with(kAdamW), 2 * 64 * 32 * (6 + 3 * 2) / 4);
}

}  // namespace
}  // namespace zeroshard::test
