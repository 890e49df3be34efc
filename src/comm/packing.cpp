#include "comm/packing.h"

#include <cstring>

#include "device/memory.h"

namespace zeroshard {
namespace {

/// Tensors that share one call. The call's buffer has a row for each rank, in which that rank's
/// chunks lie side by side.
struct Pack {
  std::vector<const Chunked*> members;
  int64_t row_bytes = 0;
};

std::vector<Pack> packs_of(const std::vector<Chunked>& tensors, int ranks) {
  constexpr int64_t kLargestPackedChunk = 256 << 10;
  constexpr int64_t kPackBytes = 2 << 20;
  std::vector<Pack> packs;
  Pack open;
  for (const Chunked& tensor : tensors) {
    const auto bytes = static_cast<int64_t>(tensor.own.nbytes());
    if (bytes > kLargestPackedChunk) {
      packs.push_back({{&tensor}, bytes});
    } else if (bytes > 0) {
      open.members.push_back(&tensor);
      open.row_bytes += bytes;
      if (open.row_bytes * ranks >= kPackBytes) packs.push_back(std::exchange(open, {}));
    }
  }
  if (!open.members.empty()) packs.push_back(std::move(open));
  return packs;
}

/// The bytes of `whole` that belong to `rank`.
std::span<char> chunk_of(const Chunked& tensor, int rank, int ranks) {
  const std::span<char> bytes = bytes_of(tensor.whole);
  const Range chunk =
      Partition{std::ssize(bytes), static_cast<int64_t>(tensor.own.nbytes()), ranks}.range(rank);
  return bytes.subspan(chunk.begin, chunk.size());
}

}  // namespace

void all_gather_packed(const TransportCall& call, const std::vector<Chunked>& tensors) {
  uint64_t signature = call.signature;
  for (const auto& [members, row_bytes] : packs_of(tensors, call.size)) {
    if (members.size() == 1) {
      const auto& [whole, own] = *members.front();
      call.transport.all_gather(signature++, whole, own, own.numel());
      continue;
    }
    const at::Tensor rows = scratch_vector(row_bytes * call.size, at::kByte, at::kCPU);
    const at::Tensor own_row = rows.narrow(0, call.rank * row_bytes, row_bytes);
    char* next = bytes_of(own_row).data();
    for (const Chunked* member : members) next = std::ranges::copy(bytes_of(member->own), next).out;
    call.transport.all_gather(signature++, rows, own_row, row_bytes);
    next = bytes_of(rows).data();
    for (int rank = 0; rank < call.size; ++rank) {
      for (const Chunked* member : members) {
        const std::span<char> place = chunk_of(*member, rank, call.size);
        std::memcpy(place.data(), next, place.size());
        next += place.size();
      }
    }
  }
}

void reduce_scatter_packed(const TransportCall& call, const std::vector<Chunked>& tensors) {
  uint64_t signature = call.signature;
  for (const auto& [members, row_bytes] : packs_of(tensors, call.size)) {
    const auto& [whole, own] = *members.front();
    if (members.size() == 1) {
      const int64_t filled =
          Partition{whole.numel(), own.numel(), call.size}.range(call.rank).size();
      call.transport.reduce_scatter(signature++, slice(own, {0, filled}), whole, own.numel());
      std::ranges::fill(bytes_of(own).subspan(filled * own.element_size()), 0);
      continue;
    }
    const int64_t width = row_bytes / own.element_size();
    const at::Tensor rows = scratch_vector(width * call.size, own.scalar_type(), at::kCPU);
    char* next = bytes_of(rows).data();
    for (int rank = 0; rank < call.size; ++rank) {
      for (const Chunked* member : members) {
        char* const end = next + member->own.nbytes();
        std::fill(std::ranges::copy(chunk_of(*member, rank, call.size), next).out, end, 0);
        next = end;
      }
    }
    const at::Tensor own_row = rows.narrow(0, call.rank * width, width);
    call.transport.reduce_scatter(signature++, own_row, rows, width);
    next = bytes_of(own_row).data();
    for (const Chunked* member : members) {
      std::memcpy(member->own.data_ptr(), next, member->own.nbytes());
      next += member->own.nbytes();
    }
  }
}

}  // namespace zeroshard
