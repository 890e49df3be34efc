#include <csignal>
#include <set>

#include "base/failure_of.h"
#include "base/json.h"
#include "formats/hugging_face.h"
#include "support/common.h"
#include "support/faults.h"

namespace zeroshard::test {
namespace {

/// Exports a model in which every weight and the config hold `number`. An odd number gives several
/// files with an index, and an even one a single file.
void export_stamped(int number) {
  const auto model = bag([&](Bag& m) {
    for (const char* name : {"a", "b", "c"}) m.add(name, torch::full({5}, number * 1.0));
  });
  save_weights(model, scratch() / "out", text(R"({"stamp": )", number, "}"),
               {.max_file_bytes = number % 2 == 1 ? 20 : 1000});
}

/// The number of the model that a reader finds, or 0 if there is none. A mixture fails the test.
int stamp_found() {
  std::set<double> found;
  const auto failure = failure_of([&] {
    found.insert(read_relaxed_json(scratch() / "out/config.json").at("stamp").to_number<double>());
    const StoredTensors tensors = read_model_folder(scratch() / "out");
    EXPECT_EQ(tensors.size(), 3);
    for (const StoredTensor& stored : tensors) {
      float value = 0;
      stored.read({reinterpret_cast<char*>(&value), sizeof value}, 0);
      found.insert(value);
    }
  });
  if (failure) return 0;
  EXPECT_EQ(found.size(), 1);
  return static_cast<int>(*found.begin());
}

void expect_only_plain_files(int number) {
  int files = 0;
  for (const auto& entry : fs::directory_iterator(scratch() / "out")) {
    EXPECT_TRUE(entry.is_regular_file() && !entry.is_symlink()) << entry.path();
    ++files;
  }
  EXPECT_EQ(files, number % 2 == 1 ? 6 : 3);
  EXPECT_EQ(read_file(scratch() / "out/notes.txt", 9), "mine");
}

/// Kills the export of `next` over `first` at each of its calls, and returns what was found then.
std::set<int> outcomes_of_kills(int first, int next, Lack lack) {
  std::set<int> outcomes;
  write("out/notes.txt", "mine");
  for (int call = 1, code = -1; code != 0 && !testing::Test::HasFailure(); ++call) {
    code = run_ranks(1,
                     [&] {
                       pretend_file_system_lacks(lack);
                       if (call > 1) write("found", text(stamp_found()));
                       // This export also has to clear up after the last kill.
                       export_stamped(first);
                       expect_only_plain_files(first);
                       if (testing::Test::HasFailure()) return;
                       arm_fault(Fault::kKill, call);
                       export_stamped(next);
                       arm_fault(Fault::kKill, 0);
                     })[0]
               .code;
    EXPECT_TRUE(code == 0 || code == 128 + SIGKILL) << "call " << call;
    if (call > 1) outcomes.insert(std::stoi(read_file(scratch() / "found", 9)));
  }
  return outcomes;
}

TEST(Crash, AKilledExportLeavesTheOldModelOrTheNewOne) {
  EXPECT_EQ(outcomes_of_kills(1, 3, Lack::kFolderRenames), (std::set{1, 3}));
  if (full()) {
    EXPECT_EQ(outcomes_of_kills(2, 1, Lack::kFolderSyncs), (std::set{1, 2}));
    EXPECT_EQ(outcomes_of_kills(1, 2, Lack::kNothing), (std::set{1, 2}));
    EXPECT_EQ(outcomes_of_kills(2, 4, Lack::kNothing), (std::set{2, 4}));
  }
}

TEST(Crash, WithoutLinksAKilledExportNeverLeavesAMixture) {
  EXPECT_THAT(outcomes_of_kills(1, 3, Lack::kLinks), testing::IsSupersetOf({1, 3}));
}

RANKS_TEST(Export, SeveralIntoOneFolderTakeTurns, 3) {
  if (rank() == 0) write("out/notes.txt", "mine");
  for (int round = 0; round < 5; ++round) export_stamped(1 + rank());
  Mesh().any(false);
  EXPECT_GT(stamp_found(), 0);
  expect_only_plain_files(stamp_found());
}

RANKS_TEST(Crash, AnExportOnAFullDiskLeavesNothingBehind, 1) {
  write("out/notes.txt", "mine");
  std::string error = "none yet";
  for (int call = 1; !error.empty() && !testing::Test::HasFailure(); ++call) {
    export_stamped(2);
    arm_fault(Fault::kDiskFull, call);
    error = error_of([] { export_stamped(1); });
    arm_fault(Fault::kDiskFull, 0);
    ASSERT_TRUE(error.empty() || has_all(error, {"No space left"})) << error;
    const int found = stamp_found();
    EXPECT_TRUE(found == 1 || (found == 2 && !error.empty())) << call;
    expect_only_plain_files(found);
  }
}

}  // namespace
}  // namespace zeroshard::test
