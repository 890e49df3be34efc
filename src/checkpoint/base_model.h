#pragma once

// A checkpoint of a model with adapters or quantized weights leaves out the frozen weights that
// came from other files, which are its *base*. It keeps their names and checksums.

#include "checkpoint/source.h"
#include "model/model_parameter.h"

namespace zeroshard {

PeftFolder::Stacks stacks_of(const ModelView& model);

AdaptersByLayer describe_adapters(const ModelView& model,
                                  const std::vector<ModelParameter>& parameters);
/// Collective over `ranks`. Describes the parameters' adapters, and their base.
FineTuning describe_fine_tuning(const ModelView& model,
                                const std::vector<ModelParameter>& parameters, Group& ranks);

/// Collective over `ranks`. Throws unless the parameters hold the base of `source`.
void require_same_base(const WeightSource& source, const std::vector<ModelParameter>& parameters,
                       Group& ranks);
/// Throws unless the frozen weights are quantized as they were in the run that wrote `source`.
void require_same_quantization(const WeightSource& source,
                               const std::vector<ModelParameter>& parameters);
/// Throws if an adapter of the model has another scale than the source's adapter of that layer.
void require_same_scales(const AdaptersByLayer& saved, const fs::path& source,
                         const std::vector<ModelParameter>& parameters);

/// Returns the base's tensors, in fp32. Each one verifies its checksum when it is first read. The
/// base is in `place` or, if that is empty, where it was at the time of the save.
StoredTensors base_tensors(const WeightSource& source, const fs::path& place);

/// Takes the adapters' matrices out of `tensors`, and returns the formula of each merged weight.
std::map<std::string, json::value> merge_adapters(const AdaptersByLayer& adapters,
                                                  DerivedTensors& tensors);

}  // namespace zeroshard
