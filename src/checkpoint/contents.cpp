#include "checkpoint/contents.h"

#include "checkpoint/base_model.h"
#include "checkpoint/record.h"
#include "comm/held_tensors.h"
#include "parameter/owner.h"

namespace zeroshard {

void CheckpointContents::add_model(const ModelView& model,
                                   const std::vector<ModelParameter>& parameters, Group& ranks) {
  if (model.set_extra_state) {
    ranks.run_or_fail_all("save_checkpoint", [&] {
      for (const auto& [name, values] : model.extra_state()) {
        rank_state.emplace_back(text(kExtraStatePrefix, name), values);
        has_extra_state = true;
      }
    });
  }
  fine_tuning = describe_fine_tuning(model, parameters, ranks);
  if (model.library.publish) {
    record = [&model, has_base = !fine_tuning.base.empty()](const fs::path& scratch) {
      return make_record(model, scratch, has_base);
    };
  }
  auto next_of_base = fine_tuning.base.begin();
  for (const ModelParameter& parameter : parameters) {
    if (next_of_base != fine_tuning.base.end() && next_of_base->names == parameter.names) {
      ++next_of_base;
      continue;
    }
    const ShardedParameter& sharded = *parameter.sharded;
    ParameterOwner* owner = sharded.owner();
    entries.push_back({parameter.names, Manifest::Role::kParameter,
                       owner != nullptr ? owner->master(sharded) : sharded.shard(),
                       sharded.layout()});
  }
}

void CheckpointContents::add_buffers(const NamedTensors& buffers,
                                     const std::vector<BufferShape>& shapes) {
  for (size_t i = 0; i < buffers.size(); ++i)
    entries.push_back(
        {{buffers[i].first}, Manifest::Role::kBuffer, buffers[i].second, std::nullopt, shapes[i]});
}

void CheckpointContents::add_optimizer_state(const ModelParameter& parameter,
                                             const NamedVectors& state) {
  for (const auto& [key, values] : state) {
    entries.push_back(
        {{optimizer_prefix(parameter.names.front()) + key},
         Manifest::Role::kOptimizer,
         values,
         !values.is_scalar() ? std::optional(parameter.sharded->layout()) : std::nullopt});
  }
}

void CheckpointContents::add_own_optimizer_state(const NamedTensors& own, Group& ranks) {
  for (const auto& [name, values, rank] :
       list_on_all_ranks(own, ranks, "list the optimizer's state"))
    entries.push_back(
        {.names = {name}, .role = Manifest::Role::kOptimizer, .values = values, .writer = rank});
}

}  // namespace zeroshard
