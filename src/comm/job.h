#pragma once

#include <map>
#include <mutex>

#include "comm/backends.h"
#include "comm/group.h"
#include "comm/watchdog.h"

namespace zeroshard {

/// This process's membership of the launcher's job. It is never destroyed, so that models and
/// engines with static lifetimes can die in any order.
class Job {
 public:
  static Job& get();

  const Environment& environment() const { return environment_; }
  /// The rank's GPU if there is one, unless ZEROSHARD_DEVICE says otherwise.
  at::Device default_device() const { return default_device_; }

  /// The group of these job ranks, which include this one. The first call for any group joins the
  /// job, and the first for each group is collective among its members.
  Group& group(const std::vector<int>& members, at::Device device);
  /// Like `group`, but always a new one, whose backend `connect` makes.
  Group& new_group(const std::string& name, const std::vector<int>& members, at::Device device,
                   const std::function<BackendPtr(const Rendezvous&)>& connect);

  /// Like Group::exchange, but through the store, so that any thread may call it. `key` is unique.
  std::vector<std::string> all_gather_through_store(const std::vector<int>& members,
                                                    const std::string& key,
                                                    const std::string& message);

 private:
  Job();
  void join();
  void leave();
  BackendPtr connect_nccl(const Rendezvous& rendezvous, at::Device device);
  int index_in(const std::vector<int>& members) const;
  /// Leaves `message` under `key`, and waits until all members have.
  void await_members(const std::vector<int>& members, const std::string& key,
                     const std::string& message, const std::string& what);

  Environment environment_;
  at::Device default_device_;
  std::recursive_mutex mutex_;
  StoreServer server_;
  StorePtr store_;
  std::unique_ptr<Watchdog> watchdog_;
  std::map<std::string, Group> groups_;
  std::vector<BackendPtr> backends_;
};

}  // namespace zeroshard
