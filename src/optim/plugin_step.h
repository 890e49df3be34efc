#pragma once

#include "optim/weight_writer.h"

namespace zeroshard {

/// One step of a plug-in, to which all the `updates` belong. Collective unless the plug-in works on
/// shards.
void plugin_step(std::span<const ParameterUpdate> updates, std::span<const GroupSettings> groups,
                 WeightWriter& writer);

}  // namespace zeroshard
