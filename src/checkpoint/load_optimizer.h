#pragma once

#include "checkpoint/load_failures.h"
#include "checkpoint/source.h"
#include "device/local_vector.h"
#include "parameter/sharding_spec.h"

namespace zeroshard {

/// A plain description of where one parameter's optimizer state is to be loaded.
struct OptimizerTarget {
  std::string name;  // Of the parameter.
  ShardLayout layout;
  /// A saved vector is read into the moment of the same name. If there is no such moment, the
  /// vector is read into a new tensor like `weight`.
  NamedVectors moments;
  at::Tensor weight;
  bool moments_are_zero = false;
  /// If set, this rank of the mesh reads the state whole, whatever its shapes, and no other does.
  std::optional<int> owner;
};

/// Loads optimizer state from a zeroshard checkpoint. If the object is destroyed before `commit`,
/// the targets end up as they were.
class OptimizerLoad {
 public:
  /// Receives the index of a target, and its state by name: vectors over this rank's range, and
  /// scalars.
  using Restore = std::function<void(size_t target, const NamedVectors& state)>;

  /// Not collective. Checks the shapes, and every byte that `commit` will read.
  OptimizerLoad(const WeightSource& source, std::vector<OptimizerTarget> targets);

  /// The size of the state to be loaded, on all ranks together.
  int64_t bytes() const { return bytes_; }
  /// Collective. Reads the state of each target in turn, and passes that state to `restore`.
  void commit(const LoadFailures& failures, const Restore& restore, const Progress& progress);

 private:
  /// Moments that were read before the load was known to succeed, by the tensor that was read. The
  /// destructor sets the moments that are still listed back to zero.
  struct EarlyReads {
    EarlyReads() = default;
    EarlyReads(const EarlyReads&) = delete;
    EarlyReads& operator=(const EarlyReads&) = delete;
    ~EarlyReads() {
      for (const auto& [tensor, moment] : moments) std::ignore = failure_of([&] { moment.zero(); });
    }
    std::map<const StoredTensor*, LocalVector> moments;
  };

  /// The saved state of the target, by keys such as "exp_avg".
  std::vector<std::pair<std::string, const StoredTensor*>> saved_for(
      const OptimizerTarget& target) const;
  void read_early(const OptimizerTarget& target);
  NamedVectors read(const OptimizerTarget& target);

  std::vector<OptimizerTarget> targets_;
  std::map<std::string, StoredTensor> saved_;
  std::map<std::string, double> scalars_;  // The manifest holds their values, so no file is read.
  EarlyReads early_;
  int64_t bytes_ = 0;
};

}  // namespace zeroshard
