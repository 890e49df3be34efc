#pragma once

#include <mutex>

#include "checkpoint/manifest.h"
#include "checkpoint/recent_files.h"
#include "formats/stored_tensor.h"

namespace zeroshard {

/// A read that is to come: a range of one slice of a tensor.
struct Need {
  std::string name;
  Range range;
  Split split;
};

/// Reads a checkpoint. It opens a file only when a read needs it, and checks each block against its
/// checksum the first time that any of it is read.
class CheckpointReader : public std::enable_shared_from_this<CheckpointReader> {
 public:
  explicit CheckpointReader(const fs::path& checkpoint);

  const Manifest& manifest() const { return manifest_; }
  /// The parameters and buffers, or else the optimizer state.
  StoredTensors tensors(bool optimizer);
  /// What `rank` saved for itself.
  StoredTensors private_tensors(int rank);

  /// Throws, listing them, if any file that these reads need is absent.
  void require_files(const std::vector<Need>& needs) const;
  /// Checks what these reads would touch, under each of a tensor's names.
  void verify(const std::vector<Need>& needs);
  /// Checks one whole file.
  void verify(const Manifest::Part& part);

 private:
  class PartReader;
  using Visit =
      std::function<void(PartReader&, const std::string& name, Range bytes, int64_t position)>;

  PartReader& open(size_t part);
  std::vector<size_t> parts_for(const Manifest::Tensor& tensor, Range range) const;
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
