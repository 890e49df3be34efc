#include "formats/scaled_codes.h"

#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <set>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "base/fail.h"

namespace zeroshard {
namespace {

using CodeKind = Encoding::Kind;
using Levels = std::array<float, 256>;

constexpr int64_t kUsualFp8Block = 128;
constexpr int64_t kMxBlock = 32;
constexpr int64_t kNvBlock = 16;

template <typename Level>
Levels table_of(const Level& level) {
  Levels levels{};
  for (int code = 0; code < 256; ++code) levels[code] = level(static_cast<uint8_t>(code));
  return levels;
}

/// What each byte of a tensor of this dtype stands for. A plain byte is a power of two.
const Levels& levels_of(at::ScalarType dtype) {
  static const Levels kE4m3 = table_of([](uint8_t code) -> float {
    return c10::Float8_e4m3fn(code, c10::Float8_e4m3fn::from_bits());
  });
  static const Levels kE5m2 = table_of(
      [](uint8_t code) -> float { return c10::Float8_e5m2(code, c10::Float8_e5m2::from_bits()); });
  static const Levels kE8m0 = table_of([](uint8_t code) { return std::ldexp(1.0F, code - 127); });
  return dtype == at::kFloat8_e4m3fn ? kE4m3 : dtype == at::kFloat8_e5m2 ? kE5m2 : kE8m0;
}

/// Element `index` of an array of 4-bit codes, of which the first is in a byte's low half.
float fp4_level_at(const uint8_t* codes, int64_t index) {
  static const Levels kLevels = table_of([](uint8_t code) { return float_level<2, 1>(code); });
  return kLevels[codes[index / 2] >> index % 2 * 4 & 15];
}

std::vector<uint8_t> bytes_in(const StoredTensor& tensor, Range range) {
  std::vector<uint8_t> bytes(range.size());
  tensor.read({reinterpret_cast<char*>(bytes.data()), bytes.size()}, range.begin);
  return bytes;
}

std::vector<float> scales_in(const StoredTensor& tensor, Range range) {
  std::vector<float> scales(range.size());
  if (tensor.element_bytes() > 1) {
    tensor.read_into(at::from_blob(scales.data(), {range.size()}, at::kFloat), range.begin);
    return scales;
  }
  const Levels& levels = levels_of(tensor.dtype);
  std::ranges::transform(bytes_in(tensor, range), scales.begin(),
                         [&](uint8_t code) { return levels[code]; });
  return scales;
}

bool is_fp8(const StoredTensor& tensor) {
  return tensor.dtype == at::kFloat8_e4m3fn || tensor.dtype == at::kFloat8_e5m2;
}

/// A matrix, or a stack of matrices, with one scale for each block. Blocks at the edges may be cut.
struct BlockScaled {
  int64_t rows() const { return shape[shape.size() - 2]; }
  int64_t columns() const { return shape.back(); }
  Shape grid() const {
    Shape sizes = shape;
    sizes[shape.size() - 2] = ceil_div(rows(), block_rows);
    sizes.back() = ceil_div(columns(), block_columns);
    return sizes;
  }

  void read(std::span<char> out, int64_t first) const {
    auto* values = reinterpret_cast<float*>(out.data());
    const int64_t end = first + std::ssize(out) / 4;
    if (end == first) return;
    const int64_t grid_rows = ceil_div(rows(), block_rows);
    const int64_t grid_columns = ceil_div(columns(), block_columns);
    const auto first_scale_of_row = [&](int64_t index) {
      const int64_t row = index / columns();
      return (row / rows() * grid_rows + row % rows() / block_rows) * grid_columns;
    };
    const int64_t first_scale = first_scale_of_row(first);
    const std::vector<float> factors =
        scales_in(scales, {first_scale, first_scale_of_row(end - 1) + grid_columns});
    const float common = common_scale ? scales_in(*common_scale, {0, 1}).front() : 1;
    const bool is_packed = !is_fp8(codes);
    const std::vector<uint8_t> bytes =
        bytes_in(codes, is_packed ? Range{first / 2, ceil_div(end, 2)} : Range{first, end});
    const Levels& levels = levels_of(codes.dtype);
    for (int64_t i = first; i < end;) {
      const int64_t column = i % columns();
      const float scale =
          factors[first_scale_of_row(i) - first_scale + column / block_columns] * common;
      const int64_t last =
          std::min({end, i + block_columns - column % block_columns, i + columns() - column});
      for (; i < last; ++i) {
        values[i - first] = scale * (is_packed ? fp4_level_at(bytes.data(), i - first / 2 * 2)
                                               : levels[bytes[i - first]]);
      }
    }
  }

