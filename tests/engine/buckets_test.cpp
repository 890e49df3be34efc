#include "engine/buckets.h"

#include "engine/gradient_hook.h"
#include "engine/reducer.h"
#include "model/shard_model.h"
#include "parameter/full_tensor.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Buckets, EachParameterIsReducedInItsOwnGroups, 4) {
  // The parameters take turns at being sharded over four ranks, over two, and not at all.
  const auto model = bag([](Bag& m) {
    for (int i = 0; i < 6; ++i) {
      const ZeroInit scope(config_of(3, "", shards_over(4 >> i % 3)));
      m.add(text("w", i), torch::ones({7, 3}));
    }
  });
  const std::vector<ModelParameter> listed = shard_model(view_of(*model));
  ParameterStates parameters(listed.begin(), listed.end());
  const TrainingPlan plan =
      make_plan(config_of(3, "", R"("reduce_bucket_size": 1000,)").settings(), {}, world_size());
  Group& ranks = groups_of_model(listed).data;
  Stopwatch stopwatch(device());
  Reducer reducer(parameters, plan, ranks, stopwatch);

  Tensor loss = torch::zeros({}, device());
  for (int i = 0; ParameterState& state : parameters) {
    state.hook.emplace(state,
                       [&](Tensor gradient) { reducer.post_backward(state, std::move(gradient)); });
    loss = loss + (state.leaves.front() * data({7, 3}, 10 * i++ + rank())).sum();
  }
  const Graph graph(Tensors{loss});
  const std::vector<Bucket> buckets =
      plan_buckets(parameters, std::vector<Delivery>(parameters.size()), plan, ranks);
  ASSERT_EQ(buckets.size(), 3);
  for (const Bucket& bucket : buckets)
    EXPECT_EQ(&bucket.members.at(1)->sharded->groups(), &bucket.first().groups());

  reducer.begin_backward(graph, /*last_micro_batch=*/true);
  loss.backward();
  reducer.end_backward();
  for (int i = 0; i < 6; ++i) {
    const ShardLayout& layout = parameters[i].sharded->layout();
    EXPECT_EQ(layout.groups->shard.size(), 4 >> i % 3);
    Tensor expected = torch::zeros({7, 3}, device());
    for (int r = 0; r < world_size(); ++r) expected += data({7, 3}, 10 * i + r);
    EXPECT_TRUE(
        close(gather_full_tensor(layout, parameters[i].gradient.reduced, "a gradient"), expected));
  }
}

}  // namespace
}  // namespace zeroshard::test
