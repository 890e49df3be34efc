#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <ranges>
#include <thread>

#include "comm/job.h"
#include "comm/process_groups.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

Group& world() { return Mesh().impl().groups(device()).all; }

void expect_conformance(Group& group) {
  const int ranks = group.size();
  for (const auto dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf, torch::kDouble}) {
    for (const int64_t chunk : {1, 7, dtype == torch::kDouble ? 540'001 : 1001}) {
      const auto values = [&](int owner, int64_t count) {
        return ((torch::arange(count, device()) + owner) % 13).to(dtype);
      };
      const Tensor all = torch::empty({ranks * chunk}, values(0, 1).options());
      group.all_gather(all, values(rank(), chunk), "gather").wait();
      for (int owner = 0; owner < ranks; ++owner)
        EXPECT_TRUE(same(all.narrow(0, owner * chunk, chunk), values(owner, chunk)));

      const int64_t count = ranks * chunk - std::min<int64_t>(2, ranks * chunk - 1);
      Tensor sum = torch::zeros_like(all);
      for (int owner = 0; owner < ranks; ++owner) sum.narrow(0, 0, count) += values(owner, count);
      const Tensor own = torch::ones({chunk}, all.options());
      const Tensor reduced = values(rank(), count);
      const Tensor sent = values(rank(), count);
      // Several in flight, and awaited out of order.
      std::array pending{group.reduce_scatter(own, values(rank(), count), "scatter"),
                         group.all_reduce(reduced, "reduce"),
                         group.broadcast(sent, ranks - 1, "send")};
      for (Pending& one : pending | std::views::reverse) one.wait();
      EXPECT_TRUE(same(own, sum.narrow(0, rank() * chunk, chunk)));
      EXPECT_TRUE(same(reduced, sum.narrow(0, 0, count)));
      EXPECT_TRUE(same(sent, values(ranks - 1, count)));
    }
  }
  const auto messages = group.all_gather_object(std::string(rank() * 100, 'x'), "exchange");
  for (int owner = 0; owner < ranks; ++owner)
    EXPECT_EQ(messages[owner], std::string(owner * 100, 'x'));
}

RANKS_TEST(Comm, CollectivesConform, 1, 2, 3, 7) {
  expect_conformance(world());
  if (world_size() > 1 && !variable("ZEROSHARD_BACKEND") && device().is_cpu()) {
    EXPECT_EQ(world().backend_name(), "shared memory");
  }
}

RANKS_TEST(Comm, GlooConforms, 2, 3, 4) {
  ::setenv("ZEROSHARD_BACKEND", "gloo", 1);
  expect_conformance(world());
  EXPECT_EQ(world().backend_name(), "Gloo");
}

RANKS_TEST(Comm, TooLittleSharedMemoryFallsBackToGloo, 3) {
  ::unsetenv("ZEROSHARD_BACKEND");
  ::setenv("ZEROSHARD_DEVICE", "cpu", 1);
  const rlimit limit{1 << 20, 1 << 20};
  ::setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, SIG_IGN);
  EXPECT_EQ(Mesh().mean(torch::tensor(rank())).item<double>(), 1);
  EXPECT_EQ(world().backend_name(), "Gloo");
}

RANKS_TEST(Comm, ARankThatWaitsLeavesItsCoreToOthers, 3) {
  Mesh().any(true);
  const std::clock_t before = std::clock();
  if (rank() == 0) std::this_thread::sleep_for(std::chrono::seconds(2));
  Mesh().any(true);
  // Processor time, which a spinning wait would use all of.
  if (device().is_cpu()) {
    EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 4);
  }
}

RANKS_TEST(Comm, WithNoLauncherTheWorldIsOne, 1) {
  ::unsetenv("RANK");
  ::unsetenv("WORLD_SIZE");
  ::unsetenv("MASTER_ADDR");
  EXPECT_EQ(world_size(), 1);
  expect_twin(make_net, net_loss, config_of(3, kAdamW));
}

RANKS_TEST(Comm, RankZeroServesTheStoreWhenNoLauncherDoes, 3) {
  // Another loopback address, on which the harness's port is free.
  ::setenv("MASTER_ADDR", "127.0.0.2", 1);
  ::unsetenv("TORCHELASTIC_USE_AGENT_STORE");
  EXPECT_EQ(Mesh().mean(torch::tensor(rank())).item<double>(), 1);
}

RANKS_TEST(Comm, BadVariablesAreNamed, 1) {
  ::setenv("WORLD_SIZE", "2", 1);
  ::setenv("RANK", "2", 1);
  EXPECT_ERROR(rank(), "RANK", "0 to 1");
  ::setenv("RANK", "1", 1);
  ::unsetenv("MASTER_PORT");
  EXPECT_ERROR(rank(), "MASTER_PORT", "zeroshard launch");
}

