#pragma once

#include "comm/watchdog.h"

namespace zeroshard {

/// Watches the program's own calls of torch.distributed, from now until the process ends. Before a
/// collective of all `ranks` on this thread, the rank serves those that still need its shards. Any
/// other call is shown to the watchdog, which reports it if it deadlocks with the library's.
void watch_other_collectives(Watchdog& watchdog, int ranks);

}  // namespace zeroshard
