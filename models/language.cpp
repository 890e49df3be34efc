#include <ATen/CPUGeneratorImpl.h>

#include "base/fail.h"
#include "device/upload.h"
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

void LanguageModel::finish_building(const Tensor& embedding, bool tied, double deviation,
                                    int64_t max_positions) {
  require_causal(Fields(config()));
  max_positions_ = max_positions;
  tied_ = tied;
  const auto sharded = info(embedding);
  vocabulary_ = sharded ? sharded->unsplit_shape[0] : embedding.size(0);
  head_ = add_level(*this, "lm_head")
              .register_parameter(
                  "weight", tied ? embedding : torch::empty({vocabulary_, embedding.size(1)}));
  if (!tied) torch::nn::init::normal_(head_, 0, deviation);
  if (vocabulary_ == embedding.size(0)) return;
  head_mesh_ = ZeroInit::current_mesh();
  split_parameter(head_, 0);
}

Tensor LanguageModel::logits(const Tensor& hidden) const {
  return join_slices(torch::linear(copy_to_slices(hidden, head_mesh_), head_), vocabulary_,
                     head_mesh_);
}

Tensor LanguageModel::decode(const Tensor& tokens, const DecoderInputs& inputs) {
  const int64_t first = inputs.cache != nullptr ? inputs.cache->length : 0;
  if (tokens.dim() != 2 || tokens.size(1) == 0 || first + tokens.size(1) > max_positions_) {
    fail("the model takes tokens of shape [batch, positions] with 1 to ", max_positions_,
         " positions, but got ", tokens.sizes(),
         first > 0 ? text(" after ", first, " cached ones") : "", ".");
  }
  Tensor hidden = hidden_states(upload(tokens, head_.device()), first, inputs);
  if (inputs.cache != nullptr) inputs.cache->length += tokens.size(1);
  return hidden;
}

Tensor LanguageModel::forward(const Tensor& tokens, const DecoderInputs& inputs) {
  return logits(decode(tokens, inputs));
}

Tensor LanguageModel::loss(const Tensor& tokens, const Tensor& targets,
                           const DecoderInputs& inputs) {
  // Autograd adds a sparse gradient to a dense one in place only if the sparse one arrives first.
  // This alias is older than the embedding's lookup, so backward passes through the alias later.
  const Tensor head = tied_ ? head_.alias() : head_;
  return linear_cross_entropy(decode(tokens, inputs), head, targets);
}

WeightedLoss LanguageModel::weighted_loss(const Tensor& tokens, const Tensor& targets,
                                          const DecoderInputs& inputs) {
  const double labels = count_labels(targets);
  return {loss(tokens, targets, inputs), labels};
}

std::vector<std::vector<int64_t>> LanguageModel::generate(const Tensor& prompts,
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
  const Mesh mesh = options.mesh.value_or(info(head_) ? Mesh() : Mesh::solo());
  const at::Generator generator = at::detail::createCPUGenerator(options.seed);

  std::vector<std::vector<int64_t>> outputs(prompts.size(0));
  const auto finished = [&](const std::vector<int64_t>& output) {
    return std::ssize(output) >= options.max_new_tokens ||
           (!output.empty() && std::ranges::count(options.stop_tokens, output.back()) > 0);
  };
  KvCache cache;
  Tensor context = prompts.to(torch::kCPU, torch::kLong).slice(1, -max_positions_);
  // A rank that has finished keeps running the model until all ranks have finished, because the
  // other ranks gather parameters from its shards.
  while (mesh.any(!std::ranges::all_of(outputs, finished))) {
    if (context.size(1) > max_positions_) {
      context = context.slice(1, -std::max<int64_t>(1, max_positions_ / 2));
      cache = {};
    }
    const Tensor hidden = decode(context.slice(1, cache.length), {options.encoder_states, &cache});
    const Tensor next = choose_tokens(logits(hidden.select(1, -1)), options, generator);
    context = torch::cat({context, next.unsqueeze(1)}, 1);
    for (int64_t row = 0; row < next.size(0); ++row) {
      if (!finished(outputs[row])) outputs[row].push_back(next[row].item<int64_t>());
    }
  }
  return outputs;
}

}  // namespace zeroshard::models
