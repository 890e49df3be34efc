#pragma once

// What a binding to another language needs beside the public headers and the functions that take a
// ModelView. The shared library exports all this, but none of it is installed or promised to stay.

#include <filesystem>
#include <memory>
#include <vector>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <zeroshard/engine.h>
#include <zeroshard/parameters.h>
#include <zeroshard/zero_init.h>

#include "config/plan.h"
#include "model/model_view.h"

namespace zeroshard::binding {

/// Whether a tensor that this thread makes now would be deferred.
ZEROSHARD_API bool in_scope();
/// Whether this thread is in a ZeroInit::Pause.
ZEROSHARD_API bool is_paused();

/// A ZeroInit in which only `declare_parameter` makes a tensor a parameter.
class ZEROSHARD_API DeclaringScope {
 public:
  /// See `ShardingSpec::follows_rank_0`.
  DeclaringScope(const std::optional<Config>& config, const InitOptions& options,
                 bool follows_rank_0);
  DeclaringScope(const DeclaringScope&) = delete;
  DeclaringScope& operator=(const DeclaringScope&) = delete;
  ~DeclaringScope();

 private:
  std::unique_ptr<Scope> scope_;
};

/// Says that `tensor` has been registered as a parameter. In a scope, a floating-point parameter is
/// then sharded at once, whether it is frozen or not, and wherever its values come from.
ZEROSHARD_API void declare_parameter(const at::Tensor& tensor);

/// Files of weights that another library has mapped into memory.
class ZEROSHARD_API MappedFiles {
 public:
  explicit MappedFiles(const std::vector<std::filesystem::path>& paths);

  /// In a scope, returns a deferred tensor with the values of `mapped`, which come from one of the
  /// files and are equal on all ranks. A rank reads only its own range, and nothing is broadcast.
  /// All the files must be mapped by the first call. Returns `mapped` itself if it is not a
  /// contiguous floating-point tensor on the host.
  at::Tensor read_later(const at::Tensor& mapped) const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

/// Whether a model's files, or its config in JSON, show a quantized format that zeroshard decodes.
ZEROSHARD_API bool holds_codes(const std::vector<std::filesystem::path>& files);
ZEROSHARD_API bool names_decoded_format(const std::string& config);

/// In a scope, returns the tensors of such a folder. They are deferred, and decoded as they are
/// read.
ZEROSHARD_API NamedTensors read_quantized_later(const std::filesystem::path& folder);

/// Collective. Ends a load by `read_later`. The shards are allocated now, except those that may yet
/// be quantized.
ZEROSHARD_API void finish_loading(const ModelView& model);

/// The names, dtypes and shapes of the weights in a model's files, as JSON.
ZEROSHARD_API std::string describe_weights(const std::filesystem::path& source);
/// The tokenizer and the other small files of a model's folder, by name.
ZEROSHARD_API std::map<std::string, std::string> companion_files(
    const std::filesystem::path& folder);
/// See `require_safe_saves`. Creates the folder.
ZEROSHARD_API void check_output_folder(const std::filesystem::path& folder);

/// The dtype in which a tensor is saved by default, which is the one that it had before any engine.
ZEROSHARD_API at::ScalarType saved_dtype(const at::Tensor& tensor);
/// See `Provenance::differs_from_base`.
ZEROSHARD_API bool differs_from_base(const at::Tensor& tensor);
ZEROSHARD_API bool is_quantized(const at::Tensor& tensor);
/// Whether a stack of experts gains by `run_experts`: if it is divided among the ranks, is to be
/// quantized, or has an adapter.
ZEROSHARD_API bool suits_run_experts(const at::Tensor& stack);
/// Whether the tensor is a sharded parameter, a view of one, or autocast's version of one.
ZEROSHARD_API bool shows_weight(const at::Tensor& tensor);
/// Whether a GatheredParameters guard holds the tensor.
ZEROSHARD_API bool is_guarded(const at::Tensor& tensor);
/// Whether no parameter of the model is sharded, so that no call on it is collective.
ZEROSHARD_API bool is_plain_model(const ModelView& model);
/// Collective over the model's ranks. See Group::meet.
ZEROSHARD_API void meet(const ModelView& model, const std::string& label,
                        const std::string& remedy);

/// See Schedule::offer.
ZEROSHARD_API bool offer(const std::string& label);
/// See Schedule::meet_elsewhere.
ZEROSHARD_API void meet_elsewhere(const std::string& label);

/// Lets one rank make all ranks run a collective call, such as a save that a script makes on rank
/// 0.
class ZEROSHARD_API Summons {
 public:
  /// Collective. There may be only one.
  explicit Summons(std::function<void(const std::string&)> answer);

  /// Returns when every rank has run `answer` with `message`, which must not be empty. The others
  /// do that when they next wait between two passes.
  void send(const std::string& message) const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

/// Collective. A whole copy of a parameter, from its master weights if it has any.
ZEROSHARD_API at::Tensor whole_master(const at::Tensor& parameter);

/// What the public `shard` does, for any model.
ZEROSHARD_API void shard(const ModelView& model);

/// Rewrites a config as people write it, with comments for example, as strict JSON.
ZEROSHARD_API std::string strict_json(const std::string& text);

/// What an engine of this job would make of the config.
ZEROSHARD_API TrainingPlan plan_of(const Config& config, const AutoValues& automatic);

/// See Job::take_part_in.
ZEROSHARD_API void take_part_in(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size);

/// See Interrupt::note.
ZEROSHARD_API void note_interrupt();

/// See Schedule::exit. The models must still be alive.
ZEROSHARD_API void exit_job(bool succeeded);

// For PyTorch's own loop.

/// Whether a backward pass that began now could give a model its gradients.
ZEROSHARD_API bool has_plain_loop();
/// Call this around each of those passes. `run` multiplies the roots' gradients by its argument.
ZEROSHARD_API void run_backward(const std::vector<at::Tensor>& roots, bool accumulates,
                                const std::function<void(double scale)>& run);
/// Returns the earlier setting. See `GradientSync::set_reduces`.
ZEROSHARD_API bool set_reduces(Engine& engine, bool reduces);
ZEROSHARD_API void load_optimizer_state(Engine& engine, const at::Tensor& parameter,
                                        const NamedTensors& whole);
/// Collective. Calls `GradientValues::wait_for_all` for each Optimizer that trains any of these.
ZEROSHARD_API void wait_for_gradients(const std::vector<at::Tensor>& parameters, bool with_norms);
ZEROSHARD_API bool has_engine(const at::Tensor& parameter);

}  // namespace zeroshard::binding
