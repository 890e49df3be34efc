#include "comm/store.h"

#include <fstream>
#include <iomanip>

#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Comm, RankZeroServesTheStoreWhenNoLauncherDoes, 3) {
  // The test harness's store holds the port on 127.0.0.1, so use another loopback address.
  ::setenv("MASTER_ADDR", "127.0.0.2", 1);
  ::unsetenv("TORCHELASTIC_USE_AGENT_STORE");
  EXPECT_EQ(Mesh().mean(torch::tensor(rank())).item<double>(), 1);
}

RANKS_TEST(Comm, AStoreOnAnyLoopbackAddressListensThereAlone, 1) {
  const auto listeners = [](uint16_t port) {
    std::vector<std::string> addresses;
    const std::string suffix =
        text(":", std::hex, std::uppercase, std::setfill('0'), std::setw(4), port);
    for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
      std::ifstream rows(table);
      for (std::string number, own, peer, state, rest;
           rows >> number >> own >> peer >> state && std::getline(rows, rest);) {
        if (state == "0A" && own.ends_with(suffix))
          addresses.push_back(own.substr(0, own.find(':')));
      }
    }
    return addresses;
  };
  for (const char* address : {"127.0.0.1", "127.1", "LocalHost", "::ffff:127.0.0.1"})
    EXPECT_THAT(listeners(serve_store(address, 0).port), testing::ElementsAre("0100007F"))
        << address;
  const std::string error = error_of([&] {
    EXPECT_THAT(listeners(serve_store("::1", 0).port),
                testing::ElementsAre("00000000000000000000000001000000"));
  });
  // A host with no IPv6 must refuse the address.
  EXPECT_THAT(error, testing::AnyOf("", testing::HasSubstr("cannot listen on ::1")));
  for (const char* address : {"127.example.com", "10.0.0.1", "::", "::ffff:10.0.0.1", ""})
    EXPECT_FALSE(is_loopback(address)) << address;
}

RANKS_TEST(Failure, ARankThatNeverJoinsIsNamed, 3) {
  ::setenv("ZEROSHARD_TIMEOUT", "3", 1);
  if (rank() != 1) {
    EXPECT_ERROR(ZeroInit{}, "rank 1 of 3 never joined");
  }
}

}  // namespace
}  // namespace zeroshard::test
