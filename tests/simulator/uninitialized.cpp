#include "simulator/uninitialized.h"

#include <algorithm>
#include <cstring>

#include "simulator/report.h"
#include "simulator/shadows.h"

namespace zeroshard::simulator {
namespace {

constexpr uint64_t kPattern = 0xFFF5'FFF5'FFF5'FFF5;

template <typename Word>
bool has_pattern(std::span<const char> bytes) {
  const auto* words = reinterpret_cast<const Word*>(bytes.data());
  const auto* end = words + bytes.size() / sizeof(Word);
  return std::find(words, end, static_cast<Word>(kPattern)) != end;
}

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
  std::fill_n(reinterpret_cast<uint64_t*>(bytes.data()), bytes.size() / sizeof kPattern, kPattern);
}

bool has_uninitialized_word(std::span<const char> bytes, size_t word) {
  return word == 2   ? has_pattern<uint16_t>(bytes)
         : word == 4 ? has_pattern<uint32_t>(bytes)
                     : has_pattern<uint64_t>(bytes);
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
