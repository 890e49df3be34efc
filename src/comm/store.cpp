#include "comm/store.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <system_error>
#include <thread>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/fail.h"

namespace zeroshard {
namespace {

// TCPStore would listen on every interface, and its port is unauthenticated.
int bind_loopback(const std::string& address, uint16_t& port) {
  sockaddr_in where{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {}, .sin_zero = {}};
  if (::inet_pton(AF_INET, address.c_str(), &where.sin_addr) != 1) {
    where.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  }
  auto* generic = reinterpret_cast<sockaddr*>(&where);
  socklen_t length = sizeof where;
  const int reuse = 1;
  const int socket = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (socket < 0 || ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse) != 0 ||
      ::bind(socket, generic, length) != 0 || ::getsockname(socket, generic, &length) != 0) {
    const std::string reason = std::generic_category().message(errno);
    ::close(socket);
    fail("cannot listen on ", address, ":", port, ": ", reason, ". Choose another MASTER_PORT.");
  }
  port = ntohs(where.sin_port);
  return socket;
}

}  // namespace

bool is_loopback(const std::string& address) {
  return address == "localhost" || address.starts_with("127.");
}

StoreServer serve_store(const std::string& address, uint16_t port) {
  c10d::TCPStoreOptions options;
  if (is_loopback(address)) options.masterListenFd = bind_loopback(address, port);
  options.port = port;
  options.isServer = true;
  options.waitWorkers = false;
  const auto store = c10::make_intrusive<c10d::TCPStore>(address, options);
  return {store, store->getPort()};
}

StorePtr connect_store(const Environment& environment, std::chrono::milliseconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = environment.master_port;
  options.waitWorkers = false;
  options.timeout = timeout;
  try {
    // torchrun's store outlives restarts, and the keys of an earlier attempt would mislead Gloo.
    return c10::make_intrusive<c10d::PrefixStore>(
        text("zeroshard/", environment.restart),
        c10::make_intrusive<c10d::TCPStore>(environment.master_address, options));
  } catch (const c10::Error& error) {
    fail("rank ", environment.rank, " cannot reach the job at ", environment.master_address, ":",
         environment.master_port, " (", error.what_without_backtrace(),
         "). Check that rank 0 has started, and MASTER_ADDR and MASTER_PORT.");
  }
}

void await_ranks(c10d::Store& store, const Environment& environment) {
  const auto key = [](int rank) { return text("joined/", rank); };
  if (store.add(key(environment.rank), 1) != 1) {
    fail("two processes claim to be rank ", environment.rank, " of the job at ",
         environment.master_address, ":", environment.master_port,
         ". Give each its own RANK, and each job its own MASTER_PORT.");
  }
  const auto deadline = std::chrono::steady_clock::now() + environment.timeout;
  auto pause = std::chrono::milliseconds(1);
  for (int64_t joined = store.add("joined", 1); joined < environment.size;
       joined = store.add("joined", 0)) {
    if (std::chrono::steady_clock::now() > deadline) {
      std::vector<int> missing;
      for (int rank = 0; rank < environment.size; ++rank) {
        if (!store.check({key(rank)})) missing.push_back(rank);
      }
      fail("rank ", listing(missing), " of ", environment.size, " never joined the job within ",
           environment.timeout.count() / 1000,
           " s. Check that it started, or raise ZEROSHARD_TIMEOUT.");
    }
    std::this_thread::sleep_for(pause);
    pause = std::min(pause + pause, std::chrono::milliseconds(10 + environment.size));
  }
}

}  // namespace zeroshard
