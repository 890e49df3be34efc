#pragma once

#include <filesystem>
#include <functional>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

#include <zeroshard/checkpoint.h>

namespace zeroshard {

struct LoadWeightsOptions {
  /// If true, a parameter or buffer that the source lacks keeps its current values. Otherwise that
  /// is an error.
  bool allow_missing = false;
  /// If true, a tensor in the source that the module lacks is skipped. Otherwise that is an error.
  bool allow_unexpected = true;
  /// If true, a tensor whose shape differs from the source's keeps its current values. Otherwise
  /// that is an error.
  bool allow_mismatched = false;
  /// Maps a tensor's name in the source to its name in the module. If the function returns an empty
  /// string, the tensor is skipped.
  std::function<std::string(const std::string&)> rename;
  /// Selects the checkpoint to load when the source is a folder of checkpoints. If empty, the
  /// latest checkpoint is loaded.
  std::string tag;
  Progress progress;
  /// If true, a sharded parameter that no engine owns is read only when its values are first
  /// needed, so a model can go from one set of files to another without ever being in memory. The
  /// source's files must not change until then.
  bool lazy = false;
};

/// Lists the tensors that were not loaded: those that the source lacks, those that the module
/// lacks, and those whose shapes differ. Names from the source are given as `rename` mapped them.
struct LoadReport {
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
  std::vector<std::string> mismatched;
};

/// Loads weights and buffers from a zeroshard or DeepSpeed checkpoint, a Hugging Face folder, the
/// name of a model in the local Hugging Face cache, a safetensors file or a `torch.save` file.
///
/// The call is collective if the module has sharded parameters, and local otherwise. Each rank
/// reads only the data of its own shards, and a loaded parameter's deferred initialization never
/// runs. If an engine owns the parameters, its master weights are updated too, and its step
/// counters are unchanged.
///
/// Weights that bitsandbytes has quantized are decoded. A checkpoint with LoRA adapters is loaded
/// together with its base, and if the module has no adapters, they are merged into its weights.
ZEROSHARD_API LoadReport load_weights(ModuleRef module, const std::filesystem::path& source,
                                      const LoadWeightsOptions& options = {});

struct FullTensorOptions {
  /// The dtype of the floating-point tensors. By default each has the dtype that it had before any
  /// engine, and the values come from the master weights.
  std::optional<c10::ScalarType> dtype;
  /// If true, LoRA adapters are added to their weights, and do not appear themselves.
  bool merge = false;
  /// How many bytes are gathered at once. A larger tensor is gathered alone.
  int64_t bucket_bytes = int64_t{64} << 20;
  /// The device of the tensors. The default is that of the shards, or the CPU if there are none.
  std::optional<c10::Device> device;
  /// If true, the other ranks than rank 0 get no tensors. They must still run the loop.
  bool rank0_only = false;
};

/// A name, and a whole copy of that tensor.
using FullTensor = std::pair<std::string, at::Tensor>;

/// What `full_tensors` returns: a range that can be walked once. Advancing it is collective.
class ZEROSHARD_API FullTensors {
 public:
  class Iterator {
   public:
    explicit Iterator(FullTensors& range) : range_(&range), tensor_(range.next()) {}
    const FullTensor& operator*() const { return *tensor_; }
    Iterator& operator++() {
      tensor_.reset();
      tensor_ = range_->next();
      return *this;
    }
    bool operator==(std::default_sentinel_t /*end*/) const { return !tensor_; }

   private:
    FullTensors* range_;
    std::optional<FullTensor> tensor_;
  };

  /// Internal.
  struct State;
  explicit FullTensors(std::shared_ptr<State> state) : state_(std::move(state)) {}

  /// Returns the next tensor, or nullopt at the end.
  std::optional<FullTensor> next();
  Iterator begin() { return Iterator(*this); }
  static std::default_sentinel_t end() { return {}; }

 private:
  std::shared_ptr<State> state_;
};

/// Collective if the module is sharded. Gives the module's weights and buffers whole, and gathers
/// them a bucket at a time, so the model is never whole unless you keep them all. A tied weight
/// comes under each of its names. Do not train or load the module during the loop.
ZEROSHARD_API FullTensors full_tensors(ModuleRef module, const FullTensorOptions& options = {});

/// Writes the module's weights and buffers in one of the formats of `consolidate`. If the output is
/// a Hugging Face folder, `model_config` becomes its config.json. The call is collective if the
/// module is sharded, and rank 0 then writes the files, a bucket at a time. `options.tag` must be
/// empty, because there is no checkpoint to select.
ZEROSHARD_API void save_weights(ModuleRef module, const std::filesystem::path& output,
                                const std::string& model_config = {},
                                const ConsolidateOptions& options = {});

/// Returns the text of the config.json that belongs to `source`, or an empty string if there is
/// none. `source` may be anything that `load_weights` accepts.
ZEROSHARD_API std::string read_model_config(const std::filesystem::path& source);

}  // namespace zeroshard
