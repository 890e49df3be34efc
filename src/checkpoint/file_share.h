#pragma once

#include "parameter/managed_storage.h"

namespace zeroshard {

/// The replicas of a shard divide the work of reading and writing it.
struct FileShare {
  explicit FileShare(const Page& page) : chunk(page.split().chunk(page.group().size())) {
    const Group& replicas = page.home.groups->replica;
    const Shape shape = page.split().for_rank(page.split().ranks - 1).slice_shape();
    const int64_t row = chunk > 0 && !shape.empty() ? element_count(shape) / shape[0] : 1;
    share =
        Partition::of(chunk % row == 0 ? Shape{chunk / row, row} : Shape{chunk}, replicas.size())
            .chunk;
    in_shard = Partition{page.range().size(), share, replicas.size()}.range(replicas.rank());
    range = {page.range().begin + in_shard.begin, page.range().begin + in_shard.end};
  }

  int64_t chunk;  // Elements in a shard, and in a replica's part of it. The same on all ranks.
  int64_t share;
  Range in_shard;  // This rank's part, counted in its shard and in its slice.
  Range range;
};

}  // namespace zeroshard
