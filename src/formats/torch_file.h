#pragma once

#include <map>
#include <optional>

#include "formats/pickle.h"
#include "formats/stored_tensor.h"

namespace caffe2::serialize {
class PyTorchStreamReader;
}

namespace zeroshard {

/// Reads a file that `torch.save` wrote, in either the zip format or the legacy format. No code in
/// the file is executed.
class TorchFile {
 public:
  explicit TorchFile(const fs::path& path);
  TorchFile(const TorchFile&) = delete;
  TorchFile& operator=(const TorchFile&) = delete;
  ~TorchFile();

  const Pickle::Node& root() const { return pickle_->root(); }
  /// Returns the value under `key` in a dict. Throws if the key is absent.
  const Pickle::Node& member(const Pickle::Node& dict, std::string_view key) const;
  /// Returns the integers in a tuple or a torch.Size.
  Shape integers(const Pickle::Node& node) const;
  /// Returns the tensor that `node` describes, or nullopt if the node is not a tensor. The result
  /// stays valid after this TorchFile is destroyed.
  std::optional<StoredTensor> tensor(const Pickle::Node& node, std::string_view name) const;
  /// Returns the tensors of a state dict. Entries that view the same data in the same way, such as
  /// tied weights, become one StoredTensor with aliases.
  StoredTensors tensors(const Pickle::Node& dict) const;

  /// Throws an error that names this file and gives `why` as the reason.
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

/// Returns the tensors of the state dict in a `torch.save` file. The state dict is either the
/// file's top-level object or an entry of that object, such as "state_dict". Throws if several
/// entries could be meant, or if the file has only a part of a DeepSpeed model.
StoredTensors read_torch_file(const fs::path& path);

}  // namespace zeroshard
