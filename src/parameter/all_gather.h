#pragma once

#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// Where the buffers of a gather come from.
enum class Buffers : uint8_t {
  kRecycled,  // From the pool, which suits the gathers that every step repeats.
  kOneOff,    // From the allocator, to which they return when their last user ends.
};

/// Whether a chunk is so small that copying it into a pack costs less than a collective of its own.
inline bool worth_packing(int64_t chunk_bytes, at::Device device) {
  return chunk_bytes <= (device.is_cpu() ? 256 << 10 : 1 << 20);
}

/// One all-gather in flight, which fills the buffer of one parameter or those of a pack of them.
class AllGather {
 public:
  /// Collective. Starts filling each parameter's unsharded buffer from the shards, and allocates
  /// the buffer if the parameter has none. A large parameter is gathered straight into its buffer,
  /// and small neighbours in the list are packed into one collective.
  static void start(Parameters parameters, Buffers buffers);

  explicit AllGather(at::Device device) : stream_(device) {}

  /// Makes the stream that started the gather wait for it, and unpacks it. The parameters of a pack
  /// share one gather, so a second call does nothing.
  void wait();

 private:
  struct Target {
    ShardedParameter* parameter;
    at::Tensor buffer;
  };

  static void start_direct(const Target& target);
  static void start_packed(std::span<const Target> pack, Buffers buffers);
  template <typename Work>
  void launch(const ShardedParameter& parameter, const Work& work);

  HomeStream stream_;
  Pending pending_;
  at::Tensor sent_;  // This rank's input, which an upload may still be writing.
  // For a pack: each parameter's columns of the received buffer, and where those columns belong.
  std::vector<at::Tensor> received_;
  std::vector<at::Tensor> places_;
  // The upload of offloaded shards. It is declared last, so that a gather that is dropped waits for
  // the upload before `sent_` is freed.
  std::optional<SideWork> upload_;
};

}  // namespace zeroshard
