#pragma once

#include "optim/weight_writer.h"

namespace zeroshard {

/// Whether a config's Muon trains a parameter with these names and this whole shape. It leaves the
/// vectors, the embeddings and the head to Adam.
ZEROSHARD_API bool suits_muon(const std::vector<std::string>& names, const Shape& shape);

/// The Newton-Schulz iteration, which brings the singular values of a matrix close to 1, in bf16. A
/// tensor of 3 dimensions is a batch of matrices, and a convolution's filters are the rows of one.
at::Tensor orthogonalize(const at::Tensor& direction, const MuonSettings& settings);

/// Collective. The momentum stays sharded. Each matrix's direction goes to one rank of the job, in
/// bf16, and comes back orthogonalized.
void muon_step(std::span<const ParameterUpdate> updates, std::span<const GroupSettings> groups,
               WeightWriter& writer);

}  // namespace zeroshard
