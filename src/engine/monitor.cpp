#include "engine/monitor.h"

#include <boost/format.hpp>

#include "base/notice.h"
#include "comm/job.h"
#include "engine/step_scalars.h"

namespace zeroshard {

Monitor::Monitor(const MonitorSettings& settings, Group& group)
    : settings_(settings), group_(group), stopwatch_(group.device()) {
  if (!settings.tensorboard_folder || Job::get().environment().rehearses) return;
  group.run_or_fail_all("open the TensorBoard log", [&] {
    if (group.rank() == 0) events_.emplace(*settings.tensorboard_folder);
  });
}

Monitor::~Monitor() { print_times(); }

void Monitor::restart() {
  if (!settings_.wall_clock_breakdown) return;
  Stopwatch& watch = stopwatch_;
  watch.running = true;
  watch.gathering = watch.reducing = watch.updating = 0;
  began_ = watch.now();
}

void Monitor::print_times() {
  const double scale = 1000.0 / static_cast<double>(unprinted_steps_);
  if (unprinted_steps_ > 0 && group_.rank() == 0) {
    print_notice(boost::format("mean of %d steps, in ms: compute %.1f, waiting for "
                               "gathers %.1f, reduction %.1f, update %.1f") %
                 unprinted_steps_ % (unprinted_.compute * scale) % (unprinted_.gather * scale) %
                 (unprinted_.reduce * scale) % (unprinted_.update * scale));
  }
  unprinted_ = {};
  unprinted_steps_ = 0;
}

void Monitor::record(int64_t step, StepResult& result, bool knows_loss) {
  if (settings_.wall_clock_breakdown) {
    const Stopwatch& watch = stopwatch_;
    const double total = std::chrono::duration<double>(watch.now() - began_).count();
    result.times = {total - watch.gathering - watch.reducing - watch.updating, watch.gathering,
                    watch.reducing, watch.updating};
    for (const auto part :
         {&StepTimes::compute, &StepTimes::gather, &StepTimes::reduce, &StepTimes::update}) {
      unprinted_.*part += (*result.times).*part;
    }
    if (++unprinted_steps_ >= settings_.steps_per_print) print_times();
    restart();
  }
  if (!events_) return;
  EventFile::Scalars scalars = step_scalars(result, group_.device());
  if (!knows_loss) std::erase_if(scalars, [](const auto& each) { return each.first == "loss"; });
  log(step, scalars);
}

void Monitor::log(int64_t step, const EventFile::Scalars& scalars) {
  if (events_) events_->write(step, scalars);
}

}  // namespace zeroshard
