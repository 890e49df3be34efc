#pragma once

#include <span>

#include "parameter/managed_storage.h"

namespace zeroshard {

using Pages = std::span<const PagePtr>;

/// Collective. Checks that all ranks recorded the same writes, and gives every rank rank 0's
/// random keys and given values. The number of collectives does not grow with the number of pages.
void agree_on(Pages pages);

/// Collective. Agrees on the pages, allocates their shards and runs their recipes there.
void settle(Pages pages);

/// Collective. Settles the pages and keeps them whole and open.
void make_resident(Pages pages);

/// Collective. Gives a parameter another home or dtype, and keeps its values.
void rehome(Page& page, const ShardingSpec& home);

/// Notes that a page's recipe holds `bytes` of whole values. Collective once several MiB have
/// built up on this thread, when those pages are settled to get rid of them.
void note_held_values(Page& page, int64_t bytes);

/// "a, b and 5 more", for the label of a collective.
std::string names_of(Pages pages);

}  // namespace zeroshard
