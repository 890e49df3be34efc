#pragma once

#include <map>

#include <zeroshard/export.h>

#include "formats/stored_tensor.h"

namespace zeroshard {

/// The header of a safetensors file, which lists the tensors and where their data lies.
struct SafetensorsHeader {
  struct Entry {
    std::string name;
    at::ScalarType dtype = at::kFloat;
    Shape shape;
    /// The position of the tensor's data, counted from the end of the header.
    Range bytes;
  };

  /// Parses and validates a header. `encoded` is the 8-byte length followed by the JSON,
  /// `data_bytes` is the size of the rest of the file, and `origin` names the file in error
  /// messages.
  static SafetensorsHeader parse(std::string_view encoded, int64_t data_bytes,
                                 const std::string& origin);
  /// Reads the `encoded` argument of `parse` from the start of a file. Throws if the header is
  /// longer than the format's limit of 100 MB.
  static std::string read_encoded(const File& file);

  /// Adds an entry whose data follows that of the entries added so far. Add the tensors with the
  /// largest element size first, so that every tensor stays aligned.
  const Entry& add(std::string name, at::ScalarType dtype, Shape shape);
  std::string encode() const;

  std::vector<Entry> entries;  // In the order of their data.
  std::map<std::string, std::string> metadata;
};

StoredTensors read_safetensors(const fs::path& path);

/// Whether zeroshard wrote this safetensors file, and so may delete it.
bool is_own_safetensors(const fs::path& path);

/// Throws unless safetensors can hold such a tensor, and the readers here can read it back.
void require_storable(const std::string& name, at::ScalarType dtype, const Shape& shape);

/// Convert between a dtype and its name in safetensors, such as "BF16". Both functions throw for an
/// unsupported dtype, and name `tensor` in the message.
ZEROSHARD_API std::string_view dtype_name(at::ScalarType dtype, const std::string& tensor);
ZEROSHARD_API at::ScalarType dtype_named(std::string_view name, const std::string& tensor);

}  // namespace zeroshard
