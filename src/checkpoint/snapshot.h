#pragma once

#include "checkpoint/manifest.h"
#include "parameter/managed_storage.h"

namespace zeroshard {

/// What one rank contributes to a checkpoint.
class Snapshot {
 public:
  explicit Snapshot(const ProcessGroups& groups);

  /// `local` covers this rank's range of `page`: its weights, or their optimizer state.
  void add_cut(Manifest::Tensor tensor, const Page& page, const at::Tensor& local);
  /// Rank 0 writes all of it.
  void add_whole(Manifest::Tensor tensor, const at::Tensor& values);
  /// For this rank alone, when it resumes at the same world size.
  void add_private(const std::string& name, const at::Tensor& values);

  /// Copies the tensors to host memory, so that training can go on.
  void detach();
  /// Writes this rank's files, durably.
  std::vector<Manifest::Part> write(const fs::path& folder) const;

  Manifest manifest;  // The same on all ranks, without its files.

 private:
  struct Piece {
    std::string name;
    Box box;
    size_t values;  // Its index in values_, which tied names share.
  };
  using FileKey = std::pair<Manifest::Content, size_t>;

  void add_piece(const Manifest::Tensor& tensor, size_t file, const Box& box,
                 const at::Tensor& values);
  Manifest::Part write_file(const fs::path& folder, FileKey key, std::vector<Piece> pieces) const;

  int rank_;
  std::vector<at::Tensor> values_;
  // PyTorch reads one box of a tensor from a file, so a rank's n-th boxes share its n-th file.
  std::map<FileKey, std::vector<Piece>> files_;
};

/// Keys of a file's metadata: PyTorch's for the boxes' offsets, and ours for the checksums.
inline constexpr const char* kOffsetsKey = "DCP_SHARDING_INFO";
inline constexpr const char* kChecksumsKey = "zeroshard_checksums";

}  // namespace zeroshard
