#include <random>

#include "checkpoint/manifest.h"
#include "formats/hugging_face.h"
#include "formats/pickle.h"
#include "kernels/checksum.h"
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

RANKS_TEST(Formats, SavingAgainRemovesFilesThatWouldShadowTheNewOnes, 1) {
  const auto net = make_net();
  save_weights(make_net(), scratch() / "folder");
  save_weights(net, scratch() / "folder", "", {.max_file_bytes = 200});
  const auto loaded = make_net();
  load_weights(loaded, scratch() / "folder");
  EXPECT_TRUE(same(whole(loaded), whole(net)));
}

RANKS_TEST(Formats, APickleExecutesNothingAndHasLimits, 1) {
  const std::string marker = scratch() / "ran";
  const std::string command = "touch '" + marker + "'";
  const std::string bytes = text(
      "\x80\x02"
      "cos\nsystem\nU",
      static_cast<char>(command.size()), command, "\x85R.");
  EXPECT_EQ(Pickle(bytes, "it").root().text, "os.system");
  EXPECT_FALSE(fs::exists(marker));
  EXPECT_ERROR(Pickle(std::string(Pickle::kMostNodes + 1, 'N'), "it"), "limit");
  // Deep nesting needs no recursion, to parse or to free.
  EXPECT_EQ(Pickle("N" + std::string(1'000'000, '\x85') + ".", "it").root().items.size(), 1);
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

TEST(Formats, ChecksumsDoNotDependOnTheInstructionSet) {
  std::mt19937 random(3);
  std::string bytes(Manifest::kBlockBytes + 64, '\0');
  std::ranges::generate(bytes, random);
  for (int trial = 0; trial < 200; ++trial) {
    const auto part = std::string_view(bytes).substr(random() % 64, random() % (2U << trial % 20));
    EXPECT_EQ(checksum_block(part), hash_bytes(part)) << part.size() << " bytes";
  }
}

TEST(Formats, AManifestRoundTripsAndRefusesANewerVersion) {
  const Manifest manifest{
      .sequence = 4,
      .user_state = json::object{{"checksum", "mine"}, {"rate", 0.1}},
      .tensors = {{.name = "w", .shape = {2, 3}, .chunk = 3, .share = 3, .aliases = {"v"}}}};
  std::string encoded = manifest.encode();
  EXPECT_EQ(Manifest::parse(encoded, "it").encode(), encoded);
  encoded.replace(encoded.find("\"version\": 1"), 12, "\"version\": 2");
  EXPECT_ERROR(Manifest::parse(encoded, "it"), "version 2", "newer release");
}

}  // namespace
}  // namespace zeroshard::test
