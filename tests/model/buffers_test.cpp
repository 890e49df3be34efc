#include "support/stack.h"

namespace zeroshard::test {
namespace {

/// A table that grows with the longest input that its rank has seen.
struct Growing : Stack {
  void reserve(int64_t rows) const { table.set_data(torch::arange(rows, table.options())); }
  Tensor table = register_buffer("table", torch::arange(2.0F));
};
std::shared_ptr<Growing> make_growing() { return std::make_shared<Growing>(); }
int64_t rows_on(int rank) { return 5 + 4 * rank; }

TEST(Buffers, SizesThatDifferByRankSaveAndResume) {
  on_ranks(3, [] {
    const auto model = build(make_growing);
    Engine engine(model, Config());
    model->reserve(rows_on(rank()));
    const StateDict local = engine.local_state_dict();
    const StateDict state = engine.state_dict();
    EXPECT_TRUE(same(state["table"], torch::arange(5.0F)));
    engine.save_checkpoint(scratch() / "run", {.asynchronous = true});
    engine.wait_for_checkpoint();
    engine.load_state_dict(state, {.rank0_only = true});
    EXPECT_TRUE(same(model->table, torch::arange(5.0F)));
    engine.load_local_state_dict(local);
    EXPECT_EQ(model->table.size(0), rows_on(rank()));
  });
  for (const int size : {3, 2}) {
    on_ranks(size, [&] {
      const auto model = build(make_growing);
      Engine engine(model, Config());
      engine.load_checkpoint(scratch() / "run");
      EXPECT_TRUE(
          same(model->table, torch::arange(rows_on(size == 3 ? rank() : 0), torch::kFloat)));
      const auto plain = make_growing();
      load_weights(plain, engine.save_checkpoint(scratch() / "again"));
      EXPECT_TRUE(same(plain->table, torch::arange(5.0F)));
    });
  }
}

RANKS_TEST(Buffers, AFixedBufferOfAnotherSizeOrASparseOneIsNamed, 2) {
  const fs::path saved = Engine(build(make_growing), Config()).save_checkpoint(scratch() / "run");
  const auto larger = build(make_growing);
  larger->reserve(3);
  EXPECT_ERROR(Engine(larger, Config()).load_checkpoint(saved), "table is [2] there and [3]");
  larger->register_buffer("edges", torch::eye(2).to_sparse());
  EXPECT_ERROR(Engine(larger, Config()), "edges", "sparse");
}

}  // namespace
}  // namespace zeroshard::test
