#include "comm/store.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <system_error>
#include <thread>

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
    return c10::make_intrusive<c10d::TCPStore>(environment.master_address, options);
  } catch (const c10::Error& error) {
    fail("rank ", environment.rank, " cannot reach the job at ", environment.master_address, ":",
         environment.master_port, " (", error.what_without_backtrace(),
         "). Check that rank 0 has started, and MASTER_ADDR and MASTER_PORT.");
  }
}

// torchrun's store outlives restarts, and its count of them differs between hosts. So each rank
// draws a new ticket, and rank 0 answers it with a name that no earlier attempt has used.
std::string meet_ranks(c10d::Store& store, const Environment& environment) {
  const auto deadline = std::chrono::steady_clock::now() + environment.timeout;
  auto pause = std::chrono::milliseconds(1);
  const auto keep_waiting = [&](const std::function<std::vector<int>()>& missing) {
    if (std::chrono::steady_clock::now() > deadline) {
      fail("rank ", listing(missing()), " of ", environment.size, " never joined the job within ",
           environment.timeout.count() / 1000, " s, and rank ", environment.rank,
           " was waiting for it. Check that it started, or raise ZEROSHARD_TIMEOUT.");
    }
    std::this_thread::sleep_for(pause);
    pause = std::min(pause + pause, std::chrono::milliseconds(10 + environment.size));
  };
  const auto answer = [](int64_t ticket) { return text("zeroshard/answers/", ticket); };
  constexpr const char* kTickets = "zeroshard/tickets";

  const int64_t ticket = store.add(kTickets, 1);
  std::string name = text("zeroshard/", unique_name());
  if (environment.rank != 0) {
    while (!store.check({answer(ticket)})) keep_waiting([] { return std::vector{0}; });
    name = store.get_to_str(answer(ticket));
  }
  const auto key = [&](int rank) { return text(name, "/joined/", rank); };
  if (store.add(key(environment.rank), 1) != 1) {
    fail("two processes claim to be rank ", environment.rank, " of the job at ",
         environment.master_address, ":", environment.master_port,
         ". Give each its own RANK, and each job its own MASTER_PORT.");
  }
  int64_t answered = std::max<int64_t>(0, ticket - environment.size);
  for (int64_t joined = store.add(name, 1); joined < environment.size;
       joined = store.add(name, 0)) {
    if (environment.rank == 0) {
      for (const int64_t drawn = store.add(kTickets, 0); answered < drawn;) {
        store.set(answer(++answered), name);
      }
    }
    keep_waiting([&] {
      std::vector<int> missing;
      for (int rank = 0; rank < environment.size; ++rank) {
        if (!store.check({key(rank)})) missing.push_back(rank);
      }
      return missing;
    });
  }
  return name;
}

std::optional<std::string> address_facing(const std::string& peer) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(peer.c_str(), "9", &hints, &found) != 0) return std::nullopt;
  sockaddr_storage own{};
  auto* generic = reinterpret_cast<sockaddr*>(&own);
  socklen_t length = sizeof own;
  std::array<char, NI_MAXHOST> name{};
  // Connecting a datagram socket only picks a route, and sends nothing.
  const int socket = ::socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const bool routed =
      ::connect(socket, found->ai_addr, found->ai_addrlen) == 0 &&
      ::getsockname(socket, generic, &length) == 0 &&
      ::getnameinfo(generic, length, name.data(), name.size(), nullptr, 0, NI_NUMERICHOST) == 0;
  ::close(socket);
  ::freeaddrinfo(found);
  const std::string address = name.data();
  return routed && !is_loopback(address) && address != "::1" ? std::optional(address)
                                                             : std::nullopt;
}

}  // namespace zeroshard
