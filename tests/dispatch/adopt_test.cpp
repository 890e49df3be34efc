#include <sys/mman.h>

#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Init, AdoptingAPlainTensorLeavesTheCallersMemoryAlone, 3) {
  const Tensor shared = torch::full({7}, 1.0 + rank());
  const Tensor other_view = shared.view({7});
  void* mapped = ::mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::vector<float> array(7, static_cast<float>(rank()));
  const auto model = bag([&](Bag& m) {
    m.add("shared", shared.detach());
    m.add("read-only", torch::from_blob(mapped, {7}));
    m.add("array", torch::from_blob(array.data(), {7}));
  });
  shard(model);
  EXPECT_TRUE(same((*model)["shared"], torch::ones({7})));
  EXPECT_TRUE(same((*model)["array"], torch::zeros({7})));
  EXPECT_TRUE(same(other_view, torch::full({7}, 1.0 + rank())));
  EXPECT_THAT(array, testing::Each(rank()));
}

}  // namespace
}  // namespace zeroshard::test
