#include <unistd.h>

#include <csignal>
#include <map>
#include <random>
#include <thread>

#include "checkpoint/stamped.h"
#include "support/faults.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Checkpoint, TagsLatestListingAndKeepLast, 2) {
  const fs::path folder = scratch() / "run";
  const auto net = build(make_net);
  Engine engine(net, Config());
  EXPECT_ERROR(engine.load_checkpoint(folder), "no checkpoint");
  if (rank() == 0) write("run/notes/keep.txt", "mine");
  for (const char* tag : {"zebra", "", "best one", "zebra"}) {
    train(engine, *net, 1);
    engine.save_checkpoint(folder, {.tag = tag});
  }
  EXPECT_THAT(list_checkpoints(folder),
              testing::ElementsAre(folder / "step-2", folder / "best one", folder / "zebra"));
  EXPECT_EQ(engine.load_checkpoint(folder).steps, 4);
  EXPECT_EQ(engine.load_checkpoint(folder, {.tag = "best one"}).steps, 3);
  EXPECT_EQ(engine.load_checkpoint(folder / "step-2").steps, 2);
  EXPECT_ERROR(engine.load_checkpoint(folder, {.tag = "absent"}), "absent", "zebra");
  for (const char* tag : {"../out", ".hidden", "latest", "notes", "\xEF\xBB\xBFmarked"})
    EXPECT_ERROR(engine.save_checkpoint(folder, {.tag = tag}), tag);
  EXPECT_ERROR(engine.save_checkpoint(folder, {.tag = text(rank())}), "same tag");
  EXPECT_ERROR(engine.save_checkpoint(folder, {.user_state = "{oops"}), "user_state");
  engine.save_checkpoint(folder, {.tag = "last", .keep_last = 2});
  EXPECT_THAT(list_checkpoints(folder), testing::ElementsAre(folder / "zebra", folder / "last"));
  EXPECT_TRUE(fs::exists(folder / "notes/keep.txt"));
  engine.backward(net->loss({}));
  EXPECT_ERROR(engine.save_checkpoint(folder), "between a backward pass and its update");

  Mesh().any(true);
  if (rank() == 0) write("run/latest", "../run/last\r\n");
  Mesh().any(true);
  EXPECT_ERROR(engine.load_checkpoint(folder), "latest", "not a plain file name");
}

void kill_many_saves(Lack lack) {
  pretend_file_system_lacks(lack);
  on_ranks(2, [] { Stamped().save(0, {.tag = "0"}); });
  std::mt19937 random(1);
  std::map<int, int> outcomes;
  int last = 0;
  const int wanted = full() ? 200 : 60;
  for (int trial = 1, kills = 0; kills < wanted && !testing::Test::HasFailure(); ++trial) {
    ASSERT_LT(trial, 1000);
    const auto victim = static_cast<int>(random() % 2);
    const auto call = static_cast<int64_t>(1 + random() % 56);
    // There are only three tags, so most saves replace an existing checkpoint, often the latest.
    const SaveOptions options{.tag = text(random() % 3),
                              .keep_last = 1 + random() % 2,
                              .asynchronous = random() % 4 == 0};
    const auto ended = run_ranks(2, [&] {
      Stamped job;
      const int found = job.load();
      EXPECT_TRUE(found == last || found == trial - 1) << found << " after " << last;
      if (rank() == 0) write(testing::Test::HasFailure() ? "lost" : "found", text(found));
      if (rank() == victim) write("victim", text(::getpid()));
      Mesh().any(true);
      // End the surviving rank as soon as the victim dies, as a launcher would. This interrupts the
      // survivor's save too.
      std::thread([file = text("/proc/", read_file(scratch() / "victim", 99), "/cwd")] {
        for (std::error_code error; fs::exists(file, error);)
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        std::_Exit(0);
      }).detach();
      if (rank() == victim) arm_fault(Fault::kKill, call);
      job.save(trial, options);
      job.engine.wait_for_checkpoint();
      std::_Exit(0);
    });
    ASSERT_TRUE(fs::exists(scratch() / "found") && !fs::exists(scratch() / "lost"))
        << "trial " << trial << ended[0].output << ended[1].output;
    const int found = std::stoi(read_file(scratch() / "found", 99));
    fs::remove(scratch() / "found");
    ++outcomes[found == trial - 1 ? 1 : 0];
    const bool killed = ended[victim].code == 128 + SIGKILL;
    kills += killed ? 1 : 0;
    last = ended[victim].code == 0 ? trial : found;
  }
  EXPECT_GT(outcomes[0], wanted / 10);
  EXPECT_GT(outcomes[1], wanted / 10);
  on_ranks(2, [] {
    Stamped job;
    job.load();
    job.save(0, {.keep_last = 1});
  });
  // Only the `latest` file and the last checkpoint are left.
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch() / "run"), {}), 2);
  pretend_file_system_lacks(Lack::kNothing);
}

