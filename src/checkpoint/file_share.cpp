#include "checkpoint/file_share.h"

#include <ATen/ATen.h>

namespace zeroshard {

FileShare::FileShare(const ShardLayout& layout) : chunk(layout.common_chunk()) {
  const Group& replicas = layout.groups->replica;
  // Divide at whole rows if the shard consists of whole rows, so that each part is one box. The
  // rows are those of the last slice, which is the largest, so that all ranks compute the same
  // share.
  const Shape shape = layout.slice().for_rank(layout.slice().ranks - 1).slice_shape();
  const int64_t row = chunk > 0 && !shape.empty() ? element_count(shape) / shape[0] : 1;
  share = Partition::of(chunk % row == 0 ? Shape{chunk / row, row} : Shape{chunk}, replicas.size())
              .chunk;
  const Range shard = layout.range();
  in_shard = Partition{shard.size(), share, replicas.size()}.range(replicas.rank());
  range = {shard.begin + in_shard.begin, shard.begin + in_shard.end};
}

void read_shard(const StoredTensor& unsplit, const ShardLayout& layout, const LocalVector& local) {
  const StoredTensor tensor = unsplit.sliced(layout.slice());
  Group& replicas = layout.groups->replica;
  if (replicas.size() == 1) {
    return local.for_each_piece(Direction::kWrite, [&](const at::Tensor& piece, Range part) {
      tensor.read_into(piece, layout.range().begin + part.begin);
    });
  }
  const FileShare own(layout);
  const at::Tensor all = allocate(own.share * replicas.size(), local.dtype(), replicas.device());
  tensor.read_into(slice(all, own.in_shard), own.range.begin);
  replicas
      .all_gather(all, all.narrow(0, replicas.rank() * own.share, own.share),
                  "share " + tensor.name)
      .wait();
  local.copy_from(all.narrow(0, 0, local.numel()));
}

at::Tensor read_whole(const StoredTensor& tensor) {
  at::Tensor values = at::empty(tensor.shape, tensor.dtype);
  tensor.read_into(values);
  return values;
}

}  // namespace zeroshard
