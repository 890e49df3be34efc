#include "checkpoint/manifest.h"

#include <charconv>
#include <iomanip>

#include "base/fail.h"
#include "base/hash.h"
#include "formats/safetensors.h"

namespace zeroshard {
namespace {

constexpr std::array<std::string_view, 3> kRoles{"parameter", "buffer", "optimizer"};
constexpr std::array<std::string_view, 3> kContents{"weights", "optimizer", "rank"};
// The checksum is that of the whole text with zeros in its own place.
constexpr std::string_view kChecksumKey = "\"checksum\": \"";

template <typename Enum>
Enum named(const std::array<std::string_view, 3>& names, const json::value& value) {
  const auto* found = std::ranges::find(names, std::string_view(value.as_string()));
  if (found == names.end()) fail("unknown kind ", value.as_string().subview(0, 32));
  return static_cast<Enum>(found - names.begin());
}

Manifest::Tensor tensor_from_json(const std::string& name, const json::object& entry) {
  Manifest::Tensor tensor{.name = name,
                          .role = named<Manifest::Role>(kRoles, entry.at("role")),
                          .dtype = dtype_named(entry.at("dtype").as_string(), name),
                          .shape = json::value_to<Shape>(entry.at("shape")),
                          .chunk = entry.at("chunk").to_number<int64_t>()};
  if (checked_bytes(tensor.shape, tensor.dtype, name) > 0 && tensor.chunk < 1)
    fail(name, " has no chunk");
  if (const auto* aliases = entry.if_contains("aliases")) {
    tensor.aliases = json::value_to<std::vector<std::string>>(*aliases);
  }
  if (const auto* value = entry.if_contains("value")) tensor.value = value->to_number<double>();
  return tensor;
}

Manifest from_json(const json::object& root) {
  Manifest manifest{.sequence = root.at("sequence").to_number<int32_t>(),
                    .world_size = root.at("world_size").to_number<int>(),
                    .training = root.at("training").as_object(),
                    .user_state = root.at("user_state"),
                    .model_config = std::string(root.at("model_config").as_string())};
  for (const auto& [name, entry] : root.at("tensors").as_object()) {
    manifest.tensors.push_back(tensor_from_json(name, entry.as_object()));
  }
  for (const json::value& part : root.at("files").as_array())
    manifest.files.push_back(part_from_json(part));
  return manifest;
}

}  // namespace

std::string to_hex(uint64_t value) {
  return text(std::hex, std::setfill('0'), std::setw(16), value);
}

json::value to_json(const Manifest::Part& part) {
  return {{"name", part.name},
          {"rank", part.rank},
          {"content", kContents.at(static_cast<size_t>(part.content))},
          {"bytes", part.bytes},
          {"header_checksum", to_hex(part.header_checksum)}};
}

Manifest::Part part_from_json(const json::value& value) {
  Manifest::Part part{.name = std::string(value.at("name").as_string()),
                      .rank = value.at("rank").to_number<int>(),
                      .content = named<Manifest::Content>(kContents, value.at("content")),
                      .bytes = value.at("bytes").to_number<int64_t>()};
  check_file_name(part.name, "a file's name");
  const json::string& digits = value.at("header_checksum").as_string();
  std::from_chars(digits.begin(), digits.end(), part.header_checksum, 16);
  return part;
}

std::string Manifest::encode() const {
  json::object table;
  for (const Tensor& tensor : tensors) {
    json::object entry{{"role", kRoles.at(static_cast<size_t>(tensor.role))},
                       {"dtype", dtype_name(tensor.dtype, tensor.name)},
                       {"shape", json::value_from(tensor.shape)},
                       {"chunk", tensor.chunk}};
    if (!tensor.aliases.empty()) entry["aliases"] = json::value_from(tensor.aliases);
    if (tensor.value) entry["value"] = *tensor.value;
    table[tensor.name] = std::move(entry);
  }
  json::array parts;
  for (const Part& part : files) parts.push_back(to_json(part));
  std::string source = pretty_json(json::object{{"format", "zeroshard"},
                                                {"version", kVersion},
                                                {"checksum", to_hex(0)},
                                                {"sequence", sequence},
                                                {"world_size", world_size},
                                                {"training", training},
                                                {"user_state", user_state},
                                                {"model_config", model_config},
                                                {"tensors", table},
                                                {"files", parts}});
  if (std::ssize(source) > kMostBytes) {
    fail("the checkpoint's manifest would pass its limit of ", kMostBytes,
         " bytes. Save less user state.");
  }
  const std::string checksum = to_hex(hash_bytes(source));
  return source.replace(source.find(kChecksumKey) + kChecksumKey.size(), checksum.size(), checksum);
}

Manifest Manifest::parse(std::string source, const std::string& origin) {
  constexpr const char* kRemedy = " Restore it from a copy, or load an earlier checkpoint.";
  // Git and some editors change line endings. JSON has no raw carriage return anywhere else.
  std::erase(source, '\r');
  const json::value root = parse_json(source, origin);
  const json::value* format = root.is_object() ? root.get_object().if_contains("format") : nullptr;
  if (format == nullptr || *format != "zeroshard")
    fail(origin, " is not a zeroshard manifest.", kRemedy);
  const json::value* version = root.get_object().if_contains("version");
  if (version != nullptr && version->is_int64() && version->get_int64() > kVersion) {
    fail(origin, " has format version ", *version, ", and this zeroshard reads up to ", kVersion,
         ". Use a newer release.");
  }
  const size_t key = source.find(kChecksumKey);
  const std::string zeros = to_hex(0);
  const size_t digits = key == std::string::npos ? source.size() : key + kChecksumKey.size();
  const std::string stated = source.substr(digits, zeros.size());
  if (stated != to_hex(hash_bytes(source.replace(digits, zeros.size(), zeros)))) {
    fail(origin, " does not match its checksum: it was damaged or edited.", kRemedy);
  }
  try {
    return from_json(root.get_object());
  } catch (const std::exception& error) {
    fail(origin, " is malformed (", error.what(), ").", kRemedy);
  }
}

Manifest Manifest::read(const fs::path& checkpoint) {
  return parse(read_file(checkpoint / kFileName, kMostBytes), (checkpoint / kFileName).string());
}

}  // namespace zeroshard
