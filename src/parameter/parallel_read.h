#pragma once

#include <chrono>
#include <functional>

#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// Is told the bytes that have been read so far, and those of the whole load.
using ReadProgress = std::function<void(int64_t done, int64_t total)>;

/// Returns a function with which rank 0 prints how far a load is, whenever `interval` has passed.
ReadProgress print_progress(std::chrono::milliseconds interval = std::chrono::seconds(5));

/// Materializes those of the parameters whose new shards come straight from files, on several
/// threads. The ranks must have agreed on the recipes. `progress` counts the whole parameters'
/// bytes, and is called on this thread.
void read_in_parallel(Parameters parameters, const ReadProgress& progress);

}  // namespace zeroshard
