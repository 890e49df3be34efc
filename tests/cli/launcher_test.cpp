#include <csignal>

#include "support/program.h"

namespace zeroshard::test {
namespace {

bool is_alive(const std::string& id_file) {
  std::error_code error;
  return fs::exists(text("/proc/", std::stoi(read_file(scratch() / id_file, 99)), "/cwd"), error);
}

TEST(Cli, LaunchLabelsOutputAndPassesArgumentsAsTheyAre) {
  const Ended ended =
      Running({"launch", "-n", "2", "sh", "-c",
               R"(echo "$RANK/$WORLD_SIZE $MASTER_ADDR $1"; printf half >&2)", "sh", "-n $(x); y"})
          .wait();
  EXPECT_EQ(ended.code, 0);
  EXPECT_TRUE(has_all(ended.output, {"[rank 0] 0/2 127.0.0.1 -n $(x); y\n",
                                     "[rank 1] 1/2 127.0.0.1 -n $(x); y\n", "[rank 1] half\n"}));
}

TEST(Cli, LaunchListensOnLoopbackOnly) {
  const char* listeners =
      R"(grep -h ":$(printf %04X "$MASTER_PORT") [0:]* 0A " /proc/net/tcp* | awk '{print $2}')";
  EXPECT_THAT(Running({"launch", "-n", "1", "sh", "-c", listeners}).wait().output,
              testing::MatchesRegex("(.rank 0. )?0100007F:[0-9A-F]+\n"));
}

TEST(Cli, LaunchOutlivesAHangupUnderNohup) {
  const auto usual = std::signal(SIGHUP, SIG_IGN);
  Running job({"launch", "-n", "1", "sh", "-c", "sleep 0.5; kill -HUP $PPID; sleep 0.5"});
  std::signal(SIGHUP, usual);
  EXPECT_EQ(job.wait().code, 0);
}

TEST(Cli, LaunchEndsEveryRankWhenOneFailsOrOnCtrlC) {
  for (const bool interrupts : {false, true}) {
    fs::remove(scratch() / "0");
    const std::string rank1 = interrupts ? "wait" : "while [ ! -s 0 ]; do sleep 0.1; done; exit 7";
    Running job({"launch", "-n", "2", "sh", "-c",
                 "trap '' TERM INT; sleep 999 & echo $! > $RANK; if [ $RANK = 1 ]; then " + rank1 +
                     "; fi; wait"});
    ASSERT_TRUE(eventually(
        [] { return fs::exists(scratch() / "0") && fs::file_size(scratch() / "0") > 0; }));
    if (interrupts) job.signal(SIGINT);
    const Ended ended = job.wait();
    EXPECT_EQ(ended.code, interrupts ? 128 + SIGINT : 7);
    EXPECT_EQ(has_all(ended.output, {"rank 1 exited with code 7"}), !interrupts);
    EXPECT_TRUE(eventually([] { return !is_alive("0") && !is_alive("1"); }));
  }
}

TEST(Cli, LaunchEndsWithItsRanksThoughADaemonKeepsTheirOutputOpen) {
  const Ended ended = Running({"launch", "-n", "1", "sh", "-c",
                               ("setsid sh -c 'echo $$ > daemon; exec sleep 200' & until [ -s "
                                "daemon ]; do sleep 0.1; done; seq 20000")})
                          .wait();
  EXPECT_EQ(ended.code, 0);
  EXPECT_TRUE(ended.output.ends_with("[rank 0] 20000\n"));
  EXPECT_TRUE(is_alive("daemon"));
  ::kill(std::stoi(read_file(scratch() / "daemon", 99)), SIGKILL);
}

TEST(Cli, AFirstCtrlCWaitsForRanksThatHandleItAndASecondEndsThem) {
  Running job({"launch", "-n", "1", "sh", "-c",
               "trap 'sleep 4; echo > saved' INT; echo $$ > id; while true; do sleep 0.1; done"});
  ASSERT_TRUE(eventually([] { return fs::exists(scratch() / "id"); }));
  job.signal(SIGINT);
  ASSERT_TRUE(eventually([] { return fs::exists(scratch() / "saved"); }));
  job.signal(SIGINT);
  EXPECT_EQ(job.wait().code, 128 + SIGINT);
  EXPECT_FALSE(is_alive("id"));
}

}  // namespace
}  // namespace zeroshard::test
