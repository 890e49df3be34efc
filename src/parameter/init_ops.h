#pragma once

#include <functional>
#include <optional>
#include <variant>

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "base/split.h"
#include "formats/stored_tensor.h"
#include "parameter/recipe.h"

namespace zeroshard {

/// Another tensor as an operand. Element i of the result reads element i + shift of that tensor,
/// which is computed from `recipe`.
struct Source {
  Recipe recipe;
  int64_t shift = 0;
};

/// Stands for the elements that an in-place operation is about to replace.
struct Output {};
using Operand = std::variant<c10::IValue, Source, Output>;

InitOpPtr constant_op(const at::Scalar& value);

/// These two draw one 64-bit key from the generator, or from LibTorch's CPU generator.
InitOpPtr uniform_op(double low, double high, const std::optional<at::Generator>& generator);
InitOpPtr normal_op(double mean, double deviation, const std::optional<at::Generator>& generator);

/// Copies from another tensor, with a cast if the dtypes differ.
InitOpPtr copy_op(Source source);

/// One of the tensors that `cat` joins, and how many consecutive elements it supplies at a time.
struct JoinedPart {
  Source source;
  int64_t run;
};
/// Takes a run from each part in turn, again and again, as `cat` does along any dimension.
InitOpPtr join_op(std::vector<JoinedPart> parts);

/// Takes one tensor-parallel rank's slice of the values that `unsplit` describes.
InitOpPtr slice_op(Recipe unsplit, Split split);

/// Copies from a contiguous tensor of the full size. The operation keeps `values` alive, and shares
/// their memory.
InitOpPtr values_op(const at::Tensor& values);

/// An element-wise operator, which is in-place if the first operand is Output.
InitOpPtr pointwise_op(const c10::OperatorHandle& op, std::vector<Operand> operands);

/// Gets the elements from memory, where they have the type `dtype`. `read` may be called from
/// several threads.
using ReadElements = std::function<void(const at::Tensor& out, int64_t first)>;
InitOpPtr read_op(std::string description, at::ScalarType dtype, ReadElements read);

/// Gets the elements from a file.
InitOpPtr file_op(std::string description, StoredTensor stored);

}  // namespace zeroshard
