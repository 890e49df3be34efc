#include "comm/job.h"

#include <ATen/Context.h>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/asio/ip/host_name.hpp>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <torch/cuda.h>

#include "base/fail.h"
#include "base/notice.h"
#include "base/plain_tensors.h"
#include "comm/other_collectives.h"
#include "comm/run_within.h"
#include "comm/schedule.h"
#include "kernels/cuda.h"

namespace zeroshard {
namespace {

constexpr std::chrono::seconds kShutdownLimit(10);

std::optional<std::string> choice(const char* name, const std::vector<std::string>& allowed) {
  const auto value = variable(name);
  if (!value) return std::nullopt;
  std::string lower = boost::to_lower_copy(*value);
  if (std::ranges::find(allowed, lower) != allowed.end()) return lower;
  fail(name, " is '", *value, "'. Unset it, or set it to one of: ", listing(allowed), ".");
}

Environment environment_of(const Job::Existing* existing) {
  if (existing == nullptr) return Environment::read();
  return Environment::read_as(existing->rank, existing->size);
}

int gpu_count() { return cuda::built() ? static_cast<int>(torch::cuda::device_count()) : 0; }

/// Why this process can use no GPU, if the cause is the driver's age.
std::optional<std::string> outdated_driver() {
  if (!cuda::built()) return std::nullopt;
  const auto [driver, build] = cuda::library().versions();
  if (driver == 0 || driver / 1000 >= build / 1000) return std::nullopt;
  return text("PyTorch was built for CUDA ", build / 1000,
              ", but the NVIDIA driver supports only CUDA ", driver / 1000, ".", driver % 1000 / 10,
              ". Update the driver, or install PyTorch for CUDA ", driver / 1000,
              " and then zeroshard again");
}

at::Device choose_device(const Environment& environment) {
  const auto wanted = choice("ZEROSHARD_DEVICE", {"cpu", "cuda"});
  if (wanted == "cpu") return at::kCPU;
  if (gpu_count() == 0) {
    const auto outdated = outdated_driver();
    if (wanted) {
      fail("ZEROSHARD_DEVICE is cuda, but ",
           outdated.value_or(cuda::built() ? "no GPU is visible" : "this build has no CUDA"),
           ". Unset it to use the CPU.");
    }
    if (outdated && environment.local_rank == 0)
      print_notice("this job runs on the CPU. ", *outdated, ".");
    return at::kCPU;
  }
  const at::Device device(at::kCUDA,
                          static_cast<at::DeviceIndex>(environment.local_rank % gpu_count()));
  // Make this GPU the current device, so that `torch::kCUDA` in the user's code means the rank's
  // GPU.
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(device);
  return device;
}

// Returns true if no two members use the same GPU, which NCCL requires. The members decide through
// the store, because all of them must choose the same backend.
bool gpus_are_private(const Rendezvous& rendezvous, at::Device device) {
  const std::string gpu = text("gpu/", hash_bytes(cuda::library().uuid(device)));
  c10d::Store& store = *rendezvous.store;
  if (store.add(gpu, 1) > 1) store.set("shared", "");
  rendezvous.barrier("placed");
  const bool shared = store.check({"shared"});
  if (shared && rendezvous.environment.rank == 0) {
    print_notice("some ranks share a GPU, so their traffic goes through the host.");
  }
  return !shared;
}

BackendPtr connect_hosts(const Rendezvous& rendezvous) {
  const bool wants_gloo = choice("ZEROSHARD_BACKEND", {"gloo", "nccl"}) == "gloo";
  const BackendPtr shared = wants_gloo ? nullptr : connect_shared_memory(rendezvous);
  return shared ? shared : connect_gloo(rendezvous);
}

}  // namespace

Job& Job::instance(const Existing* existing) {
  static Job* const kJob = new Job(existing);
  return *kJob;
}

Job& Job::get() { return instance(nullptr); }

Job::Job(const Existing* existing)
    : environment_(environment_of(existing)), default_device_(choose_device(environment_)) {}

void Job::take_part_in(const Existing& existing) {
  Job& job = instance(&existing);
  const std::scoped_lock lock(job.mutex_);
  Environment& own = job.environment_;
  if (own.rehearses) return;
  if (own.rank != existing.rank || own.size != existing.size) {
    fail("this process is rank ", existing.rank, " of ", existing.size,
         " in torch.distributed, but zeroshard has already used it as rank ", own.rank, " of ",
         own.size, ". Call init_process_group before anything of zeroshard.");
  }
  if (job.store_ || job.existing_store_ || own.size == 1) return;
  job.existing_store_ = existing.store;
  // The existing job may have been given its address as an argument, and not in the environment.
  StorePtr innermost = existing.store;
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(innermost.get()))
    innermost = prefixed->getUnderlyingNonPrefixStore();
  if (const auto* server = dynamic_cast<const c10d::TCPStore*>(innermost.get())) {
    own.master_address = server->getHost();
    own.master_port = server->getPort();
  } else {
    own.master_address =
        existing.store->compareSet("zeroshard/host", "", boost::asio::ip::host_name());
    own.agreed_name = existing.store->compareSet("zeroshard/job", "", unique_name());
  }
}

