#include "support/language.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Batches, PromptsOfDifferentLengthsContinueAsTheyWouldAlone, 2) {
  for (const bool llama : {true, false}) {
    const auto model = build_on(Mesh(), odd_model(llama));
    const std::vector<std::vector<int64_t>> prompts{{3}, {9, 4, 7}, {1, 2}};
    const auto together = model->generate(prompts, {.max_new_tokens = 4});
    for (size_t i = 0; i < prompts.size(); ++i)
      EXPECT_EQ(together[i],
                model->generate(torch::tensor(prompts[i]).unsqueeze(0), {.max_new_tokens = 4})[0]);
    EXPECT_ERROR(model->generate(std::vector<std::vector<int64_t>>(1)), "empty prompt");
  }
}

RANKS_TEST(Batches, PaddedAndPackedSequencesHaveTheirOwnLogits, 2) {
  for (const bool llama : {true, false}) {
    const auto model = build_on(Mesh(), odd_model(llama));
    const Tensor tokens = words(1);
    const Tensor positions = torch::tensor({{0, 1, 0, 1, 2, 3}, {0, 1, 2, 3, 4, 5}});
    const Tensor tail = model->forward(tokens.slice(0, 0, 1).slice(1, 2))[0];
    const Tensor mask = torch::tensor({{0, 0, 1, 1, 1, 1}, {1, 1, 1, 1, 1, 1}});
    for (const Tensor& given : {Tensor(), mask}) {
      const Tensor logits =
          model->forward(tokens, {.attention_mask = given, .positions = positions});
      EXPECT_TRUE(close(logits[0].slice(0, 2), tail));
      EXPECT_TRUE(close(logits[1], model->forward(tokens)[1]));
    }
    EXPECT_ERROR(model->forward(tokens, {.attention_mask = mask[0]}), "attention mask", "[2, 6]");
    EXPECT_ERROR(model->forward(tokens, {.positions = positions.t()}), "positions", "[2, 6]");
  }
}

}  // namespace
}  // namespace zeroshard::test
