#pragma once

#include "checkpoint/origins.h"
#include "model/buffers.h"

namespace zeroshard {

/// The tensors of a model in memory, of which a few at a time are whole. Every export reads a model
/// through this class.
class ModelTensors {
 public:
  /// The dtype in which to gather each of some tensors.
  using Wanted = std::map<std::string, at::ScalarType>;

  /// Collective, unless the model is plain. `use` names the user's call in errors.
  ModelTensors(const ModelView& model, std::string use);

  /// Null if the model is plain.
  Group* group() const { return group_; }
  const std::vector<ModelParameter>& parameters() const { return parameters_; }
  /// The parameters and then the buffers, in the dtypes that they had before any engine.
  const DerivedTensors& tensors() const { return tensors_; }
  /// The dtype of a tensor's most precise values.
  at::ScalarType precise_dtype(const std::string& name) const;
  int64_t numel(const std::string& name) const;
  /// From now on, a frozen weight that is held in fewer bits than it was given in is read from its
  /// origin, as long as that still has it.
  void prefer_origins() { prefers_origins_ = true; }

  /// Collective. Makes exactly these tensors whole, and frees the others first.
  void hold(const Wanted& wanted);
  /// The tensor can be read whenever it is held.
  Elements values(const std::string& name) const;

  /// Collective. Only the first rank runs `work`, and the others join its calls of `hold`. If
  /// `work` throws, so does every rank.
  void lead(const std::function<void()>& work);
  /// Work that may outlast the timeout calls this regularly, which restarts the others' timeout.
  void go_on();

 private:
  size_t index_of(const std::string& name) const;
  /// Collective. Returns the first rank's message.
  std::string exchange(const std::string& message);
  void gather(const json::array& list);
  bool is_read_from_origin(size_t index) const;

  std::string use_;
  std::vector<ModelParameter> parameters_;
  NamedTensors buffers_;
  Group* group_ = nullptr;
  DerivedTensors tensors_;
  std::map<std::string, size_t> indices_;
  std::map<size_t, at::Tensor> held_;  // As vectors.
  bool prefers_origins_ = false;
  bool has_lost_origin_ = false;
  OriginFiles origin_files_;
  bool is_led_ = false;
  std::chrono::steady_clock::time_point last_exchange_;
};

}  // namespace zeroshard
