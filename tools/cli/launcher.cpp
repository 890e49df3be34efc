#include "launcher.h"

#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <list>

#include <boost/asio/io_context.hpp>
#include <boost/asio/readable_pipe.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/process/v2/environment.hpp>
#include <boost/process/v2/process.hpp>
#include <boost/process/v2/stdio.hpp>

#include "base/fail.h"
#include "comm/store.h"

namespace zeroshard::cli {
namespace {

namespace asio = boost::asio;
namespace process = boost::process::v2;
using boost::system::error_code;
using namespace std::chrono_literals;

/// Puts a rank in its own process group, so that a signal also reaches the rank's children. Also
/// asks the kernel to kill the rank if the launcher dies.
struct Supervised {
  template <typename... Ignored>
  error_code on_exec_setup(Ignored&&... /*unused*/) const {
    ::setpgid(0, 0);
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    return {};
  }
};

/// Copies a pipe to a stream, line by line and with a label.
class Relay {
 public:
  Relay(asio::io_context& context, std::ostream& out, std::string label)
      : pipe(context), out_(out), label_(std::move(label)) {}

  void start() {
    pipe.async_read_some(asio::buffer(chunk_), [this](error_code error, size_t count) {
      add(count);
      if (ending_) drain();
      error || ending_ ? flush() : start();
    });
  }

  /// Relays what is in the pipe now, and stops. A daemon that a rank has left behind may keep the
  /// pipe open for ever.
  void end() {
    ending_ = true;
    error_code ignored;
    std::ignore = pipe.cancel(ignored);
  }

  asio::readable_pipe pipe;

 private:
  static constexpr size_t kLongestLine = 1 << 20;

  void add(size_t count) {
    for (const char c : std::span(chunk_).first(count)) {
      line_ += c;
      if (c == '\n' || line_.size() >= kLongestLine) flush();
    }
  }

  void drain() {
    int waiting = 0;
    ::ioctl(pipe.native_handle(), FIONREAD, &waiting);
    for (error_code error; waiting > 0 && !error;) {
      const size_t count = pipe.read_some(asio::buffer(chunk_, waiting), error);
      waiting -= static_cast<int>(count);
      add(count);
    }
  }

  void flush() {
    if (!line_.empty()) out_ << label_ + line_ + (line_.back() == '\n' ? "" : "\n") << std::flush;
    line_.clear();
  }

  std::ostream& out_;
  std::string label_;
  std::string line_;
  std::array<char, 4096> chunk_{};
  bool ending_ = false;
};

std::vector<std::string> environment_for(int rank, int ranks, uint16_t port) {
  std::map<std::string, std::string> variables;
  for (const auto& entry : process::environment::current())
    variables[entry.key().string()] = entry.value().string();
  cpu_set_t cores;
  ::sched_getaffinity(0, sizeof cores, &cores);
  variables.emplace("OMP_NUM_THREADS", text(std::max(1, CPU_COUNT(&cores) / ranks)));
  variables["RANK"] = variables["LOCAL_RANK"] = text(rank);
  variables["WORLD_SIZE"] = variables["LOCAL_WORLD_SIZE"] = text(ranks);
  variables["MASTER_ADDR"] = "127.0.0.1";
  variables["MASTER_PORT"] = text(port);
  variables["TORCHELASTIC_USE_AGENT_STORE"] = "True";
  // A rank's output is a pipe, for which Python would otherwise hold back whole blocks.
  variables.emplace("PYTHONUNBUFFERED", "1");
  variables.emplace("NCCL_SOCKET_IFNAME", "lo");
  std::vector<std::string> list;
  list.reserve(variables.size());
  for (const auto& [name, value] : variables) list.push_back(text(name, "=", value));
  return list;
}

bool has_handler(const process::process& rank, int signal) {
  std::ifstream status(text("/proc/", rank.id(), "/status"));
  for (std::string line; std::getline(status, line);) {
    constexpr std::string_view kCaught = "SigCgt:";
    if (line.starts_with(kCaught))
      return (std::stoull(line.substr(kCaught.size()), nullptr, 16) >> (signal - 1) & 1) != 0;
  }
  return false;
}

class Supervisor {
 public:
  explicit Supervisor(const Launch& launch) {
    const std::string& name = launch.command.front();
    const process::filesystem::path program =
        name.find('/') == std::string::npos ? process::environment::find_executable(name).string()
                                            : name;
    if (::access(program.c_str(), X_OK) != 0 || process::filesystem::is_directory(program)) {
      fail("'", name, "' is not a program that can be run. Give its path, such as ./", name, ".");
    }
    const std::vector<std::string> arguments(launch.command.begin() + 1, launch.command.end());
    for (int rank = 0; rank < launch.ranks; ++rank) {
      // Boost keeps pointers into this vector.
      const std::vector<std::string> variables = environment_for(rank, launch.ranks, store_.port);
      process::process_environment environment(variables);
      if (rank == 0 && launch.rank0_owns_terminal) {
        ranks_.emplace_back(context_, program, arguments, environment,
                            process::process_stdio{.in = nullptr}, Supervised{});
      } else {
        Relay& out = relays_.emplace_back(context_, std::cout, text("[rank ", rank, "] "));
        Relay& err = relays_.emplace_back(context_, std::cerr, text("[rank ", rank, "] "));
        ranks_.emplace_back(context_, program, arguments, environment,
                            process::process_stdio{nullptr, out.pipe, err.pipe}, Supervised{});
        out.start();
        err.start();
      }
      ++running_;
      ranks_.back().async_wait([this, rank, child = &ranks_.back()](error_code, int) {
        ended(rank, child->native_exit_code());
      });
    }
    // Under nohup, a hangup stays ignored.
    struct sigaction inherited{};
    ::sigaction(SIGHUP, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) signals_.add(SIGHUP);
    await_signal();
  }

