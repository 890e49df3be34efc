#include "comm/store.h"

#include <fcntl.h>

#include <thread>

#include <boost/algorithm/string/predicate.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/udp.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/fail.h"
#include "comm/interrupt.h"

namespace zeroshard {
namespace {

namespace ip = boost::asio::ip;

/// Returns the address if `text` is localhost or a numeric loopback address. Other host names are
/// not resolved: a host's own name may resolve to a loopback address on that host, although other
/// hosts must reach the host by that name.
std::optional<ip::address> as_loopback(const std::string& text) {
  const std::locale& classic = std::locale::classic();
  if (boost::iequals(text, "localhost", classic)) return ip::address_v4::loopback();
  if (boost::iequals(text, "ip6-localhost", classic)) return ip::address_v6::loopback();
  boost::asio::io_context context;
  boost::system::error_code error;
  const auto found =
      ip::tcp::resolver(context).resolve(text, "", ip::tcp::resolver::numeric_host, error);
  if (error) return std::nullopt;
  ip::address address = found.begin()->endpoint().address();
  if (address.is_v6() && address.to_v6().is_v4_mapped())
    address = ip::make_address_v4(ip::v4_mapped, address.to_v6());
  return address.is_loopback() ? std::optional(address) : std::nullopt;
}

// Opens a listening socket on a loopback address, and returns its descriptor for TCPStore to use.
// By itself, TCPStore would listen on every interface, and it does not authenticate clients.
int bind_loopback(const ip::address& address, uint16_t& port) {
  try {
    boost::asio::io_context context;
    ip::tcp::acceptor socket(context, {address, port});
    ::fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
    port = socket.local_endpoint().port();
    return socket.release();
  } catch (const boost::system::system_error& error) {
    fail("cannot listen on ", address, ":", port, ": ", error.code().message(),
         ". Choose another MASTER_PORT.");
  }
}

}  // namespace

bool is_loopback(const std::string& address) { return as_loopback(address).has_value(); }

StoreServer serve_store(const std::string& address, uint16_t port) {
  c10d::TCPStoreOptions options;
  if (const auto loopback = as_loopback(address))
    options.masterListenFd = bind_loopback(*loopback, port);
  options.port = port;
  options.isServer = true;
  // If the program starts torch.distributed on the same port later, the two share this server.
  options.multiTenant = true;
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

// torchrun keeps its store when it restarts a job, so each attempt needs a new prefix for its keys.
// torchrun's restart count cannot be that prefix, because the count differs between hosts. Instead,
// each rank draws a ticket from a counter in the store, and rank 0 answers each ticket with a
// random name that it chose for this attempt.
std::string meet_ranks(c10d::Store& store, const Environment& environment) {
  const auto began = std::chrono::steady_clock::now();
  const auto deadline = began + environment.timeout;
  auto pause = std::chrono::milliseconds(1);
  const auto keep_waiting = [&](const std::function<std::vector<int>()>& missing) {
    if (Interrupt::ends_wait(began))
      fail("rank ", environment.rank, " was interrupted while it waited for rank ",
           listing(missing()), " to join.");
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
  try {
    boost::asio::io_context context;
    // Connecting a datagram socket only picks a route, and sends nothing.
    ip::udp::socket socket(context);
    socket.connect(
        *ip::udp::resolver(context).resolve(peer, "9", ip::udp::resolver::numeric_service).begin());
    const std::string address = socket.local_endpoint().address().to_string();
    return is_loopback(address) ? std::nullopt : std::optional(address);
  } catch (const boost::system::system_error&) {
    return std::nullopt;
  }
}

}  // namespace zeroshard
