#pragma once

#include <mutex>

#include "checkpoint/manifest.h"
#include "checkpoint/recent_files.h"
#include "formats/stored_tensor.h"

namespace zeroshard {

/// What the names of extra state start with, among a rank's own tensors.
inline constexpr std::string_view kExtraStatePrefix = "extra.";

/// Describes a planned read, so that its files and checksums can be checked beforehand. `range`
/// counts elements within the slice of the tensor `name` that `split` selects.
struct Need {
  std::string name;
  Range range;
  Split split;
};

/// Reads a zeroshard checkpoint. The reader opens a file only when a read needs that file, and
/// verifies a block's checksum the first time that any part of the block is read. A reader must be
/// owned by a `std::shared_ptr` for `tensors` and `private_tensors` to work.
class CheckpointReader : public std::enable_shared_from_this<CheckpointReader> {
 public:
  explicit CheckpointReader(const fs::path& checkpoint);

  const Manifest& manifest() const { return manifest_; }
  int64_t numel_of(const std::string& name) const {
    return element_count(by_name_.at(name)->shape);
  }
  /// Returns the optimizer state if `optimizer` is true, and the parameters and buffers otherwise.
  StoredTensors tensors(bool optimizer);
  /// Returns the tensors that `rank` saved only for itself: its own buffers and its random state.
  StoredTensors private_tensors(int rank);
  /// Returns the modules' extra state as `rank` saved it.
  StoredTensors extra_state(int rank);

  /// Throws an error that lists the missing files, if any file that these reads need is absent.
  void require_files(const std::vector<Need>& needs) const;
  /// Verifies the checksums of all blocks that these reads would touch, including data that is
  /// stored under a tensor's aliases.
  void verify(const std::vector<Need>& needs);
  /// Verifies all the checksums of one file.
  void verify(const Manifest::Part& part);

 private:
  class PartReader;
  using Visit =
      std::function<void(PartReader&, const std::string& name, Range bytes, int64_t position)>;

  PartReader& open(size_t part);
  std::vector<size_t> parts_for(const Manifest::Tensor& tensor, Range range) const;
  /// Calls `visit` for each contiguous run of `range` that a file stores under `name`. In that
  /// call, `bytes` is the run's place within the stored piece, and `position` is its byte offset
  /// from the start of `range`. Throws if any element of `range` is in no file.
  void locate(const Manifest::Tensor& tensor, const std::string& name, Range range,
              const Visit& visit);

  fs::path folder_;
  Manifest manifest_;
  std::map<std::string, const Manifest::Tensor*> by_name_;
  std::multimap<int64_t, size_t> parts_by_rank_;
  RecentFiles files_;
  std::mutex mutex_;
  std::map<size_t, std::shared_ptr<PartReader>> opened_;
};

}  // namespace zeroshard
