#pragma once

namespace zeroshard::cli {

/// From now on, SIGTERM, SIGUSR1 and Ctrl-C only ask the command to stop, so that it can finish or
/// remove what it is writing. A second Ctrl-C ends the process at once.
void defer_stop_signals();

/// The signal that has asked the command to stop, or 0.
int stop_request();

/// If a signal has asked the command to stop, throws the error that ends the program with 128 plus
/// that signal.
void throw_if_asked_to_stop();

}  // namespace zeroshard::cli
