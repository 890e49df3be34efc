#include "comm/schedule.h"

#include <ATen/core/grad_mode.h>

#include "base/fail.h"
#include "base/hash.h"

namespace zeroshard {
namespace {

thread_local const Schedule::Backward* current_backward = nullptr;
thread_local bool is_together = false;

// A rank that waits to end has lost nothing by waiting, however long the others work.
constexpr std::chrono::milliseconds kNoLimit = std::chrono::hours(24 * 365);
constexpr int64_t kVariants = 1 << 16;

/// The numbers of an exchange. Every rank learns the maximum of each.
enum Field : uint8_t {
  kRequest,
  kLongestTrace,
  kStrayingRank,
  kLostTask,
  kExitedRank,
  kVote,
  // A meeting's label, as a positive hash and as its complement. The two maxima are complements
  // only if all labels are equal.
  kLabelHash,
  kLabelComplement,
  kFields
};

}  // namespace

Schedule& Schedule::get() {
  static auto* const kSchedule = new Schedule;
  return *kSchedule;
}

void Schedule::add(Task& task) {
  const std::scoped_lock lock(mutex_);
  tasks_[task.id_] = &task;
}

void Schedule::remove(const Task& task) {
  // Another thread may have held the mutex when the process forked.
  if (creator_.is_forked()) return;
  const std::scoped_lock lock(mutex_);
  leave(task);
  has_lost_task_ = has_lost_task_ || task.last_run_ >= 0;
  if (const auto found = tasks_.find(task.id_); found != tasks_.end() && found->second == &task)
    tasks_.erase(found);
}

void Schedule::leave(const Task& task) {
  if (task.last_run_ < 0 || !is_active() || has_exited_ || is_together ||
      std::uncaught_exceptions() > 0)
    return;
  const std::scoped_lock lock(mutex_);
  // Destructors call this. If the job has failed, the next collective says so.
  std::ignore = failure_of([&] {
    if (pass_ &&
        std::ranges::count(std::span(pass_->route->tasks()).subspan(pass_->next), task.id_) > 0)
      follow_route();
    if (task.last_run_ != meetings_) return;
    // A rank that is writing to weights votes, since it will need them again.
    if (wait({.wish = Wish::kLeave, .patience = kNoLimit}, "drop a model").any_vote)
      wait({.wish = Wish::kAfterWrites, .patience = kNoLimit}, "drop a model");
  });
  if (task.last_run_ == meetings_) ++meetings_;
}

void Schedule::run(Task& task, bool update_follows) {
  const std::scoped_lock lock(mutex_);
  const Backward* backward = current_backward;
  const int64_t number = backward != nullptr ? backward->number_ : 0;
  Request own{
      .kind = {.is_backward = backward != nullptr,
               .variant = backward != nullptr ? static_cast<int64_t>(backward->variant_ % kVariants)
                                              : int64_t{at::GradMode::is_enabled()},
               .first = task.id_},
      .update_follows = backward != nullptr ? backward->update_follows_ : update_follows};
  while (true) {
    bool has_joined = pass_ && pass_->joined_in == number;
    if (has_joined && follow_route(task.id_)) break;
    // Forward has no visible end. Coming back to a weight is taken for the start of another pass.
    if (has_joined && backward == nullptr && pass_->traced.contains(task.id_)) {
      has_joined = false;
      own.kind.repeats = true;
    }
    own.wish = has_joined ? Wish::kTask : backward != nullptr ? Wish::kBackward : Wish::kForward;
    const Request winner = exchange(own, task.label_()).winner;
    if (has_joined && winner.kind.first == task.id_) break;
    if (!has_joined && winner.wish == own.wish) pass_->joined_in = number;
  }
  pass_->trace.push_back(task.id_);
  if (backward == nullptr) pass_->traced.insert(task.id_);
}

void Schedule::run_between_passes(Task& task) {
  const std::scoped_lock lock(mutex_);
  const Request own{.wish = Wish::kWrite, .kind = {.first = task.id_}, .vote = true};
  while (wait(own, task.label_()).winner.kind.first != task.id_) {
  }
}

bool Schedule::follow_route(std::optional<TaskId> wanted) {
  while (pass_ && pass_->next < pass_->route->tasks().size()) {
    const size_t position = pass_->next++;
    const TaskId id = pass_->route->tasks()[position];
    run_task(id, id == wanted);
    if (id != wanted) continue;
    pass_->route->note_wanted(position);
    return true;
  }
  return false;
}

void Schedule::run_task(TaskId id, bool is_wanted) {
  const auto found = tasks_.find(id);
  if (found == tasks_.end()) {
    hosts_->fail_job(
        text("another rank uses a model that rank ", hosts_->rank(),
             " has not built, or has dropped. Build it on every rank, and keep it until "
             "all ranks have come to a collective call, such as mesh.any."));
  }
  const Together together;
  found->second->last_run_ = meetings_;
  found->second->work_(
      pass_ ? TaskContext{is_wanted, pass_->kind.is_backward, pass_->update_follows, passes_}
            : TaskContext{is_wanted});
}

Schedule::Outcome Schedule::exchange(const Request& own, const std::string& label) {
  follow_route();
  const bool asks_for_task = own.wish == Wish::kTask;
  if (pass_ && !asks_for_task) pass_->joined_in.reset();
  if (asks_for_task) pass_->has_strayed = true;

  std::array<int64_t, kFields> message{};
  message[kRequest] = static_cast<int64_t>(own.wish) << 58 |
                      urgency(own.kind.first, own.kind.is_backward) << 18 | own.kind.variant << 2 |
                      int64_t{own.kind.repeats} << 1 | int64_t{own.update_follows};
  message[kLongestTrace] = pass_ ? std::ssize(pass_->trace) : 0;
  message[kStrayingRank] = vote_if(pass_ && pass_->has_strayed, *hosts_);
  message[kLostTask] = has_lost_task_ ? 1 : 0;
  message[kExitedRank] = vote_if(own.wish == Wish::kExit, *hosts_);
  message[kVote] = own.vote ? 1 : 0;
  if (own.wish == Wish::kMeet || own.wish == Wish::kOffer || own.wish == Wish::kOfferInForward)
    message[kLabelHash] = static_cast<int64_t>(hash_bytes(label) >> 2 | 1);
  message[kLabelComplement] = INT64_MAX - message[kLabelHash];
  hosts_->all_max(message, label, own.patience);

  const int64_t bits = message[kRequest];
  Request winner{.wish = static_cast<Wish>(bits >> 58), .update_follows = (bits & 1) != 0};
  const bool is_backward =
      winner.wish == Wish::kTask ? pass_->kind.is_backward : winner.wish == Wish::kBackward;
  winner.kind = {is_backward, (bits & 2) != 0, bits >> 2 & (kVariants - 1),
                 urgency(bits >> 18 & kLastTaskId, is_backward)};
  const Outcome outcome{winner, message[kVote] != 0, message[kLabelHash] != 0,
                        message[kLabelHash] == INT64_MAX - message[kLabelComplement],
                        first_voter(message[kExitedRank], *hosts_)};
  if (winner.wish == Wish::kTask) {
    run_task(winner.kind.first, asks_for_task && winner.kind.first == own.kind.first);
    return outcome;
  }

  const std::optional<Pass> ended = std::exchange(pass_, std::nullopt);
  has_lost_task_ = false;
  if (message[kLostTask] != 0) {
    routes_.clear();
  } else if (ended) {
    routes_.learn({message[kLongestTrace], first_voter(message[kStrayingRank], *hosts_)},
                  ended->trace, *hosts_);
  }
  if (winner.wish == Wish::kForward || winner.wish == Wish::kBackward) {
    pass_ = {winner.kind, winner.update_follows, &routes_.begin(winner.kind)};
    ++passes_;
  } else if (winner.wish == Wish::kWrite) {
    run_task(winner.kind.first, own.wish == Wish::kWrite && winner.kind.first == own.kind.first);
  } else if (winner.wish == Wish::kMeet && !outcome.exited_rank && !outcome.have_one_label) {
    fail_as_diverged(label);
  }
  return outcome;
}

void Schedule::fail_as_diverged(const std::string& label) {
  const Together together;
  const std::vector<std::string> labels = hosts_->all_gather_object(label, "compare the calls");
  const auto other =
      std::ranges::find_if(labels, [&](const auto& each) { return each != labels[0]; });
  hosts_->fail_job(text("the ranks diverged: rank 0 began \"", labels[0], "\" while rank ",
                        other - labels.begin(), " began \"", *other,
                        "\". Ranks may run a model differently, but must make all other collective "
                        "calls in the same order."));
}

Schedule::Outcome Schedule::wait(const Request& own, const std::string& label) {
  while (true) {
    const Outcome outcome = exchange(own, label);
    // A collective of the whole job cannot end without a rank that exits.
    const bool is_futile = outcome.exited_rank && outcome.winner.wish <= Wish::kMeetElsewhere;
    if (is_futile && own.wish != Wish::kExit) {
      hosts_->fail_job(text("rank ", *outcome.exited_rank, " exited, but rank ", hosts_->rank(),
                            " needs it for \"", label, "\". Look in the output of rank ",
                            *outcome.exited_rank,
                            " for an error, and check that every rank makes this call."));
    }
    if (is_futile || outcome.winner.wish == own.wish) return outcome;
  }
}

bool Schedule::meet(const std::string& label, bool vote) {
  const std::scoped_lock lock(mutex_);
  const bool any = wait({.wish = Wish::kMeet, .vote = vote}, label).any_vote;
  ++meetings_;
  return any;
}

void Schedule::rest(const std::string& label) {
  if (!is_active() || is_together) return;
  const std::scoped_lock lock(mutex_);
  wait({.wish = Wish::kRest}, label);
}

bool Schedule::meet_elsewhere(const std::string& label, std::chrono::milliseconds patience) {
  if (!is_active() || is_together || has_exited_) return false;
  const std::scoped_lock lock(mutex_);
  const bool all_came =
      !wait({.wish = Wish::kMeetElsewhere, .patience = patience}, label).any_meets;
  if (all_came) ++meetings_;
  return all_came;
}

bool Schedule::offer(const std::string& label) {
  if (!is_active() || is_together) return true;
  const std::scoped_lock lock(mutex_);
  const bool all_came = wait({.wish = Wish::kOffer}, label).have_one_label;
  if (all_came) ++meetings_;
  return all_came;
}

bool Schedule::offer_in_pass(const std::string& label, bool waits) {
  if (!is_active() || is_together) return true;
  const std::scoped_lock lock(mutex_);
  return wait({.wish = waits ? Wish::kOffer : Wish::kOfferInForward}, label).have_one_label;
}

void Schedule::exit(bool succeeded) {
  if (!is_active() || std::exchange(has_exited_, true) || !succeeded) return;
  // A thread that the program has abandoned may be waiting in an exchange.
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock)
    std::ignore = failure_of([&] { wait({.wish = Wish::kExit, .patience = kNoLimit}, "exit"); });
}

Schedule::Backward::Backward(uint64_t variant, bool update_follows)
    : variant_(variant), update_follows_(update_follows), outer_(current_backward) {
  static std::atomic<int64_t> count = 0;
  number_ = ++count;
  current_backward = this;
}

Schedule::Backward::~Backward() { current_backward = outer_; }

const Schedule::Backward* Schedule::Backward::current() { return current_backward; }

Together::Together(const Group& ranks, const std::string& label, bool vote)
    : was_open_(is_together), any_(vote) {
  Schedule& schedule = Schedule::get();
  if (is_together || !schedule.is_active() || ranks.size() != schedule.hosts_->size()) return;
  any_ = schedule.meet(label, vote);
  is_together = true;
}

Together::Together() : was_open_(std::exchange(is_together, true)) {}

Together::~Together() { is_together = was_open_; }

bool Together::is_open() { return is_together; }

}  // namespace zeroshard