  /// The encoding whose blocks lie within these.
  std::optional<Encoding> encoding() const {
    const int64_t block = std::gcd(std::gcd(columns(), block_columns), kUsualFp8Block);
    if (codes.dtype == at::kFloat8_e5m2 || block < 8) return std::nullopt;
    return Encoding{is_fp8(codes) ? CodeKind::kFp8 : CodeKind::kFp4, block};
  }

  StoredTensor codes;
  Shape shape;  // Of the values.
  StoredTensor scales;
  int64_t block_rows = 1;
  int64_t block_columns = 1;
  std::optional<StoredTensor> common_scale;
};

/// gpt-oss stores an expert as [out, in] and uses it as [in, out], so any range of its values needs
/// all of its codes. The codes of the latest experts are kept, one for each thread.
class RecentExperts {
 public:
  struct Expert {
    std::string stack;
    int64_t index;
    std::vector<uint8_t> codes;
    std::vector<float> scales;
  };

  std::shared_ptr<const Expert> get(const StoredTensor& blocks, const StoredTensor& scales,
                                    int64_t index) {
    const std::scoped_lock lock(mutex_);
    for (const auto& expert : recent_) {
      if (expert->index == index && expert->stack == blocks.name) return expert;
    }
    if (std::ssize(recent_) > std::min(at::get_num_threads(), kMostKept)) recent_.pop_front();
    const auto own = [&](const StoredTensor& tensor) {
      const int64_t size = tensor.numel() / tensor.shape[0];
      return Range{index * size, (index + 1) * size};
    };
    return recent_.emplace_back(std::make_shared<Expert>(
        Expert{blocks.name, index, bytes_in(blocks, own(blocks)), scales_in(scales, own(scales))}));
  }

 private:
  static constexpr int kMostKept = 8;
  std::mutex mutex_;
  std::deque<std::shared_ptr<const Expert>> recent_;
};

/// Pairs a folder's codes with their scales.
class ScaledFolder {
 public:
  ScaledFolder(const StoredTensors& tensors, json::object settings, fs::path folder)
      : settings_(std::move(settings)), folder_(std::move(folder)) {
    for (const StoredTensor& tensor : tensors) by_name_[tensor.name] = &tensor;
  }

  /// Returns nullopt for a tensor that holds no codes.
  std::optional<StoredTensor> decode(const StoredTensor& tensor) {
    if (tensor.name.ends_with("_blocks") && tensor.dtype == at::kByte && tensor.shape.size() == 4)
      return decode_gpt_oss(tensor);
    const std::string last = tensor.name.substr(layer_of(tensor.name).size());
    if (tensor.shape.size() < 2 || tensor.numel() == 0 || tensor.element_bytes() > 1 ||
        last.find("scale") != std::string::npos)
      return std::nullopt;
    if (tensor.dtype == at::kByte && (has(tensor.name + "_scale_2") || is_method("modelopt")))
      return decode_nvfp4(tensor);
    return is_fp8(tensor) || (tensor.dtype == at::kChar && names_fp8()) ? decode_fp8(tensor)
                                                                        : std::nullopt;
  }

