#include "simulator/uninitialized.h"

#include <algorithm>
#include <cstring>

#include "simulator/report.h"
#include "simulator/shadows.h"

namespace zeroshard::simulator {
namespace {

bool is_uninitialized(std::span<const char> bytes, at::ScalarType dtype) {
  const auto in_pattern = [](char byte) { return byte == '\xF5' || byte == '\xFF'; };
  if (dtype == at::kBool) return std::ranges::any_of(bytes, in_pattern);
  const size_t word = at::elementSize(c10::toRealValueType(dtype));
  if (word > 2 || (word == 2 && !at::isIntegralType(dtype, /*includeBool=*/false)))
    return has_uninitialized_word(bytes, word);
  // One narrow integer may equal the pattern by chance, so all of them must.
  return bytes.size() >= 4 && std::ranges::all_of(bytes, in_pattern) &&
         std::ranges::adjacent_find(bytes) == bytes.end();
}

}  // namespace

void mark_uninitialized(std::span<char> bytes) {
  std::fill_n(reinterpret_cast<uint64_t*>(bytes.data()), bytes.size() / sizeof kUninitialized,
              kUninitialized);
}

void require_initialized(const Launch& launch, const at::Tensor& shadow) {
  if (shadow.numel() == 0) return;
  const at::Tensor dense = shadow.is_non_overlapping_and_dense() ? shadow : shadow.contiguous();
  const std::span bytes(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  if (!is_uninitialized(bytes, dense.scalar_type())) return;
  report_and_abort(text("a read of uninitialized device memory: ", launch.name, " on ",
                        describe(launch.stream), " reads elements of a tensor ", describe(shadow),
                        " that nothing has written."));
}

}  // namespace zeroshard::simulator
