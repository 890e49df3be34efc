#pragma once

#include <zeroshard/engine.h>

#include "comm/process_groups.h"
#include "config/settings.h"
#include "formats/event_file.h"

namespace zeroshard {

/// Times steps and logs them, as far as `wall_clock_breakdown` and `tensorboard` ask.
class Monitor {
 public:
  /// Collective, so that a folder that cannot be written is an error on every rank.
  Monitor(const Settings& settings, ProcessGroups& groups);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor();

  /// Begins timing the next step anew.
  void restart();
  /// Adds the times to the result of a finished step, and logs it.
  void record(int64_t step, StepResult& result);
  void log(int64_t step, const EventFile::Scalars& scalars);

 private:
  void print_times();

  const Settings& settings_;
  ProcessGroups& groups_;
  std::optional<EventFile> events_;
  Stopwatch::Clock::time_point began_;
  StepTimes unprinted_;
  int64_t unprinted_steps_ = 0;
};

}  // namespace zeroshard
