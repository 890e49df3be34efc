#include "binding/binding.h"
#include "comm/process_groups.h"
#include "comm/schedule.h"

namespace zeroshard::binding {

struct Summons::Impl {
  explicit Impl(std::function<void(const std::string&)> handler)
      : answer(std::move(handler)),
        task(
            Task::Kind::kSummons, Mesh(), 0, [this](const TaskContext& context) { run(context); },
            [] { return "summon the other ranks"; }) {}

  void run(const TaskContext& context) {
    const std::vector<std::string> all =
        ranks.all_gather_object(context.is_wanted ? wanted : "", "summon the other ranks");
    const std::string& first = *std::ranges::find_if_not(all, &std::string::empty);
    if (first == wanted) wanted.clear();
    answer(first);
  }

  Group& ranks = Mesh().impl().groups(device()).all;
  std::function<void(const std::string&)> answer;
  std::string wanted;
  Task task;
};

Summons::Summons(std::function<void(const std::string&)> answer)
    : impl_(std::make_shared<Impl>(std::move(answer))) {}

void Summons::send(const std::string& message) const {
  impl_->wanted = message;
  // A lower rank's message goes first.
  while (!impl_->wanted.empty()) impl_->task.request_between_passes();
}

}  // namespace zeroshard::binding
