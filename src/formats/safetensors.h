#pragma once

#include <map>

#include "formats/stored_tensor.h"

namespace zeroshard {

/// The start of a safetensors file.
struct SafetensorsHeader {
  struct Entry {
    std::string name;
    at::ScalarType dtype = at::kFloat;
    Shape shape;
    Range bytes;  // From the end of the header.
  };

  /// `encoded` is the length and the JSON, and `data_bytes` the size of the rest of the file.
  static SafetensorsHeader parse(std::string_view encoded, int64_t data_bytes,
                                 const std::string& origin);
  /// Reads what `parse` takes. The limit is the format's, 100 MB.
  static std::string read_encoded(const File& file);

  /// Places a tensor after those added so far. Add the widest dtypes first, to keep them aligned.
  const Entry& add(std::string name, at::ScalarType dtype, Shape shape);
  std::string encode() const;

  std::vector<Entry> entries;  // In the order of their data.
  std::map<std::string, std::string> metadata;
};

StoredTensors read_safetensors(const fs::path& path);

/// safetensors' names, such as "BF16". Both throw for a dtype that the format lacks.
std::string_view dtype_name(at::ScalarType dtype, const std::string& tensor);
at::ScalarType dtype_named(std::string_view name, const std::string& tensor);

}  // namespace zeroshard
