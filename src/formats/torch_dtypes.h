#pragma once

#include <array>
#include <string_view>

#include <c10/core/ScalarType.h>

namespace zeroshard {

/// Pairs a dtype with the name by which `torch.save` refers to it.
struct TorchDtype {
  at::ScalarType dtype;
  /// A name in the Python module `torch`. It is the dtype's storage class or, for a newer dtype
  /// that has no storage class, the name of the dtype itself.
  std::string_view name;

  bool has_storage_class() const { return name.ends_with("Storage"); }
};

inline constexpr auto kTorchDtypes = std::to_array<TorchDtype>({
    {at::kFloat, "FloatStorage"},
    {at::kDouble, "DoubleStorage"},
    {at::kHalf, "HalfStorage"},
    {at::kBFloat16, "BFloat16Storage"},
    {at::kLong, "LongStorage"},
    {at::kInt, "IntStorage"},
    {at::kShort, "ShortStorage"},
    {at::kChar, "CharStorage"},
    {at::kByte, "ByteStorage"},
    {at::kBool, "BoolStorage"},
    {at::kComplexFloat, "ComplexFloatStorage"},
    {at::kComplexDouble, "ComplexDoubleStorage"},
    {at::kFloat8_e4m3fn, "float8_e4m3fn"},
    {at::kFloat8_e5m2, "float8_e5m2"},
    {at::kUInt16, "uint16"},
    {at::kUInt32, "uint32"},
    {at::kUInt64, "uint64"},
});

}  // namespace zeroshard
