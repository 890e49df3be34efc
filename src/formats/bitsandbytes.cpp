#include "formats/bitsandbytes.h"

#include <map>
#include <mutex>
#include <regex>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/json.h"
#include "kernels/encoding_math.h"

namespace zeroshard {
namespace {

constexpr std::string_view kStateKey = ".quant_state.bitsandbytes__";
constexpr std::string_view kRowScalesKey = ".SCB";

template <typename T>
std::vector<T> read_values(const StoredTensor& tensor, Range range) {
  // The packed codes may be stored under a wider type, whose elements hold several bytes.
  const int64_t per_element = tensor.element_bytes() / static_cast<int64_t>(sizeof(T));
  const int64_t skipped = range.begin % per_element;
  std::vector<T> values(round_up(skipped + range.size(), per_element));
  tensor.read({reinterpret_cast<char*>(values.data()), values.size() * sizeof(T)},
              range.begin / per_element);
  values.erase(values.begin(), values.begin() + skipped);
  return values;
}

std::span<float> floats_in(std::span<char> bytes) {
  return {reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)};
}

/// The tensors of a folder by name. Each is taken out when it is used.
struct Parts {
  StoredTensor take(const std::string& name, std::optional<at::ScalarType> dtype, int64_t bytes) {
    const auto node = by_name.extract(name);
    if (node.empty() || node.mapped().dtype != dtype.value_or(node.mapped().dtype) ||
        node.mapped().bytes() < bytes) {
      fail(folder, " is quantized, but ", name,
           " is missing or has the wrong type or size. Download the model again.");
    }
    return node.mapped();
  }

