#include "parameter/sharded_parameter.h"

#include "parameter/init_ops.h"
#include "parameter/materialize.h"
#include "parameter/owner.h"
#include "parameter/unshard.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

using Residency = ShardedParameter::Residency;

/// Owns parameters without training them.
struct IdleOwner : ParameterOwner {
  bool update_follows() const override { return false; }
  void start_unshard(ShardedParameter& parameter, const TaskContext& /*context*/) override {
    zeroshard::start_unshard(std::array{parameter.share()}, Buffers::kOneOff);
  }
  bool expects(const ShardedParameter& /*parameter*/) const override { return false; }
  void note_routing(const ShardedParameter& /*stack*/,
                    std::span<const int64_t> /*tokens*/) override {}
  Stopwatch& stopwatch() override { return watch; }
  void check_write(const ShardedParameter& /*parameter*/, std::string_view /*op*/) override {}
  void write(ShardedParameter& /*parameter*/, Tensor /*values*/, Tensor /*unrounded*/) override {}
  void after_guarded_write(ShardedParameter& /*parameter*/) override {}
  LocalVector master(const ShardedParameter& parameter) override { return parameter.shard(); }
  at::ScalarType given_dtype(const ShardedParameter& parameter) const override {
    return parameter.dtype();
  }
  void refuse_if_half_loaded(std::string_view /*use*/) const override {}
  void refuse_if_model_changed() const override {}
  void before_write(std::string_view /*use*/) override {}
  void after_write() override {}
  void after_failed_write() override {}

  Stopwatch watch{device()};
};

Tensor weight_of_threes() {
  return (*build([] { return bag([](Bag& m) { m.add("w", torch::full({7, 5}, 3.0)); }); }))["w"];
}

RANKS_TEST(Residency, EachTransitionRefusesTheWrongState, 1, 3) {
  const Tensor weight = weight_of_threes();
  ShardedParameter& parameter = *ShardedParameter::of(weight);
  const std::array list{parameter.share()};
  EXPECT_EQ(parameter.residency(), Residency::kUnmaterialized);
  EXPECT_ERROR(parameter.materialize(), "materialize", "not yet compared");
  EXPECT_ERROR(parameter.open(), "open parameter", "[7, 5]", "not materialized");
  EXPECT_ERROR(parameter.assign(torch::ones({1})), "overwrite", "not materialized");

  materialize(list);
  EXPECT_EQ(parameter.residency(), Residency::kSharded);
  EXPECT_ERROR(parameter.open(), "open", "is sharded");
  EXPECT_ERROR(parameter.wait_for_unshard(), "wait for", "is sharded");
  EXPECT_ERROR(parameter.close(), "close", "not open");
  EXPECT_ERROR(parameter.persist(), "keep", "not owned");

  start_unshard(list, Buffers::kOneOff);
  EXPECT_EQ(parameter.residency(), Residency::kGathering);
  EXPECT_ERROR(parameter.open(), "open", "being gathered");
  parameter.wait_for_unshard();
  parameter.open();
  parameter.reshard();
  EXPECT_EQ(parameter.residency(), Residency::kUnsharded) << "an open parameter must stay";
  EXPECT_ERROR(parameter.reset(parameter.spec(), parameter.shape(), parameter.recipe()), "reset",
               "is unsharded");
  parameter.close();
  parameter.reshard();
  EXPECT_EQ(parameter.residency(), Residency::kSharded);
  EXPECT_TRUE(same(whole(weight), torch::full({7, 5}, 3.0)));
}

RANKS_TEST(Residency, AWriteDropsTheUnshardedCopyAndTheAgreement, 3) {
  const Tensor weight = weight_of_threes();
  ShardedParameter& parameter = *ShardedParameter::of(weight);
  const std::array list{parameter.share()};
  materialize(list);
  start_unshard(list, Buffers::kOneOff);
  parameter.record(Region({0, parameter.numel()}), constant_op(4));
  EXPECT_EQ(parameter.residency(), Residency::kSharded);
  EXPECT_FALSE(parameter.agreement().is_reached);
  EXPECT_TRUE(same(whole(weight), torch::full({7, 5}, 4.0)));
}

RANKS_TEST(Residency, TheEndOfAnAttachmentFreesTheParameter, 1, 3) {
  const Tensor weight = weight_of_threes();
  IdleOwner owner;
  for (const bool ends_ordinary : {false, true}) {
    ShardedParameter& parameter = *ShardedParameter::of(weight);
    {
      auto attachment = parameter.attach(owner);
      if (ends_ordinary) attachment.end_as_ordinary();
      EXPECT_ERROR(parameter.attach(owner), "attach", "owned by an engine");
      EXPECT_ERROR(parameter.record(Region({0, 1}), constant_op(4)), "owned by an engine");
      make_persistent(std::array{parameter.share()});
      EXPECT_EQ(parameter.residency(), Residency::kPersistent);
      EXPECT_TRUE(has_data(weight));
    }
    EXPECT_EQ(has_data(weight), ends_ordinary);
    EXPECT_EQ(ShardedParameter::of(weight) == nullptr, ends_ordinary);
    if (!ends_ordinary) {
      EXPECT_EQ(parameter.residency(), Residency::kSharded);
      EXPECT_EQ(parameter.owner(), nullptr);
    }
    EXPECT_TRUE(same(whole(weight), torch::full({7, 5}, 3.0)));
  }
}

}  // namespace
}  // namespace zeroshard::test
