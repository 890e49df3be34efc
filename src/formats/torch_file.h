#pragma once

#include <map>
#include <optional>

#include "formats/pickle.h"
#include "formats/stored_tensor.h"

namespace caffe2::serialize {
class PyTorchStreamReader;
}

namespace zeroshard {

/// A file that `torch.save` wrote, in the zip or the older layout. Nothing in it is executed.
class TorchFile {
 public:
  explicit TorchFile(const fs::path& path);
  TorchFile(const TorchFile&) = delete;
  TorchFile& operator=(const TorchFile&) = delete;
  ~TorchFile();

  const Pickle::Node& root() const { return pickle_->root(); }
  /// The value under a key of a dict. Throws if there is none.
  const Pickle::Node& member(const Pickle::Node& dict, std::string_view key) const;
  /// The integers of a tuple or a torch.Size.
  Shape integers(const Pickle::Node& node) const;
  /// Empty if the node is not a tensor. The result does not depend on this object.
  std::optional<StoredTensor> tensor(const Pickle::Node& node, std::string_view name) const;
  /// The tensors of a state dict. Entries that are one tensor become one, with aliases.
  StoredTensors tensors(const Pickle::Node& dict) const;

  [[noreturn]] void refuse(const std::string& why) const;

 private:
  struct View;

  void open_zip();
  void open_legacy();
  Range storage_bytes(std::string_view key) const;
  std::optional<View> view(const Pickle::Node& node, std::string_view name) const;

  std::shared_ptr<const File> file_;
  std::unique_ptr<caffe2::serialize::PyTorchStreamReader> zip_;
  std::string zip_pickle_;
  std::shared_ptr<const char> legacy_start_;
  std::map<std::string, Range, std::less<>> legacy_storages_;
  std::optional<Pickle> pickle_;
};

/// The state dict that a file holds, bare or under "state_dict", "model" or "module".
StoredTensors read_torch_file(const fs::path& path);

}  // namespace zeroshard
