#pragma once

#include <memory>
#include <optional>

#include <zeroshard/config.h>
#include <zeroshard/mesh.h>

namespace zeroshard {

class Scope;

/// Options for a ZeroInit scope. An option that is left empty is taken from the config, or else
/// from the enclosing scope, or else from the job's defaults.
struct InitOptions {
  std::optional<Mesh> mesh;
  std::optional<at::Device> device;
  /// The dtype of the parameters. An engine keeps this dtype even if its config names another
  /// precision.
  std::optional<at::ScalarType> dtype;
};

/// A scope in which the modules that this thread builds get sharded parameters. Scopes nest and may
/// end in any order, and on any thread. Threads that build models for the same mesh must take
/// turns, in the same order on every rank.
///
/// All ranks of the mesh must run the same code in a scope. Initialization is normally recorded and
/// run later, on each rank's shard. But when parameters are given explicit values and a few MiB of
/// those values have built up, the shards are allocated early, which is collective. That can happen
/// in any tensor factory call in the scope, in `zs::info`, and at the end of the outermost scope.
class ZEROSHARD_API ZeroInit {
 public:
  /// Opens a scope. The constructor is collective the first time that a mesh is used with a given
  /// device and shard size, because it then connects the ranks.
  explicit ZeroInit(const Config& config, const InitOptions& options = {});
  explicit ZeroInit(const InitOptions& options = {});
  ZeroInit(const ZeroInit&) = delete;
  ZeroInit& operator=(const ZeroInit&) = delete;
  ~ZeroInit();

  /// Returns the mesh over which a module built at this point would be sharded. Outside any scope,
  /// and during a Pause, that is `Mesh::solo()`.
  static Mesh current_mesh();

  /// Suspends the enclosing scopes for its lifetime, so that new tensors and modules are ordinary.
  class ZEROSHARD_API Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    std::unique_ptr<Scope> scope_;
  };

 private:
  std::unique_ptr<Scope> scope_;
};

}  // namespace zeroshard