  /// Whether the tensor is the scales of a decoded weight, or is only for quantized activations.
  bool is_used_up(const std::string& name) const {
    const auto ends_name = [&](const char* suffix) { return name.ends_with(suffix); };
    return used_.contains(name) ||
           (!used_.empty() &&
            std::ranges::any_of(
                std::array{"activation_scale", ".input_scale", ".k_scale", ".v_scale"}, ends_name));
  }

  /// Throws if the tensor is a scale that would be left out of its weight.
  void refuse_if_unused_scale(const std::string& name) const {
    if (name.ends_with("weight_scale_inv") || name.ends_with("weight_scale_2") ||
        name.ends_with("pre_quant_scale") || (name.ends_with("_proj_scales") && is_method("mxfp4")))
      fail(folder_, ": ", name, " is a scale for which there are no FP8 or FP4 codes. ", kRemedy);
  }

 private:
  static constexpr const char* kRemedy =
      "Download the model again, or load its unquantized weights.";

  static std::string layer_of(const std::string& name) {
    return name.substr(0, name.rfind('.') + 1);
  }
  bool has(const std::string& name) const { return by_name_.contains(name); }
  bool is_method(const char* method) const {
    return settings_.contains("quant_method") && settings_.at("quant_method") == method;
  }
  bool names_fp8() const { return is_method("fp8") || is_method("mxfp8"); }

  const StoredTensor& take(const std::string& name, const StoredTensor& codes) {
    if (!has(name))
      fail(folder_, ": ", codes.name, " holds codes, but their scales ", name, " are missing. ",
           kRemedy);
    used_.insert(name);
    return *by_name_.at(name);
  }

  void require_shape(const StoredTensor& scales, const Shape& shape,
                     const StoredTensor& codes) const {
    if (!at::isFloatingType(scales.dtype) && scales.dtype != at::kByte)
      fail(folder_, ": ", scales.name, " is ", scales.dtype, ", which is no type of a scale. ",
           kRemedy);
    if (scales.shape == shape || element_count(shape) * scales.numel() == 1) return;
    fail(folder_, ": ", scales.name, " is ", scales.dtype, " [", listing(scales.shape),
         "], but the codes in ", codes.name, " need scales of the shape [", listing(shape), "]. ",
         kRemedy);
  }

  /// Nullopt if the config names no block size.
  std::optional<Shape> stated_block() const {
    const json::value* sizes = settings_.if_contains("weight_block_size");
    if (sizes == nullptr || sizes->is_null()) return std::nullopt;
    const auto block = json::try_value_to<Shape>(*sizes);
    if (!block || block->size() != 2 || std::ranges::min(*block) < 1 ||
        std::ranges::max(*block) > INT32_MAX)
      fail(folder_, ": \"weight_block_size\" is ", *sizes, ". Write two sizes there.");
    return *block;
  }

  static StoredTensor decoded(const BlockScaled& weight) {
    return {.name = weight.codes.name,
            .shape = weight.shape,
            .read = [weight](std::span<char> out, int64_t first) { weight.read(out, first); },
            .aliases = weight.codes.aliases,
            .codes = weight.encoding()};
  }

