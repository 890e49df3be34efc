#pragma once

// A checkpoint of a model with adapters or quantized weights leaves out the frozen weights that
// came from other files, which are its *base*. It keeps their names and checksums.

#include "checkpoint/source.h"
#include "model/model_parameter.h"

namespace zeroshard {

/// Collective over `ranks`. Describes the parameters' adapters, and the base of a checkpoint that
/// will be saved into `folder`.
FineTuning describe_fine_tuning(const std::vector<ModelParameter>& parameters, Group& ranks,
                                const fs::path& folder);

/// Collective over `ranks`. Throws unless the parameters hold the base of `source`.
void require_same_base(const WeightSource& source, const std::vector<ModelParameter>& parameters,
                       Group& ranks);
/// Throws if an adapter of the model has another scale than the source's adapter of that layer.
void require_same_scales(const AdaptersByLayer& saved, const fs::path& source,
                         const std::vector<ModelParameter>& parameters);

/// Adds the base's tensors to a checkpoint's own, after it has verified their checksums. The base
/// is in `place` or, if that is empty, where it was at the time of the save.
void add_base(WeightSource& source, const fs::path& place);
/// Replaces each weight and its adapter by their sum, which is computed as it is read.
void merge_adapters(WeightSource& source);

/// Notes that the parameters have just been loaded from `folder`, by other code than
/// `load_weights`. A parameter whose name is not found there gets no origin, and so is saved like
/// any other.
void note_origins(const std::vector<ModelParameter>& parameters, const fs::path& folder);

}  // namespace zeroshard
