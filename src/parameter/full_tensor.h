#pragma once

// Copies of whole tensors that the caller keeps, as for a state dict. The gathers that operations
// need are in unshard.h. In each function, `what` names the tensor in the collective's label.

#include "device/local_vector.h"
#include "parameter/sharding_spec.h"

namespace zeroshard {

/// Collective. Gathers a tensor of which `local` is this rank's range, and returns it as a vector
/// on the layout's device. For a split tensor, the result is this rank's slice.
at::Tensor gather_slice(const ShardLayout& layout, const LocalVector& local,
                        const std::string& what);

struct FullTensorRequest {
  ShardLayout layout;
  LocalVector local;
  at::ScalarType dtype;  // The values are converted before they travel.
  std::string what;
};

/// Collective. Gathers several tensors at once, each as `gather_full_tensor` does.
std::vector<at::Tensor> gather_full_tensors(const std::vector<FullTensorRequest>& requests);

/// Collective. Like `gather_slice`, but also joins the slices, and returns the tensor in its shape.
at::Tensor gather_full_tensor(const ShardLayout& layout, const LocalVector& local,
                              const std::string& what);

/// Collective. Returns the unsplit tensor, given this rank's slice of it in `own`.
at::Tensor join(const Split& split, Group& group, const at::Tensor& own, const std::string& what);

/// A rank's slice of the contiguous tensor `unsplit`, as a matrix that shares its memory.
at::Tensor view_of_slice(const Split& split, const at::Tensor& unsplit);

}  // namespace zeroshard
