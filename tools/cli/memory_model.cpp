#include "memory_model.h"

#include <boost/algorithm/string/predicate.hpp>

#include "device/capacity.h"
#include "display.h"
#include "kernels/encoding_math.h"
#include "model/model_parameter.h"
#include "optim/muon.h"

namespace zeroshard::cli {
namespace {

using Parameter = Census::Parameter;

bool contains(const std::string& name, const char* part) { return boost::contains(name, part); }
int64_t width_of(at::ScalarType dtype) { return static_cast<int64_t>(at::elementSize(dtype)); }

bool is_quantized(const Parameter& each, const TrainingPlan& plan) {
  return each.is_linear && !each.is_trained &&
         plan.quantize_frozen.value_or(Quantization::kNone) != Quantization::kNone;
}

bool is_divided(const Parameter& each, const TrainingPlan& plan) {
  return each.is_expert_stack() && plan.expert_size > 1;
}

bool stays_whole(const Parameter& each, const TrainingPlan& plan, int64_t& kept_elements) {
  if (is_divided(each, plan)) return false;
  return is_quantized(each, plan) ? !plan.reshard_weights
                                  : plan.keeps_whole(each.shape, kept_elements);
}

/// The elements that a rank computes with.
int64_t used_elements(const Parameter& each, const TrainingPlan& plan) {
  return is_divided(each, plan) ? each.numel / plan.expert_size : each.numel;
}

/// The size of so many elements of the parameter, as they are kept and gathered.
int64_t stored_bytes(const Parameter& each, int64_t numel, const TrainingPlan& plan) {
  if (!is_quantized(each, plan)) return numel * width_of(plan.compute_dtype);
  return (plan.quantize_frozen == Quantization::kNf4 ? Encoding{Encoding::Kind::kNf4, kNf4Block}
          : plan.quantize_frozen == Quantization::kInt8
              ? Encoding{Encoding::Kind::kInt8, each.shape.back()}
              : Encoding{Encoding::Kind::kFp8, 128})
      .bytes_for(numel);
}

/// The bytes that forward keeps for backward because of this parameter's layer, for each token.
int64_t saved_for_token(const Parameter& each, const Census& census, const Setting& setting) {
  const int64_t narrow = width_of(setting.plan.compute_dtype);
  const std::string& name = each.name;
  // Each of a token's experts keeps the inputs and the outputs of its products.
  if (each.is_expert_stack())
    return narrow * census.experts_for_token * (each.shape[1] + each.shape[2] * 3 / 2);
  if (!name.ends_with(".weight") || contains(name, "cross")) return 0;
  // A tiled function keeps only its input. The norm before attention has its output kept as well.
  const bool is_before_mlp = contains(name, "post_attention_layernorm") || contains(name, ".ln_2");
  if (setting.plan.sequences.tiled_mlp == true) {
    if (contains(name, "mlp.")) return 0;
    if (is_before_mlp) return narrow * each.numel;
    if (contains(name, "norm")) return 2 * narrow * each.numel;
  }
  // A normalization keeps its input, and the next layer keeps its output. RMSNorm also keeps the
  // values before their scaling, and works in fp32.
  if (contains(name, ".ln_")) return 2 * narrow * each.numel;
  if (contains(name, "norm")) return (4 + (each.is_trained ? 4 : 0) + narrow) * each.numel;
  if (!each.is_linear) return 0;
  // One side of a block's matrix is the model's width. What is kept lies on the other side.
  const bool is_down = contains(name, "down_proj") || contains(name, "mlp.c_proj");
  int64_t bytes =
      is_down && !each.is_trained && !each.is_adapted ? 0 : narrow * each.numel / census.width;
  if (contains(name, "c_proj") && census.has_residual_dropout)
    bytes += census.width * (setting.on_cpu ? narrow : 1);
  // With dropout, the CPU's attention keeps three fp32 matrices of scores, and its scaled inputs.
  if (contains(name, "attn.c_proj") && census.has_attention_dropout && setting.on_cpu)
    bytes += 4 * (3 * census.heads * setting.length + 2 * census.width);
  return bytes;
}

struct Activations {
  int64_t blocks = 0;     // What the blocks keep for backward.
  int64_t one_block = 0;  // What one block keeps.
  int64_t logits = 0;
  int64_t transient = 0;  // What one block's backward pass needs beside all that.
  int64_t offloaded = 0;  // The blocks' inputs that wait in host memory.
};

Activations predict_activations(const Census& census, const Setting& setting) {
  Activations found;
  if (census.positions == 0) return found;
  const int64_t tokens =
      setting.plan.micro_batch.value_or(1) * ceil_div(setting.length, setting.sequence_size());
  const int64_t narrow = width_of(setting.plan.compute_dtype);
  int64_t layers = 0;
  int64_t last_norm = 0;
  for (const Parameter& each : census.parameters) {
    const int64_t bytes = tokens * saved_for_token(each, census, setting);
    found.blocks += bytes;
    if (each.name == "model.norm.weight" || contains(each.name, ".ln_f.weight")) last_norm = bytes;
    if (contains(each.name, ".0.")) found.one_block += bytes;
    if (each.name.ends_with("input_layernorm.weight") || each.name.ends_with("ln_1.weight"))
      ++layers;
    if (!each.is_head) continue;
    // linear_cross_entropy keeps some pieces of the logits, and works on one more.
    const int64_t all = tokens * each.shape[0];
    // A tiled loss has one tile's logits and their gradient, and keeps the head's gradient in fp32.
    if (setting.plan.sequences.tiled_loss == true) {
      const int64_t tile = std::min(all, each.numel);
      found.logits = narrow * (tokens * census.width + (setting.on_cpu ? 1 : 2) * tile) +
                     (each.is_trained && narrow < 4 ? 4 * each.numel : 0);
      continue;
    }
    // transformers' loss keeps all of them, and has two more copies in fp32 at its peak.
    if (census.experts > 0) {
      found.logits = (narrow + 12) * all;
      continue;
    }
    const int64_t piece = std::min(
        all, tokens * round_up((int64_t{1} << (setting.on_cpu ? 19 : 26)) / tokens + 1, 1024));
    const int64_t room = std::max<int64_t>(each.numel, 1 << 24);
    found.logits = narrow * (all <= room ? all + piece : room / piece * piece + 2 * piece) +
                   (4 + narrow) * tokens * census.width;
  }
  const int64_t hidden = tokens * census.width * narrow;
  if (setting.recomputes_blocks()) found.blocks += layers * (hidden - found.one_block);
  if (setting.offloads_activations() && !setting.on_cpu) {
    found.offloaded = layers * hidden;
    // One input is in use, and the next is on its way.
    found.blocks -= std::max<int64_t>(0, layers - 2) * hidden;
  }
  // Backward has freed the last norm's activations when it comes to the blocks.
  const int64_t gradients =
      std::max(found.one_block / 2, 4 * hidden + (setting.sequence_size() > 1 ? hidden / 2 : 0));
  found.transient = (setting.recomputes_blocks() ? found.one_block : 0) + gradients - last_norm;
  return found;
}

/// Sums and maxima over the parameters. They count elements unless they say otherwise.
struct Totals {
  ModelSizes sizes;
  int64_t trained = 0;
  int64_t trained_here = 0;  // In this rank's shards.
  int64_t largest_trained = 0;
  int64_t largest_in_block = 0;
  int64_t head = 0;            // The bytes of the head's whole gradient.
  int64_t decoded = 0;         // The bytes of the largest quantized weight, when it is in use.
  double bytes_in_blocks = 0;  // For each element of a block's weights, as they are gathered.
};

Totals totals_of(const Census& census, const TrainingPlan& plan) {
  const int64_t narrow = width_of(plan.compute_dtype);
  Totals totals{.bytes_in_blocks = static_cast<double>(narrow)};
  for (const Parameter& each : census.parameters) {
    int64_t& largest = each.is_tied ? totals.sizes.largest_tied : totals.sizes.largest_untied;
    const int64_t used = used_elements(each, plan);
    largest = std::max(largest, used);
    totals.sizes.total += used;
    if (each.is_linear) totals.largest_in_block = std::max(totals.largest_in_block, used);
    if (is_quantized(each, plan)) {
      totals.decoded =
          std::max(totals.decoded,
                   narrow * (each.is_expert_stack() ? each.numel / each.shape[0] : each.numel));
      totals.bytes_in_blocks = static_cast<double>(stored_bytes(each, each.numel, plan)) /
                               static_cast<double>(each.numel);
    }
    if (!each.is_trained) continue;
    totals.trained += used;
    totals.trained_here += Partition::of(each.shape, plan.shard_size).chunk;
    totals.largest_trained = std::max(totals.largest_trained, used);
    if (each.is_head) totals.head = narrow * each.numel;
  }
  return totals;
}

}  // namespace

Census Census::take(const models::ModelConfig& config, const Mesh& mesh, at::Device device,
                    const SettingFlags& flags) {
  const auto model = models::from_config(config, {.init = {.mesh = mesh, .device = device}});
  Census census;
  const ModelView view = view_of(*model);
  std::set<std::string> heads;
  for (const LinearLayer& layer : view.linear_layers()) {
    if (layer.is_head) heads.insert(layer.name + ".weight");
  }
  for (const ModelParameter& parameter : list_parameters(view)) {
    const std::string& name = parameter.names.front();
    const at::Tensor& tensor = parameter.leaves.front();
    const bool is_tied = parameter.names.size() > 1;
    const bool is_linear = parameter.is_quantizable;
    census.unsplit_elements += element_count(parameter.slice().shape);
    const auto is_target = [&](const std::string& target) {
      return ("." + name).ends_with("." + target + ".weight");
    };
    const auto& targets = flags.lora.targets;
    const bool is_adapted = flags.lora_rank && is_linear &&
                            (targets.empty() || std::ranges::any_of(targets, is_target));
    census.parameters.push_back({name, tensor.sizes().vec(), tensor.numel(), is_tied,
                                 is_tied || heads.contains(name), is_linear, !flags.lora_rank,
                                 is_adapted});
    for (int side = 0; side < 2 && is_adapted; ++side)
      census.parameters.push_back(
          {"adapter", {*flags.lora_rank, tensor.size(side)}, *flags.lora_rank * tensor.size(side)});
  }
  if (const auto language = std::dynamic_pointer_cast<models::LanguageModel>(model)) {
    json::object fields = json::parse(model->config().json()).as_object();
    const auto number = [&](const char* key, double usual) {
      return fields[key].is_number() ? fields[key].to_number<double>() : usual;
    };
    census.positions = language->max_positions();
    census.width = language->width();
    const double heads = number("num_attention_heads", number("n_head", 12));
    census.heads = static_cast<int64_t>(heads) / mesh.tensor_size();
    census.has_residual_dropout = number("resid_pdrop", 0.1) > 0;
    census.has_attention_dropout = fields["model_type"] == "gpt2" && number("attn_pdrop", 0.1) > 0;
  }
  return census;
}

ModelState predict_state(const Census& census, const TrainingPlan& plan) {
  const int64_t wide = width_of(plan.master_dtype(plan.compute_dtype));
  const OptimizerSettings& optimizer = plan.optimizer;
  const auto moments_of = [&](const Parameter& each) {
    using Kind = OptimizerSettings::Kind;
    if (optimizer.kind == Kind::kSgd) return optimizer.momentum != 0 ? 1 : 0;
    return optimizer.kind == Kind::kMuon && suits_muon({each.name}, each.shape) ? 1 : 2;
  };
  ModelState state;
  int64_t kept_elements = 0;
  for (const Parameter& each : census.parameters) {
    const int64_t own = Partition::of(each.shape, plan.shard_size).chunk;
    const bool is_whole = stays_whole(each, plan, kept_elements);
    const Tier tier = is_whole ? Tier::kDevice : plan.weight_tier;
    const int64_t weights = stored_bytes(each, is_whole ? each.numel : own, plan);
    state.weights += weights;
    state.in(tier) += weights;
    if (tier == Tier::kHost) state.pinned += weights;
    if (!each.is_trained) continue;
    const int64_t unreduced = plan.reduce_every_micro_batch ? 0 : wide * used_elements(each, plan);
    const int64_t reduced =
        plan.reduce_every_micro_batch || plan.offloads_optimizer() ? wide * own : 0;
    const int64_t moment = optimizer.has_8bit_moments && each.numel >= kSmallestWith8bitMoments
                               ? ceil_div(own, kMomentBlock) * kMomentUnitBytes
                               : wide * own;
    const int64_t master = plan.needs_master(plan.compute_dtype, tier) ? wide * own : 0;
    const int64_t kept = moments_of(each) * moment + master;
    if (const int64_t narrow = width_of(plan.compute_dtype); plan.optimizer_tier == Tier::kHost)
      state.pinned += (plan.accumulation > 1 ? wide : narrow) * own + (wide == narrow ? master : 0);
    state.gradients += unreduced + reduced;
    state.optimizer += kept;
    state.in(Tier::kDevice) += unreduced;
    state.in(plan.optimizer_tier) += reduced + kept;
  }
  return state;
}

// The factors below are fitted to measurements, and a test keeps them true.
Peak predict_peak(const Census& census, const Setting& setting) {
  const TrainingPlan& plan = setting.plan;
  const bool accumulates = plan.accumulation > 1;
  const bool has_peers = setting.data_ranks > 1;
  const bool reduces = has_peers || plan.offloads_optimizer();
  const Totals totals = totals_of(census, plan);
  const Activations kept = predict_activations(census, setting);
  const int64_t narrow = width_of(plan.compute_dtype);

  // The gradients come and go, so they are counted apart from the rest of the model state.
  TrainingPlan without_unreduced = plan;
  without_unreduced.reduce_every_micro_batch = true;
  const ModelState state = predict_state(census, without_unreduced);
  const bool keeps_gradients = plan.optimizer_tier == Tier::kDevice ||
                               (setting.on_cpu && plan.optimizer_tier == Tier::kHost);
  const int64_t lasting = state.in(Tier::kDevice) + (setting.on_cpu ? state.in(Tier::kHost) : 0) -
                          (keeps_gradients ? state.gradients : 0);
  const int64_t summed = accumulates ? width_of(plan.master_dtype(plan.compute_dtype)) : narrow;
  const bool adds_up_locally = !plan.reduce_every_micro_batch && accumulates && has_peers;
  const int64_t gradients = summed * (adds_up_locally   ? totals.trained
                                      : keeps_gradients ? totals.trained_here
                                                        : 0);

  const ModelSizes& sizes = totals.sizes;
  const int64_t largest = std::max(sizes.largest_tied, sizes.largest_untied);
  const bool gathers =
      plan.reshard_weights && (plan.shard_size > 1 || plan.weight_tier != Tier::kDevice);
  const int64_t live = std::min(plan.gather_limits(sizes, setting.on_cpu).live, sizes.total);
  const auto beside_largest = static_cast<double>(std::max<int64_t>(0, live - largest));
  const int64_t gathered =
      totals.decoded +
      (gathers ? narrow * largest + static_cast<int64_t>(totals.bytes_in_blocks * beside_largest)
               : 0);
  const int64_t bucket =
      narrow * std::min(totals.trained, plan.bucket_elements(totals.trained, setting.on_cpu) +
                                            totals.largest_in_block / 2);
  const int64_t whole_gradient = reduces || accumulates ? narrow * totals.largest_trained : 0;

  // A rank peaks either as backward begins, with all the activations, or as backward ends, with all
  // the gradients. The head's gradient takes the place of its gathered weight, if there is one.
  const Peak first{.state = lasting + (accumulates ? gradients : 0),
                   .activations = kept.blocks + std::max(kept.logits, kept.transient),
                   .gathered = gathered,
                   .buffers = gathers ? 0 : totals.head};
  const Peak last{.state = lasting + gradients,
                  .activations = kept.one_block / 4,
                  .gathered = totals.decoded,
                  .buffers = whole_gradient + (reduces ? bucket * (accumulates ? 2 : 1) : 0) +
                             (sizes.largest_tied > 0 ? totals.head : 0)};
  Peak peak = first.total() > last.total() ? first : last;
  peak.host = setting.on_cpu ? 0 : state.in(Tier::kHost) + kept.offloaded;
  peak.pinned = setting.on_cpu ? 0 : state.pinned + kept.offloaded;
  peak.disk = state.in(Tier::kDisk);
  return peak;
}

int64_t predict_kept_in_generation(const Census& census, const Setting& setting,
                                   std::optional<int64_t> memory) {
  const TrainingPlan& plan = setting.plan;
  const int64_t budget =
      plan.generation_bytes.value_or(memory ? default_generation_bytes(*memory) : INT64_MAX);
  int64_t bytes = 0;
  int64_t kept_elements = 0;
  for (const Parameter& each : census.parameters) {
    const bool is_whole = stays_whole(each, plan, kept_elements);
    if (!is_whole && !is_divided(each, plan)) bytes += stored_bytes(each, each.numel, plan);
  }
  return std::min(bytes, budget);
}

json::object Peak::to_json() const {
  return {{"total_bytes", total()},          {"state_bytes", state},
          {"activation_bytes", activations}, {"gathered_bytes", gathered},
          {"buffer_bytes", buffers},         {"host_bytes", host},
          {"pinned_bytes", pinned},          {"disk_bytes", disk}};
}

std::string Peak::describe() const {
  std::vector<std::string> parts;
  for (const auto& [name, bytes] : {std::pair{"model state ", state},
                                    {"activations ", activations},
                                    {"gathered weights ", gathered},
                                    {"buffers ", buffers}}) {
    if (bytes > 0) parts.push_back(name + in_units(bytes));
  }
  return text(in_units(total()), " (", listing(parts), ")",
              host > 0 ? ", with " + in_units(host) + " in host memory" : "",
              pinned > 0 ? ", of which " + in_units(pinned) + " is pinned" : "",
              disk > 0 ? ", with " + in_units(disk) + " on disk" : "");
}

}  // namespace zeroshard::cli
