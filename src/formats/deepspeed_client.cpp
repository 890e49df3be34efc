// The part of a DeepSpeed checkpoint that belongs to the program.

#include <bit>
#include <set>

#include "base/notice.h"
#include "formats/deepspeed.h"
#include "formats/torch_file.h"

namespace zeroshard {
namespace {

/// A pickle may refer to one object many times, or to itself, so `budget` counts the objects.
std::optional<json::value> plain_value(const Pickle::Node& node, int depth, int64_t& budget) {
  using NodeKind = Pickle::Node::Kind;
  if (depth > 32 || --budget < 0) return std::nullopt;
  if (node.kind == NodeKind::kNone) return json::value();
  if (node.kind == NodeKind::kText) return json::value(node.text);
  if (node.kind == NodeKind::kInteger)
    return node.is_bool ? json::value(node.integer != 0) : json::value(node.integer);
  if (node.kind == NodeKind::kReal && !node.text.empty()) {
    uint64_t bits = 0;
    node.text.copy(reinterpret_cast<char*>(&bits), sizeof bits);
    return json::value(std::bit_cast<double>(__builtin_bswap64(bits)));
  }
  if (node.kind != NodeKind::kList && node.kind != NodeKind::kDict) return std::nullopt;
  json::array items;
  for (const Pickle::Node* item : node.items) {
    const auto value = plain_value(*item, depth + 1, budget);
    if (!value) return std::nullopt;
    items.push_back(*value);
  }
  if (node.kind == NodeKind::kList) return json::value(std::move(items));
  json::object members;
  for (size_t i = 0; i + 1 < items.size(); i += 2) {
    if (!items[i].is_string()) return std::nullopt;
    members[items[i].get_string()] = items[i + 1];
  }
  return json::value(std::move(members));
}

}  // namespace

json::object read_deepspeed_client_state(const fs::path& folder) {
  static const std::set<std::string_view> kDeepSpeeds{"module",
                                                      "state_dict",
                                                      "optimizer",
                                                      "lr_scheduler",
                                                      "buffer_names",
                                                      "param_shapes",
                                                      "frozen_param_shapes",
                                                      "frozen_param_fragments",
                                                      "shared_params",
                                                      "data_sampler",
                                                      "random_ltd",
                                                      "sparse_tensor_module_names",
                                                      "csr_tensor_module_names",
                                                      "skipped_steps",
                                                      "global_steps",
                                                      "global_samples",
                                                      "dp_world_size",
                                                      "mp_world_size",
                                                      "ds_config",
                                                      "ds_version"};
  const fs::path of_stage_3 = folder / "zero_pp_rank_0_mp_rank_00_model_states.pt";
  const TorchFile file(fs::exists(of_stage_3) ? of_stage_3 : folder / "mp_rank_00_model_states.pt");
  const auto& items = file.root().items;
  json::object state;
  std::vector<std::string_view> left_out;
  int64_t budget = Pickle::kMostNodes;
  for (size_t i = 0; i + 1 < items.size(); i += 2) {
    const std::string_view key = items[i]->text;
    if (kDeepSpeeds.contains(key)) continue;
    const auto value = plain_value(*items[i + 1], 0, budget);
    value ? void(state[key] = *value) : left_out.push_back(key);
  }
  if (!left_out.empty())
    print_notice("these entries of ", folder,
                 " hold more than numbers and text, and are left out: ", listing(left_out), ".");
  return state;
}

}  // namespace zeroshard
