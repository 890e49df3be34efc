#pragma once

#include "checkpoint/contents.h"

namespace zeroshard {

/// One rank's part of a checkpoint, arranged into the files that the rank will write.
class Snapshot {
 public:
  /// The snapshot refers to the tensors of `contents`, and does not copy them.
  Snapshot(const CheckpointContents& contents, const ProcessGroups& groups);

  /// Adds tensors that only this rank saves.
  void add_private(const NamedTensors& tensors);
  /// Copies the tensors to host memory, so that training can go on. The copies from a GPU are
  /// queued on its current stream, and only `write` waits for them.
  void copy_to_host();
  /// The size of the data in this rank's files.
  int64_t bytes() const;
  /// Writes this rank's files, and flushes them to the disk.
  std::vector<Manifest::Part> write(const fs::path& folder) const;

  Manifest manifest;  // The same on all ranks. The list of files is still empty.

 private:
  struct Piece {
    std::string name;
    Box box;
    size_t values;  // An index into `values_`. The names of a tied weight share one index.
  };
  using FileKey = std::pair<Manifest::Content, size_t>;

  void add_sharded(Manifest::Tensor tensor, const ShardLayout& layout, const LocalVector& local);
  void add_whole(Manifest::Tensor tensor, const at::Tensor& values);
  void add_piece(const Manifest::Tensor& tensor, size_t file, const Box& box,
                 const LocalVector& values);
  Manifest::Part write_file(const fs::path& folder, FileKey key, std::vector<Piece> pieces) const;

  int rank_;
  std::vector<LocalVector> values_;  // A tensor among these may have any shape and strides.
  std::vector<Fence> copies_;        // The end of the copies from each GPU.
  // A rank's range of a tensor may be several boxes, but PyTorch's loader expects at most one box
  // of each tensor in a file. So the n-th box of every tensor goes into the rank's n-th file.
  std::map<FileKey, std::vector<Piece>> files_;
};

/// Keys of a file's metadata: PyTorch's for the boxes' offsets, and ours for the checksums.
inline constexpr const char* kOffsetsKey = "DCP_SHARDING_INFO";
inline constexpr const char* kChecksumsKey = "zeroshard_checksums";

}  // namespace zeroshard
