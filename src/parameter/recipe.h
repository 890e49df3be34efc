#pragma once

#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "base/ranges.h"

namespace zeroshard {

/// The parts of recipes that ranks may hold differently. Every rank takes rank 0's.
struct RankInputs {
  std::vector<uint64_t*> keys;
  std::vector<at::Tensor> values;
  std::vector<at::Tensor> unsplit_values;  // Those that a slice is taken from.
  bool sliced = false;
  bool random_unsliced = false;  // Some random values do not depend on the slice.
};

/// One write, which can be replayed on any run of elements.
class InitOp {
 public:
  virtual ~InitOp() = default;

  /// `out` is a vector that holds the tensor's elements from `first` on.
  virtual void run(const at::Tensor& out, int64_t first) const = 0;
  /// Equal on ranks that recorded the same write, whatever their RankInputs.
  virtual std::string describe() const = 0;
  virtual void collect(RankInputs& /*inputs*/) {}
  virtual bool reads_output() const { return false; }
  /// Whether the last bits of a result depend on where a run starts, as SIMD tails make them do.
  virtual bool needs_alignment() const { return false; }
  /// The number of steps that this one runs, itself included.
  virtual int64_t cost() const { return 1; }
};

using InitOpPtr = std::shared_ptr<InitOp>;

/// The writes that a tensor has yet to receive. Copies share their steps.
class Recipe {
 public:
  /// Past this cost a recipe is run rather than extended, which bounds time and recursion.
  static constexpr int64_t kLongest = 512;

  Recipe(at::ScalarType dtype, int64_t numel) : dtype_(dtype), numel_(numel) {}
  /// A recipe that is one write to everything.
  Recipe(at::ScalarType dtype, int64_t numel, InitOpPtr step);

  at::ScalarType dtype() const { return dtype_; }
  int64_t numel() const { return numel_; }
  bool empty() const { return writes_.empty(); }
  /// Whether the result is independent of what the tensor held before.
  bool overwrites() const { return overwrites_; }
  int64_t cost() const { return cost_; }
  bool needs_alignment() const { return needs_alignment_; }

  /// A write that replaces everything drops those before it.
  void append(const Region& region, InitOpPtr step);
  Recipe cast(at::ScalarType dtype) const;

  /// Writes the elements from `first` on into `out`, taking unwritten ones as zero.
  void evaluate(const at::Tensor& out, int64_t first) const;
  /// The same, on top of the values that `out` holds.
  void apply(const at::Tensor& out, int64_t first) const;

  std::string describe() const;
  void collect(RankInputs& inputs) const;

 private:
  struct Write {
    Region region;
    InitOpPtr step;
  };

  void replay(const at::Tensor& out, int64_t first, bool from_zero) const;

  at::ScalarType dtype_;
  int64_t numel_;
  std::vector<Write> writes_;
  bool overwrites_ = false;
  bool needs_alignment_ = false;
  int64_t cost_ = 0;
};

}  // namespace zeroshard
