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
// The manifest's checksum follows this key. It is computed over the manifest's whole text, with the
// checksum's own digits set to zeros.
constexpr std::string_view kChecksumKey = "\"checksum\": \"";

template <typename Enum>
Enum named(const std::array<std::string_view, 3>& names, const json::value& value) {
  const auto* found = std::ranges::find(names, std::string_view(value.as_string()));
  if (found == names.end()) fail("unknown kind ", value.as_string().subview(0, 32));
  return static_cast<Enum>(found - names.begin());
}

Manifest::Tensor tensor_from_json(const std::string& name, const json::object& entry,
                                  int tensor_size) {
  Manifest::Tensor tensor{.name = name,
                          .role = named<Manifest::Role>(kRoles, entry.at("role")),
                          .dtype = dtype_named(entry.at("dtype").as_string(), name),
                          .shape = json::value_to<Shape>(entry.at("shape")),
                          .chunk = entry.at("chunk").to_number<int64_t>()};
  tensor.share = tensor.chunk;
  if (const auto* share = entry.if_contains("share")) {
    tensor.share = share->to_number<int64_t>();
    tensor.shards = entry.at("shards").to_number<int>();
  }
  if (checked_bytes(tensor.shape, tensor.dtype, name) > 0 &&
      (tensor.share < 1 || tensor.share > tensor.chunk ||
       tensor.chunk > element_count(tensor.shape) || tensor.shards < 1)) {
    fail(name, " has an impossible chunk");
  }
  if (const auto* split = entry.if_contains("split")) {
    tensor.split = {tensor.shape, split->at("dim").to_number<uint8_t>(),
                    split->at("fused").to_number<int64_t>(), tensor_size};
    const int64_t length =
        tensor.split->dim < std::ssize(tensor.shape) ? tensor.shape[tensor.split->dim] : 0;
    const int64_t fused = tensor.split->fused;
    if (fused < 1 || length % fused != 0 || length / fused < tensor_size ||
        length > INT64_MAX / tensor_size)
      fail(name, " has an impossible split");
  }
  if (const auto* aliases = entry.if_contains("aliases")) {
    tensor.aliases = json::value_to<std::vector<std::string>>(*aliases);
  }
  if (const auto* value = entry.if_contains("value")) tensor.value = value->to_number<double>();
  if (const auto* resizable = entry.if_contains("resizable"))
    tensor.resizable = resizable->as_bool();
  if (const auto* writer = entry.if_contains("writer")) tensor.writer = writer->to_number<int>();
  return tensor;
}

Manifest from_json(const json::object& root) {
  Manifest manifest{.version = root.at("version").to_number<int>(),
                    .sequence = root.at("sequence").to_number<int32_t>(),
                    .world_size = root.at("world_size").to_number<int>(),
                    .training = root.at("training").as_object(),
                    .user_state = root.at("user_state"),
                    .model_config = std::string(root.at("model_config").as_string())};
  if (const auto* tuning = root.if_contains("fine_tuning"))
    manifest.fine_tuning = FineTuning::from_json(*tuning);
  if (const auto* tag = root.if_contains("tag")) manifest.tag = tag->as_string();
  if (const auto* permanent = root.if_contains("permanent"))
    manifest.permanent = permanent->as_bool();
  manifest.has_extra_state = root.contains("extra_state");
  manifest.has_record = root.contains("record");
  if (const auto* size = root.if_contains("tensor_size"))
    manifest.tensor_size = size->to_number<int>();
  if (manifest.tensor_size < 1 || manifest.tensor_size > manifest.world_size)
    fail("impossible tensor_size");
  for (const auto& [name, entry] : root.at("tensors").as_object()) {
    manifest.tensors.push_back(tensor_from_json(name, entry.as_object(), manifest.tensor_size));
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

std::vector<int64_t> Manifest::writers(const Tensor& tensor, Range range) const {
  if (tensor.writer) return {*tensor.writer};
  std::vector<int64_t> ranks;
  for (int slice = 0; slice < (tensor.split ? tensor_size : 1); ++slice) {
    const Range own = tensor.split ? tensor.split->for_rank(slice).within(range) : range;
    for (int64_t index = own.begin; index < own.end && std::ssize(ranks) < world_size;) {
      const int64_t shard = index / tensor.chunk;
      const int64_t replica = index % tensor.chunk / tensor.share;
      if (shard >= world_size || replica * static_cast<double>(tensor.shards) >= world_size) break;
      ranks.push_back((replica * tensor.shards + shard) * tensor_size + slice);
      index = shard * tensor.chunk + std::min(tensor.chunk, (replica + 1) * tensor.share);
    }
  }
  return ranks;
}

std::string Manifest::encode() const {
  json::object table;
  for (const Tensor& tensor : tensors) {
    json::object entry{{"role", kRoles.at(static_cast<size_t>(tensor.role))},
                       {"dtype", dtype_name(tensor.dtype, tensor.name)},
                       {"shape", json::value_from(tensor.shape)},
                       {"chunk", tensor.chunk}};
    if (tensor.share != tensor.chunk)
      entry.insert({{"share", tensor.share}, {"shards", tensor.shards}});
    if (tensor.split) entry["split"] = {{"dim", tensor.split->dim}, {"fused", tensor.split->fused}};
    if (!tensor.aliases.empty()) entry["aliases"] = json::value_from(tensor.aliases);
    if (tensor.value) entry["value"] = *tensor.value;
    if (tensor.resizable) entry["resizable"] = true;
    if (tensor.writer) entry["writer"] = *tensor.writer;
    if (table.contains(tensor.name))
      fail("two tensors would be saved as ", tensor.name, ". Rename one.");
    table[tensor.name] = std::move(entry);
  }
  json::array parts;
  for (const Part& part : files) parts.push_back(to_json(part));
  json::object root{{"format", "zeroshard"},
                    {"version", version},
                    {"checksum", to_hex(0)},
                    {"sequence", sequence},
                    {"tag", tag},
                    {"permanent", permanent},
                    {"world_size", world_size},
                    {"tensor_size", tensor_size},
                    {"training", training},
                    {"user_state", user_state},
                    {"model_config", model_config},
                    {"tensors", table},
                    {"files", parts}};
  if (!fine_tuning.empty()) root["fine_tuning"] = fine_tuning.to_json();
  if (has_extra_state) root["extra_state"] = true;
  if (has_record) root["record"] = true;
  std::string source = pretty_json(root);
  if (std::ssize(source) > kMostBytes) {
    fail("the checkpoint's manifest would pass its limit of ", kMostBytes,
         " bytes. Save less user state.");
  }
  const std::string checksum = to_hex(hash_bytes(source));
  return source.replace(source.find(kChecksumKey) + kChecksumKey.size(), checksum.size(), checksum);
}

Manifest Manifest::parse(std::string source, const std::string& origin) {
  constexpr const char* kRemedy = " Restore it from a copy, or load an earlier checkpoint.";
  // Remove carriage returns before checking the checksum, because Git and some editors change line
  // endings. No value is affected, since a JSON string cannot contain a raw carriage return.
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