  fs::path folder;
  std::map<std::string, StoredTensor> by_name;
};

using ReadScales = std::function<std::vector<float>(Range blocks)>;

/// Under double quantization, the scales are themselves codes of 8 bits.
ReadScales nested_scales(Parts& parts, const std::string& name, int64_t blocks, int64_t run,
                         float offset) {
  return [codes = parts.take(name + ".absmax", at::kByte, blocks),
          outer = parts.take(name + ".nested_absmax", at::kFloat, 4 * ceil_div(blocks, run)),
          book = read_values<float>(parts.take(name + ".nested_quant_map", at::kFloat, 1024),
                                    {0, 256}),
          run, offset](Range wanted) {
    const int64_t first = wanted.begin / run;
    const auto factors = read_values<float>(outer, {first, ceil_div(wanted.end, run)});
    std::vector<float> scales;
    for (int64_t block = wanted.begin; const uint8_t code : read_values<uint8_t>(codes, wanted))
      scales.push_back(book[code] * factors[block++ / run - first] + offset);
    return scales;
  };
}

StoredTensor decode_4bit(Parts& parts, const std::string& name, const StoredTensor& described) {
  constexpr int64_t kLongestState = 1 << 16;
  const auto bytes = read_values<char>(described, {0, std::min(described.bytes(), kLongestState)});
  const json::value state = parse_json({bytes.data(), bytes.size()}, described.name);
  const auto shape = json::value_to<Shape>(state.at("shape"));
  const int64_t numel = checked_bytes(shape, at::kByte, name);
  const auto size_of = [&](const char* key) {
    const auto size = state.at(key).to_number<int32_t>();
    if (size < 1) fail(described.name, " has the ", key, " ", size, ". Download the model again.");
    return int64_t{size};
  };
  const int64_t block = size_of("blocksize");
  const int64_t blocks = ceil_div(numel, block);
  ReadScales read_scales;
  if (state.as_object().contains("nested_offset")) {
    read_scales = nested_scales(parts, name, blocks, size_of("nested_blocksize"),
                                state.at("nested_offset").to_number<float>());
  } else {
    read_scales = [stored = parts.take(name + ".absmax", at::kFloat, 4 * blocks)](Range wanted) {
      return read_values<float>(stored, wanted);
    };
  }
  const auto read =
      [packed = parts.take(name, std::nullopt, ceil_div(numel, 2)),
       book = read_values<float>(parts.take(name + ".quant_map", at::kFloat, 64), {0, 16}),
       read_scales, block](std::span<char> out, int64_t first) {
        const std::span<float> values = floats_in(out);
        const int64_t end = first + std::ssize(values);
        const auto codes = read_values<uint8_t>(packed, {first / 2, ceil_div(end, 2)});
        int64_t i = first;
        for (const float scale : read_scales({first / block, ceil_div(end, block)})) {
          for (const int64_t last = std::min(end, (i / block + 1) * block); i < last; ++i)
            values[i - first] = book[codes[i / 2 - first / 2] >> (i % 2 == 0 ? 4 : 0) & 15] * scale;
        }
      };
  return {name, at::kFloat, shape, read};
}

StoredTensor decode_8bit(Parts& parts, const std::string& layer) {
  const StoredTensor codes = parts.take(layer + ".weight", at::kChar, 1);
  const int64_t rows = codes.shape.empty() ? 1 : codes.shape.front();
  if (const auto format = parts.by_name.extract(layer + ".weight_format");
      format && format.mapped().numel() > 0 &&
      read_values<uint8_t>(format.mapped(), {0, 1})[0] != 0) {
    fail(parts.folder, ": ", format.key(),
         " says that the int8 codes are in a GPU's tiled layout, which zeroshard cannot decode. "
         "Load the model's unquantized weights, or quantize them again with a newer bitsandbytes.");
  }
  const auto read = [codes, width = codes.numel() / rows,
                     stored = parts.take(text(layer, kRowScalesKey), at::kFloat, 4 * rows)](
                        std::span<char> out, int64_t first) {
    const std::span<float> values = floats_in(out);
    const int64_t end = first + std::ssize(values);
    const auto scales = read_values<float>(stored, {first / width, ceil_div(end, width)});
    for (int64_t i = first; const uint8_t code : read_values<uint8_t>(codes, {first, end})) {
      values[i - first] =
          decode_value<Encoding::Kind::kInt8>(code, scales[i / width - first / width]);
      ++i;
    }
  };
  return {codes.name, at::kFloat, codes.shape, read};
}

/// Any range of a transposed matrix needs all of the stored one, so the latest matrix is kept.
struct LatestMatrix {
  std::mutex mutex;
  std::string name;
  at::Tensor values;
};

StoredTensor transposed(const StoredTensor& stored, const std::shared_ptr<LatestMatrix>& latest) {
  const auto read = [stored, latest](std::span<char> out, int64_t first) {
    const std::scoped_lock lock(latest->mutex);
    if (latest->name != stored.name) {
      const at::Tensor matrix = at::empty(stored.shape, at::kFloat);
      stored.read_into(matrix);
      latest->values = matrix.t().contiguous();
      latest->name = stored.name;
    }
    std::memcpy(out.data(), latest->values.const_data_ptr<float>() + first, out.size());
  };
  return {stored.name, at::kFloat, {stored.shape.rbegin(), stored.shape.rend()}, read};
}

// bitsandbytes stores every weight as [out, in], but transformers' Conv1D layers use [in, out].

/// Whether the model, or a part of it such as its decoder, has Conv1D layers.
bool has_conv1d(const json::object& config) {
  return std::ranges::any_of(config, [](const json::key_value_pair& item) {
    const json::value& value = item.value();
    if (value.is_object()) return has_conv1d(value.get_object());
    return item.key() == "model_type" &&
           (value == "gpt2" || value == "openai-gpt" || value == "imagegpt" ||
            value == "decision_transformer" || value == "clvp_decoder");
  });
}

bool has_conv1d(const fs::path& folder) {
  return fs::exists(folder / "config.json") &&
         has_conv1d(read_relaxed_json(folder / "config.json"));
}

bool is_conv1d(const StoredTensor& weight) {
  static const std::regex kName(R"((.*\.)?(c_attn|q_attn|c_proj|c_fc)\.weight)");
  return weight.shape.size() == 2 && std::regex_match(weight.name, kName);
}

}  // namespace

StoredTensors decode_bitsandbytes(StoredTensors tensors, const fs::path& folder) try {
  const auto marks_a_weight = [](const StoredTensor& tensor) {
    return tensor.name.find(kStateKey) != std::string::npos || tensor.name.ends_with(kRowScalesKey);
  };
  if (std::ranges::none_of(tensors, marks_a_weight)) return tensors;
  Parts parts{folder};
  for (const StoredTensor& tensor : tensors) parts.by_name[tensor.name] = tensor;
  const auto latest = has_conv1d(folder) ? std::make_shared<LatestMatrix>() : nullptr;
  StoredTensors decoded;
  for (const StoredTensor& tensor : tensors) {
    if (!marks_a_weight(tensor)) continue;
    const std::string& name = tensor.name;
    const StoredTensor weight =
        name.ends_with(kRowScalesKey)
            ? decode_8bit(parts, name.substr(0, name.size() - kRowScalesKey.size()))
            : decode_4bit(parts, name.substr(0, name.find(kStateKey)),
                          parts.take(name, at::kByte, 1));
    decoded.push_back(latest && is_conv1d(weight) ? transposed(weight, latest) : weight);
  }
  for (auto& [name, tensor] : parts.by_name) decoded.push_back(std::move(tensor));
  return decoded;
} catch (const boost::system::system_error& error) {
  fail(folder, " has a malformed quant_state (", error.code().message(),
       "). Download the model again.");
}

}  // namespace zeroshard
