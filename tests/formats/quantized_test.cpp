#include "device/memory.h"
#include "formats/writers.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

/// Writes a folder that holds these tensors of the layer "0", and loads it into a linear layer.
void load_layer(const std::string& config, const std::map<std::string, Tensor>& tensors) {
  StoredTensors stored;
  for (const auto& [name, values] : tensors) {
    const auto read = [values](std::span<char> out, int64_t first) {
      std::memcpy(out.data(), bytes_of(values).data() + first * values.element_size(), out.size());
    };
    stored.push_back({"0." + name, values.scalar_type(), values.sizes().vec(), read});
  }
  write("model/config.json", config);
  TensorWriter().write_safetensors(scratch() / "model/model.safetensors", stored);
  load_weights(nn::Sequential(nn::Linear(nn::LinearOptions(4, 2).bias(false))),
               scratch() / "model");
}

RANKS_TEST(Formats, CodesThatCannotBeDecodedAreRefusedByName, 1) {
  const Tensor fp8 = torch::ones({2, 4}).to(torch::kFloat8_e4m3fn);
  const Tensor int8 = torch::ones({2, 4}, torch::kChar);
  const Tensor scales = torch::ones({2});
  const std::string fp8_config = R"({"quantization_config": {"quant_method": "fp8"}})";
  EXPECT_ERROR(load_layer(fp8_config, {{"weight", fp8}}), "0.weight_scale_inv", "missing");
  EXPECT_ERROR(load_layer(fp8_config, {{"weight", fp8}, {"weight_scale_inv", scales}}),
               "0.weight_scale_inv", "[1, 1]");
  EXPECT_ERROR(load_layer("{}", {{"weight", fp8}, {"other_scale", scales}}), "FP8", "0.weight");
  EXPECT_ERROR(load_layer(R"({"quantization_config": {"quant_method": "gptq"}})",
                          {{"qweight", int8.to(torch::kInt)}}),
               "gptq", "0.qweight");
  EXPECT_ERROR(load_layer("{}", {{"weight", int8}, {"weight_scale", scales}}), "0.weight",
               "cannot decode");
  const auto with_format = [&](int format) {
    load_layer("{}", {{"weight", int8},
                      {"SCB", scales},
                      {"weight_format", torch::full({}, format, torch::kByte)}});
  };
  EXPECT_ERROR(with_format(2), "0.weight_format", "tiled");
  with_format(0);
  load_layer("{}", {{"weight", fp8}});
}

}  // namespace
}  // namespace zeroshard::test
