#include "support/language.h"

namespace zeroshard::test {
namespace {

std::string divided_by(int degree) { return text(R"("sequence_parallel_size": )", degree, ","); }

const std::string kEverySwitch =
    R"("zeroshard": {"tiled_loss": true, "tiled_mlp": true, "offload_activations": true},)";

/// Six heads of queries share two of keys. Groups of 3 ranks cut a key head's queries apart, and
/// groups of 4 get unequal numbers of heads.
ModelConfig six_heads(bool llama) {
  return ModelConfig::from_json(
      llama
          ? R"({"model_type": "llama", "vocab_size": 31, "hidden_size": 12, "intermediate_size": 13,
          "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2,
          "initializer_range": 0.2})"
          : R"({"model_type": "gpt2", "vocab_size": 31, "n_embd": 12, "n_layer": 2, "n_head": 6,
          "n_positions": 64, "initializer_range": 0.2, "attn_pdrop": 0, "embd_pdrop": 0,
          "resid_pdrop": 0})");
}

/// The steps take turns at plain, padded and packed batches. Only the first third has labels.
Tensor loss_of_long_batch(nn::Module& model, Turn turn) {
  const int64_t length = std::array{29, 47, 53, 2}.at(turn.step) + turn.rank;
  const Tensor tokens = (data({2, length}, turn.seed()).abs() * 100).to(torch::kLong) % 31;
  const Tensor places = torch::arange(length, tokens.options()).unsqueeze(0);
  models::DecoderInputs inputs;
  if (turn.step == 1) inputs.attention_mask = torch::cat({places >= 5, places < length - 9});
  if (turn.step == 2) inputs.positions = torch::cat({places % 11, places % 19});
  return dynamic_cast<LanguageModel&>(model).loss(
      tokens, tokens.roll(1, 1).masked_fill(places > length / 3, -100), inputs);
}

void expect_twin_of(bool llama, const Config& config, const Mesh& mesh = Mesh()) {
  const auto model = build_on(mesh, six_heads(llama), config);
  Engine engine(model, config);
  const auto twin = models::from_config(six_heads(llama));
  expect_same_training(engine, *model, *twin, loss_of_long_batch, {.sgd = true});
}

RANKS_TEST(SequenceSplit, AnyLengthPaddingAndPackingTrainLikeTheTwin, 3, 4) {
  for (const std::vector<int>& choice : combinations({2, 2, 2})) {
    const int degree = world_size() == 4 && choice[0] == 0 ? 2 : world_size();
    SCOPED_TRACE(listing(choice));
    expect_twin_of(choice[1] == 0,
                   config_of(choice[0] == 0 ? 3 : 1,
                             kSgd + divided_by(degree) + (choice[2] == 0 ? kEverySwitch : "")));
  }
}

RANKS_TEST(SequenceSplit, WorksBesideTensorParallelism, 4) {
  expect_twin_of(true, config_of(3, kSgd + kEverySwitch),
                 Mesh({.tensor_size = 2, .sequence_size = 2}));
}

RANKS_TEST(LongSequences, EachSwitchAloneTrainsLikeTheTwin, 2) {
  for (const char* key : {"tiled_loss", "tiled_mlp", "offload_activations"})
    expect_twin_of(true, config_of(3, text(kSgd, R"("zeroshard": {")", key, R"(": true},)")));
}

RANKS_TEST(SequenceSplit, ARankComputesOnlyItsPart, 3) {
  const auto weight = build([] { return nn::Linear(2, 2); }, config_of(3, divided_by(3)))->weight;
  const Tensor places = torch::arange(7, device()).unsqueeze(0);
  const SequenceSplit split(weight, 7, {places});
  const Tensor expected = torch::tensor({{0, 1, 2}, {3, 4, 5}, {6, -1, -1}})[rank()].unsqueeze(0);
  EXPECT_TRUE(same(split.cut(places, 1, -1), expected));
  EXPECT_TRUE(same(split.join(split.cut(places, 1), 1), places));
  const Tensor few = torch::ones({1, 2, 3, 4}, device());
  EXPECT_ERROR(split.attend(few, few, few, {}), "only 2 attention heads");
}

RANKS_TEST(SequenceSplit, TheEnginesConfigSetsTheMeshAndTheBatch, 4) {
  const auto model = build_on(Mesh(), six_heads(true));
  EXPECT_ERROR(Engine(model, config_of(3, divided_by(3))), "sequence_parallel_size", "4 data");
  Engine engine(model, config_of(3, divided_by(2) + R"("train_batch_size": 6,)"));
  const Mesh& mesh = engine.mesh();
  EXPECT_EQ(engine.micro_batch_size(), 3);
  EXPECT_EQ(mesh.data_rank(), rank() / 2);
  EXPECT_EQ(mesh.sequence_rank(), rank() % 2);
  EXPECT_TRUE(same(torch::stack(mesh.all_gather(torch::tensor(rank()))), torch::tensor({0, 2})));
}

RANKS_TEST(SequenceSplit, DifferentBatchesAreRefusedInTrainingAndEvaluatedWhole, 2) {
  const auto model = build_on(Mesh(), six_heads(true), config_of(3, divided_by(2)));
  const auto twin = build_on(Mesh::solo(), six_heads(true));
  const Tensor own = words(rank());
  EXPECT_ERROR(model->loss(own, own), "rank 1 has another batch", "data_rank");
  const torch::NoGradGuard no_grad;
  for (const Tensor& tokens : {own, words(7)})
    EXPECT_TRUE(close(model->forward(tokens), twin->forward(tokens)));
  if (rank() == 0) {
    EXPECT_TRUE(close(model->forward(own), twin->forward(own)));
  }
  Mesh().any(true);
}

RANKS_TEST(SequenceSplit, ACheckpointResumesAtAnotherDegree, 2) {
  const auto train = [](int degree, int first, int last) {
    const Config config = config_of(3, kAdamW + divided_by(degree));
    const auto model = build_on(Mesh(), six_heads(true), config);
    Engine engine(model, config);
    if (first > 0) engine.load_checkpoint(scratch() / "run");
    for (int step = first; step < last; ++step) {
      engine.backward(loss_of_long_batch(*model, {step}));
      engine.step();
    }
    if (last == 2) engine.save_checkpoint(scratch() / "run");
    return engine.state_dict();
  };
  train(2, 0, 2);
  EXPECT_TRUE(close(train(1, 2, 3), train(2, 0, 3), 1e-4));
}

}  // namespace
}  // namespace zeroshard::test