  std::optional<StoredTensor> decode_fp8(const StoredTensor& codes) {
    const std::array names{codes.name + "_scale_inv", codes.name + "_scale",
                           layer_of(codes.name) + "scale", layer_of(codes.name) + "qscale_weight"};
    const auto found = std::ranges::find_if(names, [&](const auto& name) { return has(name); });
    // FP8 with no scales and no config is a model's own dtype.
    if (found == names.end() && settings_.empty()) return std::nullopt;
    BlockScaled weight{codes, codes.shape, take(found != names.end() ? *found : names[0], codes)};
    const Shape usual = is_method("mxfp8") ? Shape{1, kMxBlock} : Shape(2, kUsualFp8Block);
    const Shape block = is_fp8(codes) ? stated_block().value_or(usual) : Shape{1, kMxBlock};
    if (!is_fp8(codes)) weight.shape.back() *= 2;
    // Beside blocks, there may be one scale for each matrix, or for each row.
    const int64_t matrices = element_count(weight.shape) / weight.rows() / weight.columns();
    const int64_t count = weight.scales.numel();
    const bool is_for_matrix = count == matrices && weight.scales.shape.size() < codes.shape.size();
    const bool is_for_row = !stated_block() && count == matrices * weight.rows() &&
                            !weight.scales.shape.empty() && weight.scales.shape.back() == 1;
    const bool has_blocks = !is_for_matrix && !is_for_row && (count > 1 || stated_block());
    weight.block_rows = has_blocks ? block[0] : is_for_row ? 1 : weight.rows();
    weight.block_columns = has_blocks ? block[1] : weight.columns();
    require_shape(weight.scales, is_for_matrix ? weight.scales.shape : weight.grid(), codes);
    return decoded(weight);
  }

  StoredTensor decode_nvfp4(const StoredTensor& codes) {
    BlockScaled weight{codes, codes.shape, take(codes.name + "_scale", codes), 1, kNvBlock};
    weight.shape.back() *= 2;
    weight.common_scale = take(codes.name + "_scale_2", codes);
    require_shape(weight.scales, weight.grid(), codes);
    require_shape(*weight.common_scale, {}, codes);
    return decoded(weight);
  }

  StoredTensor decode_gpt_oss(const StoredTensor& blocks) {
    const std::string name = blocks.name.substr(0, blocks.name.rfind('_'));
    const StoredTensor& scales = take(name + "_scales", blocks);
    if (blocks.shape[3] != kMxBlock / 2 || blocks.numel() == 0) {
      fail(folder_, ": ", blocks.name, " has the shape [", listing(blocks.shape),
           "], but a block of MXFP4 has 16 bytes. ", kRemedy);
    }
    require_shape(scales, {blocks.shape.begin(), blocks.shape.end() - 1}, blocks);
    const int64_t outputs = blocks.shape[1];
    const int64_t inputs = blocks.shape[2] * kMxBlock;
    const auto read = [=, recent = recent_](std::span<char> out, int64_t first) {
      auto* values = reinterpret_cast<float*>(out.data());
      for (int64_t i = first, end = first + std::ssize(out) / 4; i < end;) {
        const auto expert = recent->get(blocks, scales, i / outputs / inputs);
        const int64_t input = i / outputs % inputs;
        for (int64_t output = i % outputs; output < outputs && i < end; ++output, ++i) {
          const int64_t stored = output * inputs + input;
          *values++ =
              fp4_level_at(expert->codes.data(), stored) * expert->scales[stored / kMxBlock];
        }
      }
    };
    return {.name = name,
            .shape = {blocks.shape[0], inputs, outputs},
            .read = read,
            .codes = Encoding{CodeKind::kFp4, kMxBlock, outputs}};
  }

  json::object settings_;
  fs::path folder_;
  std::map<std::string, const StoredTensor*> by_name_;
  std::set<std::string> used_;
  std::shared_ptr<RecentExperts> recent_ = std::make_shared<RecentExperts>();
};

}  // namespace

StoredTensors decode_scaled_codes(const StoredTensors& tensors, const json::object& settings,
                                  const fs::path& folder) {
  ScaledFolder scaled(tensors, settings, folder);
  StoredTensors decoded;
  decoded.reserve(tensors.size());
  for (const StoredTensor& tensor : tensors)
    decoded.push_back(scaled.decode(tensor).value_or(tensor));
  std::erase_if(decoded, [&](const StoredTensor& each) { return scaled.is_used_up(each.name); });
  for (const StoredTensor& tensor : decoded) scaled.refuse_if_unused_scale(tensor.name);
  return decoded;
}

}  // namespace zeroshard
