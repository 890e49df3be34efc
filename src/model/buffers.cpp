#include "model/buffers.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/plain_tensors.h"
#include "parameter/sharded_parameter.h"

namespace zeroshard {

bool has_dense_values(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_meta() && !tensor.is_quantized() &&
         !tensor.is_nested();
}

void check_buffers(const NamedTensors& buffers) {
  for (const auto& [name, buffer] : buffers) {
    if (!has_dense_values(buffer)) {
      fail("the buffer ", name,
           " is sparse, quantized, nested or on the meta device, and cannot be saved. Register "
           "dense tensors, such as its indices and values, or keep it as a plain member.");
    }
    if (ShardedParameter::of(buffer) != nullptr)
      fail("the buffer ", name,
           " is a sharded parameter. Register it as one, or register a detached clone.");
  }
}

void place_buffers(const NamedTensors& buffers, at::Device device,
                   std::optional<at::ScalarType> dtype) {
  check_buffers(buffers);
  const PlainTensors plain;
  for (const auto& [name, buffer] : buffers) {
    if (ManagedStorage* storage = ManagedStorage::of(buffer)) {
      storage->materialize_if_deferred();
      storage->rule_out_parameter();
    }
    const bool casts = dtype && buffer.is_floating_point();
    const at::Tensor placed = buffer.to(device, casts ? *dtype : buffer.scalar_type()).contiguous();
    if (!placed.is_same(buffer)) buffer.set_data(placed);
  }
}

std::vector<BufferShape> compare_buffer_shapes(const NamedTensors& buffers,
                                               const std::set<std::string>& changed, Group& group,
                                               const std::string& label) {
  check_buffers(buffers);
  std::vector<BufferShape> shapes;
  std::vector<std::string> lines;
  json::array own;
  for (const auto& [name, buffer] : buffers) {
    shapes.push_back({buffer.sizes().vec(), changed.contains(name)});
    lines.push_back(text("the buffer ", name, " ", buffer.scalar_type()));
    own.push_back(json::array{json::value_from(shapes.back().of_first_rank), shapes.back().varies});
  }
  // The ranks usually agree, and one short message shows that.
  const std::string message = json::serialize(own);
  const std::string digest = text(hash_bytes(listing(lines, SIZE_MAX) + message));
  if (std::ranges::count(group.all_gather_object(digest, label), digest) == group.size())
    return shapes;

  group.agree(lines, "compare buffers", "Register the same buffers on every rank.");
  const auto messages = group.all_gather_object(message, "compare the buffers' shapes");
  for (size_t rank = 0; rank < messages.size(); ++rank) {
    const json::value theirs = json::parse(messages[rank]);
    for (size_t i = 0; i < shapes.size(); ++i) {
      const auto shape = json::value_to<Shape>(theirs.at(i).at(0));
      if (rank == 0) shapes[i].of_first_rank = shape;
      shapes[i].varies =
          shapes[i].varies || theirs.at(i).at(1).as_bool() || shape != shapes[i].of_first_rank;
    }
  }
  return shapes;
}

void broadcast_buffers(const NamedTensors& buffers, Group& group) {
  const PlainTensors plain;
  const std::vector<BufferShape> shapes =
      compare_buffer_shapes(buffers, {}, group, "compare buffers");
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> received;
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (shapes[i].varies) continue;
    const at::Tensor& buffer = targets.emplace_back(buffers[i].second);
    // A storage that cannot be resized is over the caller's own memory, as after `from_blob`, and
    // must only be read.
    received.push_back(buffer.storage().resizable() ? buffer : buffer.clone());
  }
  group.broadcast_coalesced(received, "take rank 0's buffers");
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!received[i].is_same(targets[i]) && !received[i].equal(targets[i]))
      targets[i].set_data(received[i]);
  }
}

void resize_buffer(const at::Tensor& buffer, const Shape& shape) {
  const PlainTensors plain;
  if (buffer.sizes() != shape) buffer.set_data(at::empty(shape, buffer.options()));
}

void assign_buffer(const at::Tensor& buffer, const at::Tensor& values) {
  const PlainTensors plain;
  resize_buffer(buffer, values.sizes().vec());
  buffer.copy_(values);
}

}  // namespace zeroshard