TEST(Crash, NoneOfManyKillPointsLosesTheLastCheckpoint) { kill_many_saves(Lack::kNothing); }

TEST(Crash, NoneLosesItWhereFoldersCannotBeRenamed) { kill_many_saves(Lack::kFolderRenames); }

RANKS_TEST(Checkpoint, FoldersNeedNoSyncButFilesMustBeRenamed, 2) {
  Stamped job;
  pretend_file_system_lacks(Lack::kFolderSyncs);
  job.save(1, {});
  save_weights(job.model, scratch() / "folder");
  pretend_file_system_lacks(Lack::kRenames);
  EXPECT_ERROR(require_safe_saves(scratch() / "run"), "nothing can be saved safely", "run");
  EXPECT_ERROR(job.save(2, {}), "could not save");
  EXPECT_EQ(job.load(), 1);
}

TEST(Checkpoint, NothingIsWrittenOrListedAboveTheOutput) {
  fs::create_directories(scratch() / "closed/out");
  fs::permissions(scratch() / "closed/out", fs::perms::all);
  fs::permissions(scratch(), fs::perms::others_exec, fs::perm_options::add);
  fs::permissions(scratch() / "closed", fs::perms::owner_exec | fs::perms::others_exec);
  on_ranks(1, [] {
    const auto net = build(make_net);
    const StateDict expected = whole(net);
    // Permissions do not hold for root.
    constexpr uid_t kNobody = 65534;
    ASSERT_TRUE(::geteuid() != 0 || (::setegid(kNobody) == 0 && ::seteuid(kNobody) == 0));
    const fs::path out = scratch() / "closed/out";
    ASSERT_THROW(fs::directory_iterator(out.parent_path()), fs::filesystem_error);
    for (int round = 0; round < 2; ++round) {
      save_weights(net, out, "{}");
      save_checkpoint(net, out);
    }
    const auto loaded = make_net();
    load_weights(loaded, out / "model.safetensors");
    EXPECT_TRUE(same(whole(loaded), expected));
    std::ignore = ::seteuid(::getuid());
  });
  fs::permissions(scratch() / "closed", fs::perms::owner_all);
}

RANKS_TEST(Checkpoint, KeepLastSparesPermanentCheckpointsAndWhatTheUserMade, 1) {
  const fs::path folder = scratch() / "run";
  Engine engine(build(make_net), Config());
  engine.save_checkpoint(folder, {.tag = "best", .permanent = true});
  for (const char* tag : {"a", "b"}) engine.save_checkpoint(folder, {.tag = tag});
  fs::copy(folder / "a", folder / "copy");
  fs::create_directory_symlink("best", folder / "link");
  for (const char* name : {"run/a/notes.txt", "run/best/notes.txt", "run/latest.partial"})
    write(name, "mine");
  engine.save_checkpoint(folder, {.tag = "best", .permanent = true});
  for (const char* tag : {"c", "d"}) engine.save_checkpoint(folder, {.tag = tag, .keep_last = 2});
  EXPECT_THAT(list_checkpoints(folder),
              testing::UnorderedElementsAre(folder / "best", folder / "link", folder / "copy",
                                            folder / "c", folder / "d"));
  for (const char* name : {"a/notes.txt", "best/notes.txt", "latest.partial"})
    EXPECT_EQ(read_file(folder / name, 9), "mine");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder / "a"), {}), 1);

  fs::remove(folder / "latest");
  fs::create_directory_symlink("best", folder / "latest");
  EXPECT_ERROR(engine.save_checkpoint(folder), "latest", "link");
}

}  // namespace
}  // namespace zeroshard::test
