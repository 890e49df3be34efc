#pragma once

// A model's files often hold other tensors than the model does: renamed, fused, split, or with
// adapters added in. A DerivedTensor says how one such tensor is made from others. It is plain
// data, so a checkpoint can record it. docs/checkpoint-format.md lists its operations.

#include <map>
#include <set>

#include "base/json.h"
#include "formats/stored_tensor.h"

namespace zeroshard {

/// A tensor's elements in row-major order, of which any range can be read.
struct Elements {
  static Elements of(const StoredTensor& tensor);
  /// `vector` gives all the elements, and is called for each read.
  static Elements in(int64_t numel, const std::function<at::Tensor()>& vector);

  int64_t numel = 0;
  /// Fills `out`, a contiguous vector of any dtype and device, with the elements from `first` on.
  std::function<void(const at::Tensor& out, int64_t first)> read;
  /// Null unless all the elements lie in memory as one vector, which this returns.
  std::function<at::Tensor()> memory;
};

struct DerivedTensor;
using DerivedTensors = std::vector<DerivedTensor>;

struct DerivedTensor {
  /// Returns the values of a source, or throws if there is no such tensor.
  using Lookup = std::function<Elements(const std::string& name)>;
  /// Runs the function number `index` of the program that described the conversion. That is how a
  /// running program exports what the recordable operations cannot express.
  using Call = std::function<at::Tensor(int64_t index, const std::vector<at::Tensor>& operands)>;

  static DerivedTensors from_json(const json::value& list);
  static json::array to_json(const DerivedTensors& list);

  int64_t bytes() const { return element_count(shape) * at::elementSize(dtype); }
  /// The names of the tensors that the values are made from.
  std::set<std::string> sources() const;
  /// Whether the values are the result of arithmetic, and are not only moved.
  bool computes() const;
  /// Whether the values need a Call.
  bool calls() const;
  /// Puts a formula in the place of each source that `formulas` has.
  void substitute(const std::map<std::string, json::value>& formulas);

  /// Checks the formula, and reads nothing yet.
  Elements evaluate(const Lookup& lookup, const Call& call = nullptr) const;
  StoredTensor stored(const Elements& values) const;

  std::string name;
  at::ScalarType dtype = at::kFloat;
  Shape shape;
  /// The name of a source, or an object for an operation on other formulas.
  json::value formula;
  std::vector<std::string> aliases;
};

/// Describes each tensor as an unchanged copy of itself.
DerivedTensors copies_of(const StoredTensors& tensors);

/// Finds tensors by their names and aliases. `origin` names their file in errors.
DerivedTensor::Lookup lookup_in(const StoredTensors& tensors, const std::string& origin);

/// The formula of `weight + scale * B @ A`, or of that with the product transposed. For a stack
/// of experts, A is [experts * rank, in] and B is [out, rank * experts].
json::value low_rank_sum(const DerivedTensor& weight, const DerivedTensor& a,
                         const DerivedTensor& b, double scale, bool transposed);

}  // namespace zeroshard
