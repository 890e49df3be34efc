#include "formats/hugging_face.h"

#include <random>

#include "support/twin.h"

namespace zeroshard::test {
namespace {

fs::path saved_net(const std::string& name) {
  const auto net = make_net();
  save_weights(net, scratch() / name, "{}", {.max_file_bytes = 200});
  return scratch() / name;
}

RANKS_TEST(Formats, TruncatedFilesAndLfsPointersSaySo, 1) {
  for (const std::string name : {"w.safetensors", "w.bin"}) {
    const std::string bytes = read_file(saved_net(name), 1 << 20);
    for (const size_t length : {size_t{0}, size_t{20}, bytes.size() / 2, bytes.size() - 1}) {
      EXPECT_ERROR(load_weights(make_net(), write(name, bytes.substr(0, length))), name,
                   "truncated");
    }
    EXPECT_ERROR(
        load_weights(make_net(),
                     write(name, "version https://git-lfs.github.com/spec/v1\noid sha256:0\n")),
        name, "git lfs pull");
  }
}

RANKS_TEST(Formats, AnIndexCannotPointOutOfItsFolder, 1) {
  saved_net("w.safetensors");
  write("folder/model.safetensors.index.json", R"({"weight_map": {"gain": "../w.safetensors"}})");
  EXPECT_ERROR(load_weights(make_net(), scratch() / "folder"), "index.json",
               "not a plain file name");
}

RANKS_TEST(Formats, DamagedFilesLoadOrGiveOurError, 1) {
  std::mt19937 random(5);
  for (const std::string name : {"w.safetensors", "w.bin"}) {
    const std::string original = read_file(saved_net(name), 1 << 20);
    int refused = 0;
    for (int trial = 0; trial < 1500; ++trial) {
      std::string damaged = original;
      for (int i = 0; i <= trial % 3; ++i)
        damaged[random() % damaged.size()] = static_cast<char>(random());
      try {
        for (const StoredTensor& tensor : read_weights_file(write(name, damaged))) {
          tensor.read_into(torch::empty({std::min<int64_t>(tensor.numel(), 1000)}, tensor.dtype));
        }
      } catch (const Error&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, 200) << name;
  }
}

}  // namespace
}  // namespace zeroshard::test
