#pragma once

#include <zeroshard/engine.h>

#include "comm/group.h"
#include "config/settings.h"
#include "device/stopwatch.h"
#include "formats/event_file.h"

namespace zeroshard {

/// Times an engine's steps if the config enables `wall_clock_breakdown`, and logs them if it
/// enables `tensorboard`.
class Monitor {
 public:
  /// Collective, so that a folder that cannot be written is an error on every rank.
  Monitor(const MonitorSettings& settings, Group& group);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor();

  Stopwatch& stopwatch() { return stopwatch_; }
  /// Starts timing the next step from now, so that a save or a load does not count as part of it.
  void restart();
  /// Adds the times to the result of a finished step, and logs the result.
  void record(int64_t step, StepResult& result, bool knows_loss);
  void log(int64_t step, const EventFile::Scalars& scalars);

 private:
  void print_times();

  const MonitorSettings& settings_;
  Group& group_;
  Stopwatch stopwatch_;
  std::optional<EventFile> events_;
  Stopwatch::Clock::time_point began_;
  StepTimes unprinted_;  // The sum over the steps since the times were last printed.
  int64_t unprinted_steps_ = 0;
};

}  // namespace zeroshard
