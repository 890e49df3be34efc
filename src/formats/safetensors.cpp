#include "formats/safetensors.h"

#include <bit>
#include <cstring>

#include "base/fail.h"
#include "base/json.h"

namespace zeroshard {
namespace {

static_assert(std::endian::native == std::endian::little, "the file formats are little-endian");

constexpr uint64_t kLongestHeader = 100'000'000;
constexpr int64_t kLengthBytes = sizeof(uint64_t);

// How a header from zeroshard starts. The tab is only white space to a reader, so the file has the
// same metadata as one from any other writer.
constexpr std::string_view kOwnStart = "{\"__metadata__\":\t";

constexpr auto kDtypes = std::to_array<std::pair<std::string_view, at::ScalarType>>({
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"C64", at::kComplexFloat},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"U64", at::kUInt64},
    {"U32", at::kUInt32},
    {"U16", at::kUInt16},
    {"U8", at::kByte},
    {"BOOL", at::kBool},
});

SafetensorsHeader::Entry parse_entry(std::string_view name, const json::value& value,
                                     const std::string& origin) {
  const std::string what = text(origin, ": the tensor ", name);
  const auto offsets = json::value_to<std::array<int64_t, 2>>(value.at("data_offsets"));
  SafetensorsHeader::Entry entry{std::string(name),
                                 dtype_named(value.at("dtype").as_string(), what),
                                 json::value_to<Shape>(value.at("shape")),
                                 {offsets[0], offsets[1]}};
  const int64_t needed = checked_bytes(entry.shape, entry.dtype, what);
  if (offsets[0] < 0 || offsets[1] < offsets[0] || entry.bytes.size() != needed) {
    fail(what, " needs ", needed, " bytes but lies from ", offsets[0], " to ", offsets[1],
         ". The file is damaged: copy it again.");
  }
  return entry;
}

}  // namespace

std::string_view dtype_name(at::ScalarType dtype, const std::string& tensor) {
  for (const auto& [name, known] : kDtypes) {
    if (known == dtype) return name;
  }
  fail(tensor, " has the dtype ", dtype, ", which safetensors cannot hold. Convert it first.");
}

at::ScalarType dtype_named(std::string_view name, const std::string& tensor) {
  for (const auto& [known, dtype] : kDtypes) {
    if (known == name) return dtype;
  }
  fail(tensor, " has the unknown dtype ", name.substr(0, 32), ". Save the weights unquantized.");
}

std::string SafetensorsHeader::read_encoded(const File& file) {
  uint64_t length = 0;
  file.read(0, {reinterpret_cast<char*>(&length), sizeof length});
  if (length > kLongestHeader) {
    fail(file.path(), " is not a safetensors file: its header would take ", length,
         " bytes, and the limit is ", kLongestHeader, ". Check that it is the file you meant.");
  }
  const int64_t end = kLengthBytes + static_cast<int64_t>(length);
  if (end > file.size())
    fail(file.path(), " is truncated: it ends within its header. Copy it again.");
  return file.read(0, end);
}

SafetensorsHeader SafetensorsHeader::parse(std::string_view encoded, int64_t data_bytes,
                                           const std::string& origin) {
  SafetensorsHeader header;
  const json::value root = parse_json(encoded.substr(kLengthBytes), origin + ", in its header");
  try {
    for (const auto& [name, value] : root.as_object()) {
      if (name != "__metadata__") {
        header.entries.push_back(parse_entry(name, value, origin));
      } else if (!value.is_null()) {
        header.metadata = json::value_to<decltype(metadata)>(value);
      }
    }
  } catch (const boost::system::system_error& error) {
    fail(origin, " has a malformed header (", error.code().message(), "). Copy it again.");
  }
  std::ranges::stable_sort(header.entries, {}, [](const Entry& entry) {
    return std::pair(entry.bytes.begin, entry.bytes.end);
  });
  int64_t end = 0;
  for (const Entry& entry : header.entries) {
    if (entry.bytes.begin != std::exchange(end, entry.bytes.end)) {
      fail(origin, ": the tensor ", entry.name,
           " does not start where the one before it ends. "
           "The file is damaged: copy it again.");
    }
  }
  if (end != data_bytes) {
    fail(origin, end > data_bytes ? " is truncated" : " is too long", ": its tensors take ", end,
         " bytes, and it has ", data_bytes, ". Copy it again.");
  }
  return header;
}

const SafetensorsHeader::Entry& SafetensorsHeader::add(std::string name, at::ScalarType dtype,
                                                       Shape shape) {
  require_storable(name, dtype, shape);
  const int64_t begin = entries.empty() ? 0 : entries.back().bytes.end;
  const int64_t size = checked_bytes(shape, dtype, name);
  return entries.emplace_back(std::move(name), dtype, std::move(shape), Range{begin, begin + size});
}

std::string SafetensorsHeader::encode() const {
  json::object root{{"__metadata__", json::value_from(metadata)}};
  for (const auto& [name, dtype, shape, bytes] : entries) {
    root[name] = {{"dtype", dtype_name(dtype, name)},
                  {"shape", json::value_from(shape)},
                  {"data_offsets", {bytes.begin, bytes.end}}};
  }
  std::string encoded = json::serialize(root).replace(0, kOwnStart.size() - 1, kOwnStart);
  encoded.insert(0, kLengthBytes, '\0');
  encoded.resize(round_up(std::ssize(encoded), 64), ' ');
  const uint64_t length = encoded.size() - kLengthBytes;
  if (length > kLongestHeader) {
    fail("a safetensors header for ", entries.size(), " tensors would pass the format's limit of ",
         kLongestHeader, " bytes. Write more files.");
  }
  std::memcpy(encoded.data(), &length, sizeof length);
  return encoded;
}

bool is_own_safetensors(const fs::path& path) {
  const File file = File::open(path);
  return file.size() >= kLengthBytes + std::ssize(kOwnStart) &&
         file.read(kLengthBytes, std::ssize(kOwnStart)) == kOwnStart;
}

void require_storable(const std::string& name, at::ScalarType dtype, const Shape& shape) {
  dtype_name(dtype, name);
  if (name == "__metadata__") fail("safetensors reserves the name ", name, ". Rename that tensor.");
  if (shape.size() > 32)
    fail(name, " has ", shape.size(), " dimensions, and a saved tensor may have 32. Reshape it.");
}

StoredTensors read_safetensors(const fs::path& path) {
  const auto file = open_weights_file(path);
  const std::string encoded = SafetensorsHeader::read_encoded(*file);
  const int64_t start = std::ssize(encoded);
  StoredTensors tensors;
  for (auto& entry :
       SafetensorsHeader::parse(encoded, file->size() - start, path.string()).entries) {
    tensors.push_back({std::move(entry.name), entry.dtype, std::move(entry.shape),
                       contiguous_reader(file, start + entry.bytes.begin, entry.dtype)});
  }
  return tensors;
}

}  // namespace zeroshard
