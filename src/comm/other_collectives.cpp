#include "comm/other_collectives.h"

#include <boost/algorithm/string/trim.hpp>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/library.h>

#include "base/fail.h"
#include "comm/schedule.h"

namespace zeroshard {
namespace {

// Every call of an operator passes through this key on its way to a backend.
constexpr auto kKey = c10::DispatchKey::BackendSelect;

template <typename T>
c10::intrusive_ptr<T> find_object(c10::ArrayRef<c10::IValue> values) {
  for (const c10::IValue& value : values) {
    if (value.isCustomClass() && value.type() == c10::getCustomClassType<c10::intrusive_ptr<T>>())
      return value.toCustomClass<T>();
  }
  return {};
}

std::chrono::milliseconds timeout_of(const c10d::ProcessGroup& group) {
  std::chrono::milliseconds timeout = kProcessGroupDefaultTimeout;
  // A backend need not say.
  std::ignore =
      failure_of([&] { timeout = group.getDefaultBackend()->getBackendOptions()->timeout; });
  return timeout;
}

class WatchedCall final : public c10::OperatorKernel {
 public:
  WatchedCall(Watchdog& watchdog, int ranks, const std::string& name)
      : watchdog_(watchdog),
        ranks_(ranks),
        label_("torch.distributed's " + boost::trim_copy_if(name, [](char c) { return c == '_'; })),
        is_collective_(!name.starts_with("send") && !name.starts_with("recv")) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const auto group =
        find_object<c10d::ProcessGroup>(torch::jit::last(*stack, op.schema().arguments().size()));
    // Calls from other threads, or from hooks in backward, have no fixed place among the library's.
    const bool is_ours = std::this_thread::get_id() == thread_;
    const bool meets = is_ours && is_collective_ && group && group->getSize() == ranks_ &&
                       torch::autograd::get_current_graph_task_id() < 0;
    const bool all_came = meets && Schedule::get().meet_elsewhere(label_, timeout_of(*group));
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
    if (all_came || !is_ours) return;
    const auto work =
        find_object<c10d::Work>(torch::jit::last(*stack, op.schema().returns().size()));
    if (!work) return;
    watchdog_.note_other_wait(label_, [weak = c10::weak_intrusive_ptr<c10d::Work>(work)] {
      const auto alive = weak.lock();
      return !alive || alive->isCompleted();
    });
  }

 private:
  Watchdog& watchdog_;
  int ranks_;
  std::string label_;
  bool is_collective_;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace

void watch_other_collectives(Watchdog& watchdog, int ranks) {
  constexpr std::string_view kPrefix = "c10d::";
  // The library is never destroyed, like the watchdog.
  static auto* const kLibrary =
      new torch::Library(torch::Library::IMPL, "c10d", kKey, __FILE__, __LINE__);
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!op.name.starts_with(kPrefix) || !op.overload_name.empty()) continue;
    const std::string name = op.name.substr(kPrefix.size());
    kLibrary->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                     std::make_unique<WatchedCall>(watchdog, ranks, name)));
  }
}

}  // namespace zeroshard
