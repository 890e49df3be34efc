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

  explicit AllGather(ProcessGroups& groups) : groups_(groups), stream_(groups.device()) {}

  /// Collective. Starts the collective, unless it has been started. A gather of shards on disk
  /// begins by only reading them, and this call waits for those reads. The first use of any of its
  /// parameters makes the call, and that use comes at the same point on all ranks.
  void launch();
  bool is_launched() const { return shards_.empty(); }

  /// Makes the stream that started the gather wait for it. Several parameters share one gather, so
  /// a second call does nothing.
  void wait();

 private:
  static void start_together(Parameters parameters, std::span<const at::Tensor> buffers);
  /// For a backend that does not coalesce: gathers all shards as one row of `packed_`.
  void launch_packed(const std::vector<at::Tensor>& shards);
  void unpack() const;

  ProcessGroups& groups_;
  HomeStream stream_;
  std::string label_;
  bool is_offloaded_ = false;
  std::vector<at::Tensor> shards_;  // In memory, or on their way there. Empty after the launch.
  std::vector<Transfer> reads_;
  Pending pending_;
  std::vector<at::Tensor> buffers_;
  at::Tensor packed_;  // Bytes, with a row for each rank. Undefined unless the shards are packed.
  // The upload of offloaded shards. It is declared last, so that a gather that is dropped waits for
  // the upload before `buffers_` are freed.
  std::optional<SideWork> upload_;
};

}  // namespace zeroshard
