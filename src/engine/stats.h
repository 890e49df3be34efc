#pragma once

#include <zeroshard/engine.h>

#include "engine/owned_model.h"

namespace zeroshard {

/// What an engine holds and has sent, measured on its tensors and groups.
EngineStats stats_of(const OwnedModel& model);

/// Call this while handling an exception. If an allocation has failed, throws that error with what
/// the engine holds and the next setting to try. Otherwise does nothing.
void explain_if_out_of_memory(const OwnedModel& model);

}  // namespace zeroshard
