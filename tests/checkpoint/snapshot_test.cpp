#include "support/checkpoints.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Checkpoint, AnAsynchronousSaveHoldsTheStateAtItsCall, 1, 3) {
  const auto net = build(make_full_net);
  std::optional<Engine> engine(std::in_place, net, Config());
  train(*engine, *net, 1);
  const StateDict expected = everything(*engine, *net);
  engine->save_checkpoint(scratch() / "run", {.asynchronous = true});
  train(*engine, *net, 3);
  engine->load_checkpoint(scratch() / "run");
  EXPECT_TRUE(same(everything(*engine, *net), expected));
  engine->save_checkpoint(scratch() / "run", {.tag = "at the end", .asynchronous = true});
  engine.reset();
  EXPECT_TRUE(has_all(inspect_checkpoint(scratch() / "run"), {"at the end"}));
}

}  // namespace
}  // namespace zeroshard::test
