#include "checkpoint/recent_files.h"

#include "support/checkpoints.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

size_t descriptors_under(const fs::path& folder) {
  const std::string prefix = fs::canonical(folder);
  return std::ranges::count_if(fs::directory_iterator("/proc/self/fd"), [&](const auto& entry) {
    std::error_code closed_since;
    return fs::read_symlink(entry, closed_since).native().starts_with(prefix);
  });
}

TEST(Checkpoint, OnlyTheRecentFilesStayOpen) {
  RecentFiles files;
  replace_file(scratch() / "held", "held");
  const auto held = files.open(scratch() / "held");
  for (size_t i = 0; i < 3 * RecentFiles::kMost; ++i) {
    const fs::path path = scratch() / text(i);
    replace_file(path, "");
    const auto file = files.open(path);
    EXPECT_EQ(file->path(), path);
    EXPECT_EQ(files.open(path), file);
  }
  EXPECT_EQ(descriptors_under(scratch()), RecentFiles::kMost + 1);
  EXPECT_EQ(held->read(0, 4), "held");
}

// An open file would keep its disk space after keep_last has deleted it.
RANKS_TEST(Checkpoint, ALoadLeavesNoFileOpen, 1, 3) {
  const fs::path folder = scratch() / text("run of ", world_size());
  Engine engine(build(make_full_net), Config());
  // An engine that has saved keeps the folder's lock open until it ends.
  Engine(build(make_full_net), Config()).save_checkpoint(folder);
  engine.load_checkpoint(folder);
  const auto other = build(make_full_net);
  load_weights(other, folder);
  EXPECT_EQ(descriptors_under(folder), 0);
}

}  // namespace
}  // namespace zeroshard::test