  int run() {
    context_.run();
    return result_ == 0 && interrupted_ ? 128 + SIGINT : result_;
  }

 private:
  void signal_all(int signal) {
    for (const process::process& rank : ranks_) ::kill(-rank.id(), signal);
  }

  void after(std::chrono::seconds delay, std::function<void()> action) {
    timer_.expires_after(delay);
    timer_.async_wait([action = std::move(action)](error_code error) {
      if (!error) action();
    });
  }

  void await_signal() {
    signals_.async_wait([this](error_code error, int signal) {
      if (error || running_ == 0) return;
      const bool insists = signal == SIGINT && std::exchange(interrupted_, true);
      // After SIGTERM, SIGUSR1, or a first Ctrl-C that they handle, the ranks save a last
      // checkpoint, which may take long, so the launcher sets no deadline. After any other signal,
      // the launcher kills the ranks that do not end in time.
      const auto handles = [](const process::process& rank) { return has_handler(rank, SIGINT); };
      const bool saves = signal == SIGTERM || signal == SIGUSR1 ||
                         (signal == SIGINT && !insists && std::ranges::all_of(ranks_, handles));
      signal_all(insists ? SIGKILL : signal);
      if (saves && signal == SIGINT)
        std::cerr << "zeroshard: waiting for the ranks to stop. Press Ctrl-C again to end them at "
                     "once.\n";
      if (!saves && result_ == 0) {
        result_ = 128 + signal;
        after(3s, [this] { signal_all(SIGKILL); });
      }
      await_signal();
    });
  }

  void ended(int rank, int status) {
    const int code = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    const bool obeyed = interrupted_ && code == 128 + SIGINT && !WIFSIGNALED(status);
    if (code != 0 && !obeyed && result_ == 0) {
      result_ = code;
      std::cerr << text("zeroshard: rank ", rank,
                        WIFSIGNALED(status)
                            ? text(" was killed by a signal (", ::strsignal(WTERMSIG(status)), ")")
                            : text(" exited with code ", code),
                        ", so the job ends.\n");
      // Wait before ending the other ranks, so that they can print their own errors.
      after(3s, [this] {
        signal_all(SIGTERM);
        after(3s, [this] { signal_all(SIGKILL); });
      });
    }
    if (--running_ > 0) return;
    signal_all(SIGKILL);
    signals_.cancel();
    timer_.cancel();
    for (Relay& relay : relays_) relay.end();
  }

  asio::io_context context_;
  asio::signal_set signals_{context_, SIGINT, SIGTERM, SIGUSR1};
  asio::steady_timer timer_{context_};
  StoreServer store_ = serve_store("127.0.0.1", 0);
  std::list<Relay> relays_;
  std::list<process::process> ranks_;
  int running_ = 0;
  int result_ = 0;
  bool interrupted_ = false;
};

}  // namespace

int launch(const Launch& launch) { return Supervisor(launch).run(); }

}  // namespace zeroshard::cli
