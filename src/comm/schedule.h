#pragma once

#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "base/process.h"
#include "comm/route_book.h"
#include "comm/task.h"

namespace zeroshard {

/// Puts the tasks that the ranks ask for into one order, so that the ranks may do different work.
///
/// A rank that needs the others joins an *exchange*: one small collective between the hosts, in
/// which every rank says what it is waiting for, and the most urgent request wins. That may begin a
/// *pass*. All ranks then run the pass's Route, which they have learned from earlier passes, with
/// no further message. A rank that skips a task of the route runs it all the same, for the others.
/// A task that is not ahead on the route takes an exchange of its own, after the rest of the route.
///
/// Every other collective begins with a *meeting*: exchanges until all ranks have come to that
/// call. A rank that has come early so keeps serving those that are still in a pass.
class Schedule {
 public:
  class Backward;

  /// There is one for the job, and it is never destroyed.
  static Schedule& get();

  /// `hosts` is a group of all ranks on the CPU, for the exchanges alone. Until it is given, every
  /// call below returns at once.
  void connect(Group& hosts) { hosts_ = &hosts; }
  const Group* hosts() const { return hosts_; }
  /// Held while a task runs.
  std::recursive_mutex& mutex() { return mutex_; }
  /// The number of the latest pass.
  int64_t pass() const { return passes_; }

  /// Serves the ranks that are still in a forward pass, until none is.
  void rest(const std::string& label);
  /// Call this before a collective of another library over all ranks. Serves until every rank has
  /// come to such a call or to a meeting, and returns true in the first case.
  bool meet_elsewhere(const std::string& label, std::chrono::milliseconds patience);
  /// For a call that all ranks usually make, but that one may make alone. Serves until no rank is
  /// in a pass, and returns whether all have then come with this label. If not, the others wait on.
  bool offer(const std::string& label);
  /// Like `offer`, from inside a pass. Unless it `waits` for them too, it returns before any other
  /// rank may begin a backward pass, write to a weight or drop a model.
  bool offer_in_pass(const std::string& label, bool waits);
  /// Call this as the process ends. If it has `succeeded`, serves until the others end too. Later
  /// destructors never wait.
  void exit(bool succeeded);

 private:
  friend class Task;
  friend class Together;

  /// What a rank is waiting for, from the least urgent to the most. Forward comes before backward,
  /// since a rank that is still in forward may have yet to call `zero_grad`.
  enum class Wish : uint8_t {
    kExit,
    kMeet,
    kMeetElsewhere,
    kOffer,
    kAfterWrites,
    kWrite,
    kBackward,
    kLeave,
    kRest,
    kOfferInForward,
    kForward,
    kTask
  };
  struct Request {
    Wish wish;
    PassKind kind;  // Its `first` is the task that is wanted.
    bool update_follows = false;
    bool vote = false;
    std::optional<std::chrono::milliseconds> patience;  // In place of the job's timeout.
  };
  struct Outcome {
    Request winner;
    bool any_vote;
    bool any_meets;
    bool have_one_label;
    std::optional<int> exited_rank;
  };
  struct Pass {
    PassKind kind;
    bool update_follows = false;
    Route* route = nullptr;
    size_t next = 0;  // The position on the route of the first task that has not run.
    /// The `Backward::number` in which this rank asks for the pass's tasks, or 0 for forward. Empty
    /// if the rank only serves.
    std::optional<int64_t> joined_in;
    std::vector<TaskId> trace;
    std::unordered_set<TaskId> traced;
    bool has_strayed = false;
  };

  Schedule() = default;
  bool is_active() const { return hosts_ != nullptr && !creator_.is_forked(); }

  void add(Task& task);
  void remove(const Task& task);
  /// If the task has run since the last meeting, serves until no rank is in a forward pass.
  void leave(const Task& task);
  void run(Task& task, bool update_follows);
  void run_between_passes(Task& task);
  /// Returns whether any rank has voted.
  bool meet(const std::string& label, bool vote);

  /// Runs the route up to and including `wanted`. Returns false if it has ended without that task.
  bool follow_route(std::optional<TaskId> wanted = std::nullopt);
  void run_task(TaskId id, bool is_wanted);
  /// Joins exchanges until no request is more urgent than `own`.
  Outcome wait(const Request& own, const std::string& label);
  /// One exchange, which runs a task, or else ends the present pass and may begin another.
  Outcome exchange(const Request& own, const std::string& label);
  [[noreturn]] void fail_as_diverged(const std::string& label);

  Creator creator_;
  Group* hosts_ = nullptr;
  std::recursive_mutex mutex_;
  std::unordered_map<TaskId, Task*> tasks_;
  RouteBook routes_;
  std::optional<Pass> pass_;
  int64_t passes_ = 0;
  int64_t meetings_ = 0;
  bool has_lost_task_ = false;  // Whether a task that may be on a route has been destroyed.
  bool has_exited_ = false;
};

/// While it lives, the tasks that this thread asks for belong to one backward pass.
class Schedule::Backward {
 public:
  /// `variant` tells apart the passes that run different tasks.
  Backward(uint64_t variant, bool update_follows);
  Backward(const Backward&) = delete;
  Backward& operator=(const Backward&) = delete;
  ~Backward();

  static const Backward* current();
  bool update_follows() const { return update_follows_; }

 private:
  friend class Schedule;

  int64_t number_;
  uint64_t variant_;
  bool update_follows_;
  const Backward* outer_;
};

/// While it lives, all ranks are known to be in the same call, so this thread's collectives need no
/// meeting, and its tasks no exchange. Without one, a collective over the whole job meets by
/// itself.
class Together {
 public:
  /// Collective over `ranks`, unless one is open already. `label` names the call.
  Together(const Group& ranks, const std::string& label, bool vote = false);
  /// For ranks that keep in step by other means, as those of a tensor-parallel group do.
  Together();
  Together(const Together&) = delete;
  Together& operator=(const Together&) = delete;
  ~Together();

  static bool is_open();
  /// Whether any rank has given a `vote`.
  bool any() const { return any_; }

 private:
  bool was_open_;
  bool any_ = false;
};

}  // namespace zeroshard
