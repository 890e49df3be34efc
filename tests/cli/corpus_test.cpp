#include <fstream>

#include "base/json.h"
#include "support/program.h"

namespace zeroshard::test {
namespace {

void write_bytes_as_npy(const std::string& name, const std::string& values) {
  const std::string header =
      text("{'descr': '|u1', 'fortran_order': False, 'shape': (", values.size(), ",), }\n");
  write(name, std::string("\x93NUMPY\x01\x00", 8) + static_cast<char>(header.size()) + '\0' +
                  header + values);
}

std::map<int64_t, double> validation_losses(const std::string& run) {
  std::map<int64_t, double> found;
  std::ifstream in(scratch() / run / "metrics.jsonl");
  for (std::string line; std::getline(in, line);) {
    const json::object entry = json::parse(line).as_object();
    if (entry.contains("val_loss"))
      found[entry.at("step").as_int64()] = entry.at("val_loss").as_double();
  }
  return found;
}

TEST(Cli, TrainLearnsEveryFileButNotWhatIsMasked) {
  const std::string command = training("a.npy") + " --data b.npy --steps 30 -n 2 --mask one.npy";
  write_bytes_as_npy("a.npy", std::string(500, 'a'));
  write_bytes_as_npy("b.npy", std::string(500, 'b'));
  write_bytes_as_npy("one.npy", std::string(500, 1));
  write_bytes_as_npy("few.npy", std::string(1, 0) + '\1' + std::string(498, 0));
  write_bytes_as_npy("zero.npy", std::string(500, 0));
  succeeds(command + " --mask one.npy --val-data b.npy --out both");
  succeeds(command + " --mask few.npy --val-data b.npy --out masked");
  EXPECT_LT(validation_losses("both").at(30), 1);
  EXPECT_GT(validation_losses("masked").at(30), 4);
  expect_failure(command + " --out x", 1, {"1 masks for 2 files"});
  expect_failure(command + " --mask zero.npy --out x", 1, {"b.npy", "every token"});
  expect_failure(command + " --mask text.txt --out x", 1, {"text.txt is no mask for b.npy"});
}

TEST(Cli, TrainKeepsTheBestCheckpointAcrossAResume) {
  const std::string command =
      training() + " --val-data other.txt --eval-every 2 --keep-last 1 --resume --out run";
  write("other.txt", std::string(200, 'Z'));
  succeeds(command + " --steps 4");
  succeeds(command + " --steps 8 -n 3");
  const auto losses = validation_losses("run");
  ASSERT_EQ(losses.size(), 4);
  const auto best =
      std::ranges::min_element(losses, {}, [](const auto& entry) { return entry.second; });
  EXPECT_LT(best->first, 8);
  EXPECT_EQ(json::parse(stdout_of("inspect run --tag best --json")).at("training").at("steps"),
            best->first);
  EXPECT_EQ(json::parse(stdout_of("inspect run --json")).at("training").at("steps"), 8);
}

}  // namespace
}  // namespace zeroshard::test
