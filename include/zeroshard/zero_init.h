#pragma once

#include <memory>
#include <optional>

#include <zeroshard/config.h>
#include <zeroshard/mesh.h>

namespace zeroshard {

class Scope;

/// What is left empty comes from the config, then from the enclosing scope, then from the job.
struct InitOptions {
  std::optional<Mesh> mesh;
  std::optional<at::Device> device;
  /// The parameters' dtype, which an engine keeps whatever its own precision.
  std::optional<at::ScalarType> dtype;
};

/// While it lives, modules built on this thread get sharded parameters. Scopes nest, and may end in
/// any order, on the thread that opened them.
class ZEROSHARD_API ZeroInit {
 public:
  /// Collective the first time that a mesh is used, when it joins the launcher's job.
  explicit ZeroInit(const Config& config, const InitOptions& options = {});
  explicit ZeroInit(const InitOptions& options = {});
  ZeroInit(const ZeroInit&) = delete;
  ZeroInit& operator=(const ZeroInit&) = delete;
  ~ZeroInit();

  /// The mesh that a module built now would be on: `Mesh::solo()` outside a scope and in a pause.
  static Mesh current_mesh();

  /// While it lives, tensors and modules are ordinary again.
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
