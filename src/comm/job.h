#pragma once

#include <map>
#include <mutex>

#include "base/process.h"
#include "comm/backends.h"
#include "comm/group.h"
#include "comm/store_exchange.h"
#include "comm/watchdog.h"

namespace zeroshard {

/// This process's connection to the distributed job. It owns the store, the watchdog and the
/// groups. The singleton is never destroyed, so that models and engines with static lifetimes can
/// be destroyed in any order.
class Job {
 public:
  static Job& get();

  /// A job that the program has started by other means, such as torch.distributed.
  struct Existing {
    StorePtr store;
    int rank;
    int size;
  };
  /// Makes the ranks meet in the existing job's store, and take their numbers from that job. Throws
  /// if this process has already been used under another number. Does nothing after the ranks have
  /// met.
  static void take_part_in(const Existing& existing);

  const Environment& environment() const { return environment_; }
  /// Returns the rank's GPU, or the CPU if there is no GPU or ZEROSHARD_DEVICE asks for the CPU.
  at::Device default_device() const { return default_device_; }

  /// The number of ranks on this host, if the launcher has said, and otherwise that of the job.
  int ranks_on_host() const;

  /// Returns the group of the given job ranks, which must include this rank. The first call that
  /// needs a backend connects this process to the job, and waits for all ranks of the job to
  /// connect. The first call for each group is collective among that group's members.
  Group& group(const std::vector<int>& members, at::Device device);
  /// Like `group`, but always connects a new group, whose backend is created by `connect`. `name`
  /// must not be the name of an existing group.
  Group& new_group(const std::string& name, const std::vector<int>& members, at::Device device,
                   const std::function<BackendPtr(const Rendezvous&)>& connect);

  /// The job must have connected, as it has once a group of several ranks exists.
  StoreExchange& store_exchange() { return *store_exchange_; }

 private:
  explicit Job(const Existing* existing);
  /// The first call makes the job.
  static Job& instance(const Existing* existing);
  StorePtr connect() const;
  /// Connects to the job's store, waits for all ranks and starts the watchdog. Later calls do
  /// nothing.
  void join();
  /// Stops the watchdog and shuts down the backends. This runs when the process exits.
  void leave(bool succeeded);
  /// Collective the first time. Gives the Schedule its group, of which `all` are the members.
  void connect_schedule(const std::vector<int>& all);
  Group& connect_group(const std::string& name, const std::vector<int>& members, at::Device device,
                       const std::function<BackendPtr(const Rendezvous&)>& connect);
  Group& rehearsed_group(const std::string& name, const std::vector<int>& members,
                         at::Device device);
  BackendPtr connect_nccl(const Rendezvous& rendezvous, at::Device device);
  int index_in(const std::vector<int>& members) const;

  Creator creator_;
  Environment environment_;
  at::Device default_device_;
  std::recursive_mutex mutex_;
  StoreServer server_;
  StorePtr existing_store_;
  StorePtr store_;
  std::unique_ptr<Watchdog> watchdog_;
  std::unique_ptr<StoreExchange> store_exchange_;
  std::map<std::string, Group> groups_;
  std::vector<BackendPtr> backends_;
};

}  // namespace zeroshard
