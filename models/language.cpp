#include "base/fail.h"
#include "device/upload.h"
#include "layers.h"

namespace zeroshard::models {
namespace {

/// Returns the inputs on `device`, with a mask that says which keys each query sees. The mask stays
/// undefined if attention is simply causal.
DecoderInputs with_full_mask(DecoderInputs inputs, const Tensor& tokens, int64_t cached,
                             at::Device device) {
  Tensor& mask = inputs.attention_mask;
  Tensor& positions = inputs.positions;
  if (!mask.defined() && !positions.defined()) return inputs;
  const int64_t rows = tokens.size(0);
  const int64_t count = tokens.size(1);
  if (mask.defined() && mask.sizes() != at::IntArrayRef{rows, cached + count}) {
    fail("the attention mask has the shape ", mask.sizes(), ", and needs [", rows, ", ",
         cached + count, "]: one entry for each token, including those in the cache.");
  }
  if (positions.defined()) {
    if (positions.is_floating_point() ||
        (positions.sizes() != tokens.sizes() && positions.sizes() != at::IntArrayRef{1, count})) {
      fail("the positions are ", positions.scalar_type(), " of shape ", positions.sizes(),
           ". Give integers of the tokens' shape, ", tokens.sizes(), ".");
    }
    positions = upload(positions, device, torch::kLong);
  }
  if (!mask.defined() && cached > 0) return inputs;
  const Tensor keys = torch::arange(cached + count, at::TensorOptions(torch::kLong).device(device));
  const Tensor queries = keys.slice(0, cached).unsqueeze(1);
  Tensor allowed;
  if (mask.defined()) {
    // A padding token sees itself, because attention to no key at all would give NaN.
    allowed = (upload(mask, device) != 0).unsqueeze(1) | (keys == queries);
  } else {
    const Tensor sequences = (positions - positions.roll(1, 1) != 1).cumsum(1);
    allowed = sequences.unsqueeze(1) == sequences.unsqueeze(2);
  }
  mask = (allowed & (keys <= queries)).unsqueeze(1);
  return inputs;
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

Tensor LanguageModel::decode(const Tensor& tokens, const DecoderInputs& inputs,
                             SequenceSplit* split) {
  const int64_t first = inputs.cache != nullptr ? inputs.cache->length : 0;
  if (tokens.dim() != 2 || tokens.size(1) == 0 || first + tokens.size(1) > max_positions_) {
    fail("the model takes tokens of shape [batch, positions] with 1 to ", max_positions_,
         " positions, but got ", tokens.sizes(),
         first > 0 ? text(" after ", first, " cached ones") : "", ".");
  }
  const Tensor placed = upload(tokens, head_.device());
  DecoderInputs own = with_full_mask(inputs, tokens, first, head_.device());
  SequenceSplit parts;
  if (split != nullptr && inputs.cache == nullptr)
    parts = *split = {head_, tokens.size(1), {placed}};
  if (parts.size() > 1) {
    if (!own.positions.defined())
      own.positions =
          torch::arange(tokens.size(1), placed.options().dtype(torch::kLong)).unsqueeze(0);
    own.positions = parts.cut(own.positions, 1);
  }
  Tensor hidden = hidden_states(parts.cut(placed, 1), first, own, parts);
  if (inputs.cache != nullptr) inputs.cache->length += tokens.size(1);
  return hidden;
}

Tensor LanguageModel::forward(const Tensor& tokens, const DecoderInputs& inputs) {
  SequenceSplit split;
  const Tensor hidden = decode(tokens, inputs, &split);
  return logits(split.join(hidden, 1));
}

Tensor LanguageModel::loss(const Tensor& tokens, const Tensor& targets,
                           const DecoderInputs& inputs) {
  // Autograd adds a sparse gradient to a dense one in place only if the sparse one arrives first.
  // This alias is older than the embedding's lookup, so backward passes through the alias later.
  const Tensor head = tied_ ? head_.alias() : head_;
  SequenceSplit split;
  const Tensor hidden = decode(tokens, inputs, &split);
  if (split.size() == 1) return linear_cross_entropy(hidden, head, targets);
  if (targets.numel() != tokens.numel())
    fail("the tokens have the shape ", tokens.sizes(), ", but the targets ", targets.sizes(),
         ". Give one for each token.");
  const Tensor all = upload(targets, head_.device()).reshape(tokens.sizes());
  const Tensor own = split.cut(all, 1, -100);
  return split.sum(linear_cross_entropy(hidden, head, own) * own.ne(-100).sum()) /
         all.ne(-100).sum().clamp_min(1);
}

WeightedLoss LanguageModel::weighted_loss(const Tensor& tokens, const Tensor& targets,
                                          const DecoderInputs& inputs) {
  const double labels = count_labels(targets);
  return {loss(tokens, targets, inputs), labels};
}

}  // namespace zeroshard::models
