#pragma once

// A frozen parameter's *origin* says which files hold its values. A load or the model's library
// proposes one, and it is compared with the shards before anything relies on it.

#include "formats/derived_tensor.h"
#include "model/model_parameter.h"

namespace zeroshard {

/// Whether a run may delete or replace the weights at this path, to make room for newer ones.
bool may_expire(const fs::path& source);

/// Opens the sources of origins, each once.
class OriginFiles {
 public:
  Elements values_of(const fs::path& source, const Shape& shape, const json::value& formula);
  /// This rank's range of a parameter, as its origin has it, in fp32.
  LocalVector shard_of(const ShardedParameter& parameter);

 private:
  std::map<fs::path, DerivedTensor::Lookup> opened_;
};

/// Gives a parameter that has just been loaded its origin. The parameter need not be sharded yet.
void note_origin(const ModelParameter& parameter, const std::optional<Origin>& origin);

/// Proposes an origin for each frozen parameter that has none. The parameters must be sharded.
void find_origins(const ModelView& model, const std::vector<ModelParameter>& parameters);

/// Collective over `ranks`. Reads each origin that is lasting and not yet checked, and compares it
/// with the shards. An origin with other values is dropped, and one that cannot be read no longer
/// counts as lasting.
void check_origins(const std::vector<ParameterPtr>& parameters, Group& ranks, OriginFiles& files);

/// Collective over `ranks`. The checksum of each whole parameter.
std::vector<uint64_t> checksums_of(const std::vector<ParameterPtr>& parameters, Group& ranks);

}  // namespace zeroshard
