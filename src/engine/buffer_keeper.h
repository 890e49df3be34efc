#pragma once

#include "model/model_view.h"

namespace zeroshard {

/// Undoes the changes that activation checkpointing makes to a model's buffers when it calls a
/// function for the second time. BatchNorm would otherwise count each batch twice. A keeper covers
/// the backward pass that runs on its thread while it lives.
class BufferKeeper {
 public:
  explicit BufferKeeper(const ModelView& model);
  BufferKeeper(const BufferKeeper&) = delete;
  BufferKeeper& operator=(const BufferKeeper&) = delete;
  ~BufferKeeper();

  /// Runs a function's second call.
  static void rerun(const std::function<void()>& call);
  /// Gives the buffers the values that they would have without the second calls.
  void restore() const;

 private:
  struct Kept {
    /// Whether other code, such as a backward hook, has written the buffer since the last second
    /// call.
    bool changed_since() const { return buffer._version() != version; }

    at::Tensor buffer;
    at::Tensor values;
    int64_t version = -1;
  };

  void copy_buffers();

  const ModelView& model_;
  BufferKeeper* outer_;
  std::optional<std::vector<Kept>> kept_;  // Empty until a function is called again.
};

}  // namespace zeroshard
