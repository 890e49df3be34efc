#pragma once

#include <atomic>
#include <span>

#include "simulator/shared_file.h"

namespace zeroshard::simulator {

/// Carries bytes between the members of a communicator, in rounds. Like NCCL's buffers, it has no
/// tags and no lengths: rounds pair up by their order alone. Members that disagree get each other's
/// bytes or wait for good, and so do the peers of a member that has died.
class Wire {
 public:
  static constexpr int64_t kPieceBytes = 256 << 10;
  static size_t shared_bytes(int size) { return (2 * size + 1) * kPieceBytes; }

  Wire(const SharedFile& file, int rank, int size)
      : memory_(static_cast<char*>(file.data)), rank_(rank), size_(size) {}

  /// Offers a piece, and waits until every member has. Returns false once the wire is aborted.
  bool exchange(std::span<const char> piece);
  /// The piece that `member` offered in the last round.
  char* piece_of(int member) const;
  void abort() { aborted_ = true; }

 private:
  char* memory_;
  int rank_;
  int size_;
  uint32_t rounds_ = 0;
  std::atomic<bool> aborted_ = false;
};

}  // namespace zeroshard::simulator
