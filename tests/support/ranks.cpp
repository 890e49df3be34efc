#include "support/ranks.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>
#include <thread>

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include "base/fail.h"
#include "base/file.h"
#include "base/remove_tree.h"
#include "comm/store.h"

namespace zeroshard::test {
namespace {

using namespace std::chrono_literals;

// The simulator checks every load and store of a kernel, which makes large tests several times
// slower.
const auto kTimeout = simulated() ? 720s : 240s;

pid_t fork_child(const std::function<void()>& work) {
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child < 0) fail("cannot fork");
  if (child > 0) return child;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    work();
  } catch (const std::exception& error) {
    std::cout << "Uncaught exception: " << error.what() << '\n';
    std::exit(2);
  }
  // Use std::exit, which runs the exit handlers, since every test also checks for a clean exit.
  std::exit(testing::Test::HasFailure() ? 1 : 0);
}

/// Serves the job's store from a separate process, as a launcher does.
struct StoreProcess {
  StoreProcess() {
    std::array<int, 2> pipe{};
    if (::pipe(pipe.data()) != 0) fail("cannot make a pipe");
    id = fork_child([&] {
      const StoreServer server = serve_store("127.0.0.1", 0);
      if (::write(pipe[1], &server.port, sizeof server.port) > 0) ::pause();
    });
    ::close(pipe[1]);
    if (::read(pipe[0], &port, sizeof port) != sizeof port) fail("the store did not start");
    ::close(pipe[0]);
  }
  StoreProcess(const StoreProcess&) = delete;
  StoreProcess& operator=(const StoreProcess&) = delete;
  ~StoreProcess() {
    ::kill(id, SIGKILL);
    ::waitpid(id, nullptr, 0);
  }

  pid_t id = 0;
  uint16_t port = 0;
};

fs::path log_of(int rank) { return scratch() / text("rank-", rank, ".log"); }

void become_rank(int rank, int size, uint16_t port) {
  const int log = ::open(log_of(rank).c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  ::dup2(log, STDOUT_FILENO);
  ::dup2(log, STDERR_FILENO);
  for (const auto& [name, value] :
       std::map<const char*, std::string>{{"RANK", text(rank)},
                                          {"WORLD_SIZE", text(size)},
                                          {"LOCAL_RANK", text(rank)},
                                          {"LOCAL_WORLD_SIZE", text(size)},
                                          {"MASTER_ADDR", "127.0.0.1"},
                                          {"MASTER_PORT", text(port)},
                                          {"TORCHELASTIC_USE_AGENT_STORE", "True"},
                                          {"ZEROSHARD_TIMEOUT", "90"},
                                          {"NCCL_SOCKET_IFNAME", "lo"}}) {
    ::setenv(name, value.c_str(), 1);
  }
  // NCCL lets ranks share a GPU only if it takes them for different hosts.
  if (variable("ZEROSHARD_TEST_SHARE_GPU")) ::setenv("NCCL_HOSTID", text("host-", rank).c_str(), 1);
  at::set_num_threads(1);
  at::globalContext().setAllowTF32CuDNN(false);
}

fs::path& scratch_path() {
  static fs::path path;
  return path;
}

class ScratchCleaner : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    if (!scratch_path().empty()) remove_tree(std::exchange(scratch_path(), {}));
  }
};

}  // namespace

fs::path scratch() {
  if (scratch_path().empty()) {
    // The space and the accent are there to catch code that mishandles paths.
    std::string pattern = fs::temp_directory_path() / "zeroshard tést XXXXXX";
    if (::mkdtemp(pattern.data()) == nullptr) fail("cannot create ", pattern);
    scratch_path() = pattern;
  }
  return scratch_path();
}

bool simulated() { return variable("ZEROSHARD_SIMULATOR_GPUS").has_value(); }

void diverges_on_purpose() { ::unsetenv("ZEROSHARD_SIMULATOR_LOG"); }

bool full() { return variable("ZEROSHARD_TEST_FULL").has_value(); }

std::vector<Ended> run_ranks(int size, const std::function<void()>& body) {
  if (std::distance(fs::directory_iterator("/proc/self/task"), {}) > 1) {
    fail("an earlier test started threads outside a rank, so this process cannot fork safely");
  }
  scratch();
  const StoreProcess store;
  std::vector<pid_t> children(size);
  for (int rank = 0; rank < size; ++rank) {
    children[rank] = fork_child([&] {
      become_rank(rank, size, store.port);
      body();
    });
  }
  const auto deadline = std::chrono::steady_clock::now() + kTimeout;
  std::vector<Ended> ended;
  for (int rank = 0; rank < size; ++rank) {
    int status = 0;
    while (::waitpid(children[rank], &status, WNOHANG) == 0) {
      if (std::chrono::steady_clock::now() > deadline) {
        ADD_FAILURE() << "rank " << rank << " of " << size << " timed out";
        ::kill(children[rank], SIGKILL);
        std::this_thread::sleep_for(1s);
      }
      std::this_thread::sleep_for(2ms);
    }
    ended.push_back({WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status),
                     read_file(log_of(rank), 1 << 30)});
  }
  return ended;
}

std::string on_ranks(int size, const std::function<void()>& body) {
  if (testing::Test::HasFailure()) return "";
  const auto ended = run_ranks(size, body);
  for (int rank = 0; rank < size; ++rank) {
    if (ended[rank].code == 0) continue;
    ADD_FAILURE() << "rank " << rank << " of " << size << " ended with " << ended[rank].code
                  << ":\n"
                  << ended[rank].output.substr(0, 8000);
  }
  return ended.front().output;
}

std::vector<std::vector<int>> combinations(const std::vector<int>& sizes) {
  std::vector<std::vector<int>> all(1);
  for (const int size : sizes) {
    for (const auto& row : std::exchange(all, {})) {
      for (int value = 0; value < size; ++value) all.emplace_back(row).push_back(value);
    }
  }
  if (full()) return all;

  std::set<std::array<size_t, 4>> met;
  const auto new_pairs = [&](const std::vector<int>& row) {
    std::vector<std::array<size_t, 4>> pairs;
    for (size_t a = 0; a < row.size(); ++a) {
      for (size_t b = 0; b < a; ++b)
        pairs.push_back({a, static_cast<size_t>(row[a]), b, static_cast<size_t>(row[b])});
    }
    std::erase_if(pairs, [&](const auto& pair) { return met.contains(pair); });
    return pairs;
  };
  std::vector<std::vector<int>> chosen;
  while (true) {
    const auto best =
        std::ranges::max_element(all, {}, [&](const auto& row) { return new_pairs(row).size(); });
    const auto pairs = new_pairs(*best);
    if (pairs.empty()) return chosen;
    met.insert(pairs.begin(), pairs.end());
    chosen.push_back(*best);
  }
}

}  // namespace zeroshard::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new zeroshard::test::ScratchCleaner);
  return RUN_ALL_TESTS();
}