/// Pairs calls by their order alone, as NCCL does. It also finishes each as late as it may, reads
/// inputs only then, and keeps outputs poisoned until then.
class LateBackend final : public c10d::Backend {
 public:
  explicit LateBackend(BackendPtr inner)
      : Backend(inner->getRank(), inner->getSize()), inner_(std::move(inner)) {}

  WorkPtr _allgather_base(Tensor& all, Tensor& own,
                          const c10d::AllgatherOptions& options) override {
    if (!all.is_alias_of(own)) poison(all);
    return defer([=, this]() mutable { return inner_->_allgather_base(all, own, options); });
  }
  WorkPtr _reduce_scatter_base(Tensor& own, Tensor& all,
                               const c10d::ReduceScatterOptions& options) override {
    poison(own);
    return defer([=, this]() mutable {
      WorkPtr work = inner_->_reduce_scatter_base(own, all, options);
      work->wait();
      poison(all);
      return work;
    });
  }
  WorkPtr allreduce(std::vector<Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    return defer([=, this]() mutable { return inner_->allreduce(tensors, options); });
  }
  WorkPtr broadcast(std::vector<Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    return defer([=, this]() mutable { return inner_->broadcast(tensors, options); });
  }
  void abort() override { inner_->abort(); }

 private:
  struct Late final : c10d::Work {
    explicit Late(std::function<void()> finish) : finish(std::move(finish)) {}
    bool wait(std::chrono::milliseconds /*timeout*/) override {
      finish();
      return true;
    }
    std::function<void()> finish;
  };

  static void poison(const Tensor& tensor) { tensor.view(torch::kByte).fill_(0xFF); }

  WorkPtr defer(std::function<WorkPtr()> start) {
    queue_.push_back(std::move(start));
    return c10::make_intrusive<Late>([this, ticket = finished_ + queue_.size()] {
      for (; finished_ < ticket; ++finished_, queue_.pop_front()) queue_.front()()->wait();
    });
  }

  BackendPtr inner_;
  std::deque<std::function<WorkPtr()>> queue_;
  size_t finished_ = 0;
};

Mesh late_mesh() {
  static auto* const kMesh = new Mesh::Impl;
  kMesh->members = Mesh().impl().members;
  kMesh->connection =
      &Job::get().new_group("late", kMesh->members, device(), [](const Rendezvous& rendezvous) {
        return c10::make_intrusive<LateBackend>(connect_gloo(rendezvous));
      });
  return Mesh({std::shared_ptr<void>(), kMesh});
}

RANKS_TEST(Comm, OverlapGivesTheSameBitsWhenCollectivesFinishLate, 3) {
  const Mesh late = late_mesh();
  const auto run = [](const Mesh& mesh, int stage, const std::string& keys) {
    const auto model = build(
        [] {
          return nn::Sequential(nn::Linear(5, 501), nn::Tanh(), nn::Linear(501, 501), nn::Tanh(),
                                nn::Linear(501, 501), nn::Linear(501, 3));
        },
        Config(), {.mesh = mesh});
    Engine engine(model, config_of(stage, kAdamW, keys));
    for (int step = 0; step < 4; ++step) {
      engine.backward(model.ptr()->forward(data({2, 5}, step + rank())).sin().mean());
      engine.step();
    }
    return engine.state_dict();
  };
  for (int stage = 0; stage <= 3; ++stage) {
    for (const std::string& offload : {std::string(), kOffload}) {
      const StateDict expected = run(late, stage, offload + R"("overlap_comm": false,)");
      EXPECT_TRUE(same(run(late, stage, offload), expected)) << stage;
      // On a GPU this is not the default stream.
      SideStream(device()).run([&] {
        EXPECT_TRUE(close(run(Mesh(), stage, offload), expected, device().is_cpu() ? 0 : 1e-4))
            << stage;
      });
    }
  }
}

RANKS_TEST(Comm, MixedHalvesAreCaughtBeforeTheUpdateWhereCallsPairByOrder, 2) {
  const auto model = build(
      [] {
        return bag([](Bag& m) { m.add("a", torch::ones({4})), m.add("b", torch::zeros({4})); });
      },
      Config(), {.mesh = late_mesh()});
  Engine engine(model, config_of(3, "", R"("stage3_prefetch_bucket_size": 0,)"));
  const StateDict before = engine.local_state_dict();
  const auto step = [&] {
    const Tensor first = (*model)[rank() == 0 ? "a" : "b"].sum();
    engine.backward(first + (*model)[rank() == 0 ? "b" : "a"].sum());
    engine.step();
  };
  EXPECT_ERROR(step(), "diverged", "gather a", "gather b");
  EXPECT_TRUE(same(engine.local_state_dict(), before));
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

}  // namespace
}  // namespace zeroshard::test
