#pragma once

// Buffers are never sharded. Each rank has its own, and their values and even their sizes may
// differ.

#include <optional>
#include <set>

#include "base/ranges.h"
#include "comm/group.h"
#include "model/model_view.h"

namespace zeroshard {

/// False for a tensor that is sparse, quantized, nested or on the meta device.
bool has_dense_values(const at::Tensor& tensor);

/// Throws for a buffer that cannot be broadcast or saved, such as a sparse one.
void check_buffers(const NamedTensors& buffers);

/// Makes the buffers ordinary, contiguous tensors on `device`. If `dtype` is given, floating-point
/// buffers are converted to it.
void place_buffers(const NamedTensors& buffers, at::Device device,
                   std::optional<at::ScalarType> dtype);

/// What the ranks know together about one buffer's shape.
struct BufferShape {
  Shape of_first_rank;
  bool varies = false;  // It differs between ranks, or has changed on some rank.
};

/// Collective. `changed` names the buffers whose shape has changed on this rank. Throws if the
/// ranks do not have the same buffers.
std::vector<BufferShape> compare_buffer_shapes(const NamedTensors& buffers,
                                               const std::set<std::string>& changed, Group& group,
                                               const std::string& label);

/// Collective. Gives each buffer the first rank's values, unless the buffer's shape differs between
/// the ranks.
void broadcast_buffers(const NamedTensors& buffers, Group& group);

/// Gives `buffer` uninitialized memory of this shape, unless the buffer has that shape already.
void resize_buffer(const at::Tensor& buffer, const Shape& shape);

/// Gives `buffer` the shape and the values of `values`.
void assign_buffer(const at::Tensor& buffer, const at::Tensor& values);

}  // namespace zeroshard