int Job::ranks_on_host() const {
  if (environment_.rehearses) return 1;
  for (const char* name :
       {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"}) {
    const int64_t count = std::strtol(variable(name).value_or("").c_str(), nullptr, 10);
    if (count > 0 && count <= environment_.size) return static_cast<int>(count);
  }
  return environment_.size;
}

StorePtr Job::connect() const {
  return existing_store_ ? existing_store_->clone()
                         : connect_store(environment_, environment_.timeout);
}

void Job::join() {
  if (store_) return;
  if (environment_.rank == 0 && !environment_.launcher_hosts_store && !server_.store &&
      !existing_store_) {
    server_ = serve_store(environment_.master_address, environment_.master_port);
    environment_.master_port = server_.port;
  }
  const StorePtr store = connect();
  const std::string attempt = meet_ranks(*store, environment_);
  if (environment_.size > 1) {
    watchdog_ = std::make_unique<Watchdog>(
        c10::make_intrusive<c10d::PrefixStore>(attempt, connect()), environment_);
  }
  store_ = c10::make_intrusive<c10d::PrefixStore>(attempt, store);
  store_exchange_ = std::make_unique<StoreExchange>(store_, environment_, watchdog_.get());
}

void Job::leave(bool succeeded) {
  if (creator_.is_forked()) return;
  Schedule::get().exit(succeeded);
  if (watchdog_) watchdog_->leave();
  if (backends_.empty()) return;
  const std::vector<BackendPtr> backends = std::exchange(backends_, {});
  const auto ended = std::make_shared<std::promise<void>>();
  const auto shut_down = [backends, ended, device = default_device_] {
    const c10::DeviceGuard guard(device);
    for (const BackendPtr& backend : backends) backend->shutdown();
    ended->set_value();
  };
  // Abort the backends if the shutdown takes too long. A shutdown waits forever if this rank has
  // prefetched a parameter with an all-gather that a peer never joins.
  const auto abort_if_stuck = [backends, ended, device = default_device_] {
    if (ended->get_future().wait_for(kShutdownLimit) == std::future_status::ready) return;
    const c10::DeviceGuard guard(device);
    for (const BackendPtr& backend : backends) backend->abort();
  };
  run_within(2 * kShutdownLimit, {shut_down, abort_if_stuck});
}

BackendPtr Job::connect_nccl(const Rendezvous& rendezvous, at::Device device) {
  BackendPtr backend;
  const auto connect = [&] {
    // Give NCCL twice the timeout, so that the watchdog, whose message is more useful, times out
    // first.
    backend = cuda::library().connect_nccl(
        {rendezvous.store, rendezvous.rank, rendezvous.size(), device, 2 * environment_.timeout});
  };
  if (!watchdog_) {
    connect();
    return backend;
  }
  watchdog_->expect_nccl();
  const auto connecting = std::make_shared<CollectiveLog>("connecting", rendezvous.members);
  watchdog_->watch(connecting, [] {});
  watchdog_->guard(*connecting, text("connect NCCL among ranks ", listing(rendezvous.members)),
                   connect);
  return backend;
}

Group& Job::group(const std::vector<int>& members, at::Device device) {
  const std::scoped_lock lock(mutex_);
  const std::string name = text(device.type(), "/", hash_bytes(listing(members, members.size())));
  if (const auto found = groups_.find(name); found != groups_.end()) {
    if (found->second.device() == device) return found->second;
    fail("rank ", environment_.rank, " already works on ", found->second.device(),
         " and cannot also use ", device, ". Start one rank for each GPU.");
  }
  const auto backend = choice("ZEROSHARD_BACKEND", {"gloo", "nccl"});
  if (backend == "nccl" && default_device_.is_cpu()) {
    fail(
        "ZEROSHARD_BACKEND is nccl, but this rank is on the CPU. Unset it, or give the rank a "
        "GPU.");
  }
  const bool nccl_forced = backend == "nccl" && device.is_cuda();
  if (members.size() == 1 && !(nccl_forced && environment_.size == 1)) {
    return groups_.try_emplace(name, device).first->second;
  }
  if (environment_.rehearses) {
    connect_schedule(members);
    return rehearsed_group(name, members, device);
  }
  return new_group(name, members, device, [&](const Rendezvous& rendezvous) {
    if (nccl_forced || (!backend && device.is_cuda() && gpus_are_private(rendezvous, device))) {
      return connect_nccl(rendezvous, device);
    }
    return connect_hosts(rendezvous);
  });
}

int Job::index_in(const std::vector<int>& members) const {
  return static_cast<int>(std::ranges::find(members, environment_.rank) - members.begin());
}

Group& Job::new_group(const std::string& name, const std::vector<int>& members, at::Device device,
                      const std::function<BackendPtr(const Rendezvous&)>& connect) {
  const std::scoped_lock lock(mutex_);
  Group& group = connect_group(name, members, device, connect);
  connect_schedule(members);
  return group;
}

void Job::connect_schedule(const std::vector<int>& all) {
  constexpr const char* kName = "schedule";
  if (all.size() == 1 || std::ssize(all) < environment_.size || groups_.contains(kName)) return;
  if (environment_.rehearses) return Schedule::get().connect(rehearsed_group(kName, all, at::kCPU));
  Schedule::get().connect(connect_group(kName, all, at::kCPU, [](const Rendezvous& rendezvous) {
    // Some of its waits have no limit. The watchdog times the others.
    Environment patient = rendezvous.environment;
    patient.timeout = std::chrono::hours(24 * 7);
    return connect_hosts(
        {rendezvous.store, rendezvous.members, rendezvous.rank, patient, rendezvous.barrier});
  }));
  watch_other_collectives(*watchdog_, environment_.size);
}

Group& Job::rehearsed_group(const std::string& name, const std::vector<int>& members,
                            at::Device device) {
  const BackendPtr pretence =
      rehearsal_backend(index_in(members), static_cast<int>(members.size()), device);
  return groups_
      .try_emplace(name, device, pretence, std::make_shared<CollectiveLog>(name, members), nullptr)
      .first->second;
}

Group& Job::connect_group(const std::string& name, const std::vector<int>& members,
                          at::Device device,
                          const std::function<BackendPtr(const Rendezvous&)>& connect) {
  const PlainTensors plain;
  join();
  const auto barrier = [&](const std::string& step) {
    store_exchange_->barrier(members, text(name, "/", step),
                             text("connect to ranks ", listing(members)), /*interruptible=*/true);
  };
  // Wait for all members before connecting. This barrier's timeout error names the missing rank,
  // and the backends' errors do not.
  barrier("arrived");
  const BackendPtr backend = connect({c10::make_intrusive<c10d::PrefixStore>(name, store_), members,
                                      index_in(members), environment_, barrier});
  backends_.push_back(backend);
  // Register the exit handler after the backend's libraries have initialized. Handlers run in
  // reverse order, so this one then runs before those libraries shut down.
  ::on_exit([](int status, void*) { get().leave(status == 0); }, nullptr);
  return groups_
      .try_emplace(name, device, backend, std::make_shared<CollectiveLog>(name, members),
                   watchdog_.get())
      .first->second;
}

}  // namespace zeroshard
