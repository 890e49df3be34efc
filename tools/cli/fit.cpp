#include "fit.h"

#include <sys/sysinfo.h>
#include <unistd.h>

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/scalar_tensor.h>
#include <boost/asio/ip/host_name.hpp>

#include "base/hash.h"
#include "base/memory_limit.h"
#include "display.h"

namespace zeroshard::cli {
namespace {

struct Placement {
  int stage;
  Tier weights;
  Tier optimizer;
};

/// The fastest comes first. Stage 0 is left out, because stage 1 is as fast and needs less.
constexpr auto kPlacements = std::to_array<Placement>({{1, Tier::kDevice, Tier::kDevice},
                                                       {2, Tier::kDevice, Tier::kDevice},
                                                       {3, Tier::kDevice, Tier::kDevice},
                                                       {2, Tier::kDevice, Tier::kHost},
                                                       {3, Tier::kDevice, Tier::kHost},
                                                       {3, Tier::kHost, Tier::kHost},
                                                       {3, Tier::kDevice, Tier::kDisk},
                                                       {3, Tier::kDisk, Tier::kDisk}});

/// Recomputing costs a third more arithmetic, which is more than any stage costs and less than
/// offload does.
std::vector<std::pair<Placement, bool>> in_order_of_speed(bool on_cpu) {
  std::vector<std::pair<Placement, bool>> order;
  for (const Placement& each : kPlacements) {
    if (on_cpu && each.optimizer == Tier::kHost) continue;
    order.insert(order.end(), {{each, false}, {each, true}});
  }
  std::ranges::stable_partition(order, [](const auto& each) {
    return each.first.optimizer == Tier::kDevice && !each.second;
  });
  return order;
}

json::object config_for(json::object config, const Placement& placement,
                        const std::string& folder) {
  set_key(config, "zero_optimization.stage", placement.stage);
  for (const auto& [part, tier] :
       {std::pair{"param", placement.weights}, {"optimizer", placement.optimizer}}) {
    json::object section{
        {"device", std::array{"none", "cpu", "nvme"}.at(static_cast<size_t>(tier))}};
    if (tier == Tier::kDisk) section["nvme_path"] = folder;
    set_key(config, text("zero_optimization.offload_", part), section);
  }
  return config;
}

int64_t host_memory_of_rank() {
  struct sysinfo system{};
  ::sysinfo(&system);
  const int64_t bytes =
      std::min(static_cast<int64_t>((system.totalram + system.totalswap) * system.mem_unit),
               cgroup_memory_limit());
  if (rehearsing()) return bytes;
  const at::Tensor host =
      at::scalar_tensor(static_cast<int64_t>(hash_bytes(boost::asio::ip::host_name())), at::kLong);
  return bytes / std::ranges::count_if(Mesh().all_gather(host),
                                       [&](const at::Tensor& other) { return other.equal(host); });
}

}  // namespace

Setting setting_of(const SettingFlags& flags, const AutoValues& automatic, const Census& census,
                   int data_ranks, bool on_cpu) {
  const int degree = flags.config().settings().sequences.parallel_size.value_or(1);
  if (census.heads > 0 && degree > census.heads) {
    fail("the sequence-parallel degree (--sp) is ", degree, ", but the model has only ",
         census.heads, " attention heads on a rank. Lower it.");
  }
  return {make_plan(flags.config().settings(), automatic, data_ranks), flags.recomputes, data_ranks,
          flags.length.value_or(std::min<int64_t>(census.positions, 1024)), on_cpu};
}

std::optional<Proposal> fastest_within(Memory memory, const SettingFlags& flags,
                                       const Setting& present, const Census& census) {
  const TrainingPlan& plan = present.plan;
  const int64_t sequences = plan.micro_batch.value_or(1) * plan.accumulation;
  const std::string folder =
      plan.disk.optimizer_folder.value_or(plan.disk.weight_folder.value_or("offload"));
  json::object common = flags.merged();
  const int64_t batch = sequences * present.data_ranks / present.sequence_size();
  set_key(common, "train_batch_size", batch);
  if (plan.compute_dtype != at::kFloat)
    set_key(common, plan.compute_dtype == at::kHalf ? "fp16.enabled" : "bf16.enabled", true);
  for (const auto& [placement, recomputes] : in_order_of_speed(present.on_cpu)) {
    json::object config = config_for(common, placement, folder);
    for (int64_t micro = std::min<int64_t>(sequences, 4096); micro > 0; --micro) {
      if (sequences % micro != 0) continue;
      set_key(config, "train_micro_batch_size_per_gpu", micro);
      set_key(config, "gradient_accumulation_steps", sequences / micro);
      Setting setting = present;
      setting.recomputes = recomputes;
      setting.plan =
          make_plan(Config::from_json(compact_json(config)).settings(),
                    {.learning_rate = plan.learning_rate, .total_steps = 1}, present.data_ranks);
      const Peak peak = predict_peak(census, setting);
      if (peak.total() > memory.device || peak.host > memory.host) continue;
      std::string words =
          text("--stage ", placement.stage, " --batch-size ", batch, " --micro-batch-size ", micro);
      if (recomputes) words += " --activation-checkpointing";
      if (placement.optimizer != Tier::kDevice)
        words += placement.weights == Tier::kDevice ? " --offload optimizer" : " --offload all";
      if (placement.optimizer == Tier::kDisk) words += " --nvme-path " + folder;
      return Proposal{words, config, recomputes, peak};
    }
  }
  return std::nullopt;
}

int64_t longest_within(Memory memory, Setting present, const Census& census) {
  const auto fits = [&](int64_t length) {
    present.length = length;
    const Peak peak = predict_peak(census, present);
    return peak.total() <= memory.device && peak.host <= memory.host;
  };
  int64_t longest = 0;
  for (int64_t stride = int64_t{1} << 29; stride > 0; stride /= 2)
    longest += fits(longest + stride) ? stride : 0;
  return longest < 1024 ? longest : longest / 1024 * 1024;
}

std::string advice_for(Memory memory, const SettingFlags& flags, const Setting& present,
                       const Census& census) {
  if (const auto found = fastest_within(memory, flags, present, census))
    return text("Try ", found->flags, ", which needs ", in_units(found->peak.total()), ".");
  return text(
      "No stage or offload fits in ", in_units(memory.device),
      ". Try more ranks, a lower --seq-len, --precision bf16, or --lora with --quantize nf4.",
      present.length > 1024
          ? " For long sequences, add --tiled-loss, --tiled-mlp, --offload-activations and --sp."
          : "");
}

Memory memory_of_rank() {
  const int64_t host = host_memory_of_rank();
  if (device().is_cpu()) return {host, host};
  return {static_cast<int64_t>(at::accelerator::getMemoryInfo(device().index()).second), host};
}

}  // namespace zeroshard::cli
