#pragma once

#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "base/ranges.h"
#include "kernels/encoding_math.h"

namespace zeroshard {

/// Ranks record the same writes, but the inputs of those writes may differ between ranks.
/// Materializing replaces them with rank 0's, so that the shards of all ranks are parts of one
/// tensor.
struct RankInputs {
  std::vector<uint64_t*> keys;             // Of the random operations.
  std::vector<at::Tensor> values;          // Tensors that the program has supplied.
  std::vector<at::Tensor> unsplit_values;  // Supplied tensors of which only a slice is taken.
  bool sliced = false;                     // Some operation takes a tensor-parallel slice.
  bool random_unsliced = false;            // Some random values would be the same in every slice.
};

/// One recorded write, such as a call of `normal_`. It can be replayed on any run of elements.
class InitOp {
 public:
  virtual ~InitOp() = default;

  /// Performs the write on `out`, a vector that holds the tensor's elements from `first` on.
  virtual void run(const at::Tensor& out, int64_t first) const = 0;
  /// The text is equal on all ranks that recorded the same write, whatever their RankInputs are.
  virtual std::string describe() const = 0;
  /// Adds the operation's own inputs to `inputs`, by reference, so that they can be replaced.
  virtual void collect(RankInputs& /*inputs*/) {}
  /// Whether the result depends on the values that `out` holds, as the result of `mul_` does.
  virtual bool reads_output() const { return false; }
  /// Whether the last bits of a result depend on where the run starts. They do for ATen's
  /// element-wise operators, which compute the tail of a vector without SIMD instructions.
  virtual bool needs_alignment() const { return false; }
  /// Whether the write takes values that have more precision than `dtype` can hold.
  virtual bool rounds_to(at::ScalarType /*dtype*/) const { return false; }
  /// If the write only moves the values of a published model's codes, the encoding that holds them.
  /// Such a write gives their exact values when it runs on fp32.
  virtual std::optional<Encoding> codes() const { return std::nullopt; }
  /// Whether the write only brings values from files. Any thread may run such a write.
  virtual bool reads_files() const { return false; }
  /// The number of operations that `run` performs, counting this one and those of its operands.
  virtual int64_t cost() const { return 1; }
};

using InitOpPtr = std::shared_ptr<InitOp>;

/// The writes that have been recorded for a tensor and not yet performed. A rank replays them on
/// its own range alone. Copies of a recipe share their operations.
class Recipe {
 public:
  /// Once `cost()` reaches this limit, the recipe is run before it takes another write. That bounds
  /// the time and the depth of recursion that running a recipe takes.
  static constexpr int64_t kLongest = 512;

  Recipe(at::ScalarType dtype, int64_t numel) : dtype_(dtype), numel_(numel) {}
  /// A recipe that consists of one write to all elements.
  Recipe(at::ScalarType dtype, int64_t numel, InitOpPtr op);

  at::ScalarType dtype() const { return dtype_; }
  int64_t numel() const { return numel_; }
  bool empty() const { return writes_.empty(); }
  int64_t cost() const { return cost_; }
  bool needs_alignment() const { return needs_alignment_; }
  /// Whether any write rounds its values to the recipe's dtype. Running the recipe on a wider
  /// tensor gives the values before that rounding.
  bool rounds() const;
  /// Whether the recipe is one write that replaces every element.
  bool is_one_write() const { return overwrites_ && writes_.size() == 1; }
  /// See `InitOp::reads_files`.
  bool reads_files() const { return is_one_write() && writes_.front().op->reads_files(); }
  /// See `InitOp::codes`.
  std::optional<Encoding> codes() const {
    return is_one_write() ? writes_.front().op->codes() : std::nullopt;
  }

  /// Adds a write. If the write replaces every element, the earlier writes are dropped.
  void append(const Region& region, InitOpPtr op);
  /// A recipe for the same values, rounded to `dtype`. A cast back to fp32 undoes the rounding of
  /// values that were given in fp32, as master weights do.
  Recipe cast(at::ScalarType dtype) const;

  /// Fills `out` with the tensor's elements from `first` on. An element that no write covers is 0.
  void evaluate(const at::Tensor& out, int64_t first) const;
  /// Like `evaluate`, but performs the writes on top of the values that `out` holds.
  void apply(const at::Tensor& out, int64_t first) const;

  std::string describe() const;
  /// The inputs of all writes, added to `inputs`.
  void collect(RankInputs& inputs) const;

 private:
  struct Write {
    Region region;
    InitOpPtr op;
  };

  void replay(const at::Tensor& out, int64_t first, bool from_zero) const;

  at::ScalarType dtype_;
  int64_t numel_;
  std::vector<Write> writes_;
  bool overwrites_ = false;  // The result does not depend on what the tensor held before.
  bool needs_alignment_ = false;
  int64_t cost_ = 0;
};

}  // namespace zeroshard
