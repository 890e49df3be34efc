#include "stop_request.h"

#include <atomic>
#include <csignal>

#include "command.h"

namespace zeroshard::cli {
namespace {

std::atomic<int> received_signal = 0;

}  // namespace

void defer_stop_signals() {
  struct sigaction action{};
  action.sa_handler = [](int signal) { received_signal = signal; };
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGTERM, &action, nullptr);
  // Slurm's users ask for this signal ahead of a job's time limit.
  ::sigaction(SIGUSR1, &action, nullptr);
  // A shell makes a background job ignore Ctrl-C, which is meant for the job in the foreground.
  struct sigaction inherited{};
  ::sigaction(SIGINT, nullptr, &inherited);
  action.sa_flags |= static_cast<int>(SA_RESETHAND);
  if (inherited.sa_handler != SIG_IGN) ::sigaction(SIGINT, &action, nullptr);
}

int stop_request() { return received_signal; }

void throw_if_asked_to_stop() {
  if (stop_request() != 0) throw CLI::RuntimeError(128 + stop_request());
}

}  // namespace zeroshard::cli
