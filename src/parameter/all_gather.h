#pragma once

#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// Where the buffers of a gather come from.
enum class Buffers : uint8_t {
  kRecycled,  // From the pool, which suits the gathers that every step repeats.
  kOneOff,    // From the allocator, to which they return when their last user ends.
};

/// The most tensors that share one coalesced collective.
inline constexpr size_t kMostCoalesced = 512;

/// One coalesced all-gather in flight, which fills the buffers of one or more parameters.
class AllGather {
 public:
  /// Collective. Starts filling each parameter's unsharded buffer from the shards, and allocates
  /// the buffer if the parameter has none. Neighbours in the list share one collective if they have
  /// the same groups and offload.
  static void start(Parameters parameters, Buffers buffers);

  explicit AllGather(at::Device device) : stream_(device) {}

  /// Makes the stream that started the gather wait for it. Several parameters share one gather, so
  /// a second call does nothing.
  void wait();

 private:
  static void start_together(Parameters parameters, std::span<const at::Tensor> buffers);

  HomeStream stream_;
  Pending pending_;
  std::vector<at::Tensor> buffers_;
  // The upload of offloaded shards. It is declared last, so that a gather that is dropped waits for
  // the upload before `buffers_` are freed.
  std::optional<SideWork> upload_;
};

}  // namespace zeroshard
