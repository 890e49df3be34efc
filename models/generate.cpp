#include <ATen/CPUGeneratorImpl.h>

#include "base/fail.h"
#include "layers.h"

namespace zeroshard::models {
namespace {

Tensor choose_tokens(const Tensor& logits, const GenerateOptions& options,
                     const at::Generator& generator) {
  Tensor scores = logits.to(torch::kCPU, torch::kFloat);
  if (options.temperature == 0) return scores.argmax(1);
  if (options.top_k > 0 && options.top_k < scores.size(1)) {
    const Tensor lowest =
        std::get<0>(scores.topk(options.top_k, 1)).narrow(1, options.top_k - 1, 1);
    scores = scores.masked_fill(scores < lowest, -INFINITY);
  }
  return torch::multinomial((scores / options.temperature).softmax(1), 1, false, generator)
      .squeeze(1);
}

}  // namespace

std::vector<std::vector<int64_t>> LanguageModel::generate(const Tensor& prompts,
                                                          const GenerateOptions& options) {
  return generate_padded(prompts, {}, options);
}

std::vector<std::vector<int64_t>> LanguageModel::generate(
    const std::vector<std::vector<int64_t>>& prompts, const GenerateOptions& options) {
  int64_t longest = 0;
  for (const auto& prompt : prompts) {
    if (prompt.empty()) fail("generate was given an empty prompt. Give each at least one token.");
    longest = std::max<int64_t>(longest, std::ssize(prompt));
  }
  const Tensor tokens = torch::zeros({std::ssize(prompts), longest}, torch::kLong);
  const Tensor mask = torch::zeros_like(tokens);
  for (int64_t row = 0; const auto& prompt : prompts) {
    tokens[row].slice(0, -std::ssize(prompt)).copy_(torch::tensor(prompt));
    mask[row++].slice(0, -std::ssize(prompt)).fill_(1);
  }
  return generate_padded(tokens, mask.all().item<bool>() ? Tensor() : mask, options);
}

std::vector<std::vector<int64_t>> LanguageModel::generate_padded(const Tensor& prompts, Tensor mask,
                                                                 const GenerateOptions& options) {
  if (prompts.dim() != 2 || prompts.numel() == 0 || !(options.temperature >= 0)) {
    fail(
        "generate needs prompts of shape [batch, positions] with at least one token, and a "
        "temperature of 0 or more, but got ",
        prompts.sizes(), " and ", options.temperature, ".");
  }
  const ZeroInit::Pause pause;
  const torch::NoGradGuard no_grad;
  const EvaluationMode evaluation(*this);
  const KeepWeights keep;
  const at::Generator generator = at::detail::createCPUGenerator(options.seed);

  std::vector<std::vector<int64_t>> outputs(prompts.size(0));
  const auto finished = [&](const std::vector<int64_t>& output) {
    return std::ssize(output) >= options.max_new_tokens ||
           (!output.empty() && std::ranges::count(options.stop_tokens, output.back()) > 0);
  };
  KvCache cache;
  Tensor context = prompts.to(torch::kCPU, torch::kLong).slice(1, -max_positions_);
  while (!std::ranges::all_of(outputs, finished)) {
    if (context.size(1) > max_positions_) {
      context = context.slice(1, -std::max<int64_t>(1, max_positions_ / 2));
      cache = {};
    }
    DecoderInputs inputs{options.encoder_states, &cache};
    if (mask.defined()) {
      inputs.attention_mask = mask.slice(1, -context.size(1));
      inputs.positions = (inputs.attention_mask.cumsum(1) - 1).clamp_min(0).slice(1, cache.length);
      mask = torch::constant_pad_nd(mask, {0, 1}, 1);
    }
    const Tensor hidden = decode(context.slice(1, cache.length), inputs);
    const Tensor next = choose_tokens(logits(hidden.select(1, -1)), options, generator);
    context = torch::cat({context, next.unsqueeze(1)}, 1);
    for (int64_t row = 0; row < next.size(0); ++row) {
      if (!finished(outputs[row])) outputs[row].push_back(next[row].item<int64_t>());
    }
  }
  return outputs;
}

}  // namespace zeroshard::models
