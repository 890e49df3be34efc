#include <cstring>
#include <thread>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "comm/shared_segment.h"
#include "device/memory.h"

namespace zeroshard {
namespace {

/// Implements collectives between the ranks of one host. Each collective is a series of rounds. In
/// a round, every rank writes one of its own slots (it "posts") and reads one slot of every other
/// rank (it "consumes"). A rank that must wait sleeps and never spins, because its own computation
/// or another rank needs the core.
///
/// For a large tensor, a rank posts only the tensor's address if the system allows that, and the
/// others read it in place. That saves the copy into the slots, and all but two of the rounds.
class SharedMemoryTransport final : public HostTransport {
 public:
  SharedMemoryTransport(std::unique_ptr<SharedSegment> segment, const Rendezvous& rendezvous)
      : segment_(std::move(segment)),
        members_(rendezvous.members),
        rank_(rendezvous.rank),
        size_(rendezvous.size()) {}

  void all_gather(uint64_t signature, const at::Tensor& whole, const at::Tensor& own,
                  int64_t chunk) override {
    if (suits_reading_in_place(whole, chunk))
      return all_gather_in_place(signature, whole, own, chunk);
    const Pieces pieces(whole, chunk, size_, segment_->slot_bytes());
    const auto post = [&](int64_t index, char* slot) {
      const std::span<char> place = pieces.of(rank_, index);
      if (place.empty()) return;
      const char* source = bytes_of(own).data() + index * pieces.stride;
      std::memcpy(slot, source, place.size());
      if (source != place.data()) std::memcpy(place.data(), source, place.size());
    };
    run(signature, pieces.count(), post, [&](int64_t index) {
      for (int peer = 0; peer < size_; ++peer) {
        const std::span<char> place = pieces.of(peer, index);
        if (peer != rank_) std::memcpy(place.data(), slot_of(peer), place.size());
      }
    });
  }

  void reduce_scatter(uint64_t signature, const at::Tensor& own, const at::Tensor& whole,
                      int64_t chunk) override {
    if (suits_reading_in_place(whole, chunk))
      return reduce_scatter_in_place(signature, own, whole, chunk);
    const Pieces pieces(whole, chunk, size_, compartment_bytes());
    const auto post = [&](int64_t index, char* slot) {
      for (int peer = 0; peer < size_; ++peer) {
        if (peer != rank_)
          std::ranges::copy(pieces.of(peer, index), slot + compartment(rank_, peer));
      }
    };
    run(signature, pieces.count(), post, [&](int64_t index) {
      const std::span<char> mine = pieces.of(rank_, index);
      if (mine.empty()) return;
      sum_terms(whole, mine, bytes_of(own).data() + index * pieces.stride,
                [&](int peer) { return slot_of(peer) + compartment(peer, rank_); });
    });
  }

  void broadcast(uint64_t signature, const at::Tensor& data, int root) override {
    const Pieces pieces(data, data.numel(), 1, segment_->slot_bytes());
    const auto post = [&](int64_t index, char* slot) {
      if (rank_ == root) std::ranges::copy(pieces.of(0, index), slot);
    };
    run(signature, pieces.count(), post, [&](int64_t index) {
      const std::span<char> place = pieces.of(0, index);
      if (rank_ != root) std::memcpy(place.data(), slot_of(root), place.size());
    });
  }

  void all_to_all(uint64_t signature, const std::vector<at::Tensor>& received,
                  const std::vector<at::Tensor>& sent) override {
    // The longest message of any rank decides the number of rounds.
    int64_t longest = 0;
    for (int peer = 0; peer < size_; ++peer)
      longest = std::max(longest, peer == rank_ ? 0 : std::ssize(bytes_of(sent[peer])));
    run(
        signature, 1, [&](int64_t, char* slot) { std::memcpy(slot, &longest, sizeof longest); },
        [&](int64_t) {
          for (int peer = 0; peer < size_; ++peer) {
            int64_t theirs = 0;
            std::memcpy(&theirs, slot_of(peer), sizeof theirs);
            longest = std::max(longest, theirs);
          }
        });
    const int64_t stride = compartment_bytes();
    const auto piece = [&](const at::Tensor& message, int64_t index) {
      return Pieces(message, message.numel(), 1, stride).of(0, index);
    };
    const auto post = [&](int64_t index, char* slot) {
      for (int peer = 0; peer < size_; ++peer) {
        if (peer != rank_)
          std::ranges::copy(piece(sent[peer], index), slot + compartment(rank_, peer));
      }
    };
    run(signature, ceil_div(longest, stride), post, [&](int64_t index) {
      for (int peer = 0; peer < size_; ++peer) {
        const std::span<char> place = piece(received[peer], index);
        if (peer != rank_)
          std::copy_n(slot_of(peer) + compartment(peer, rank_), place.size(), place.begin());
      }
    });
  }

  void all_max(uint64_t signature, const at::Tensor& numbers) override {
    const Pieces pieces(numbers, numbers.numel(), 1, segment_->slot_bytes());
    const auto post = [&](int64_t index, char* slot) {
      std::ranges::copy(pieces.of(0, index), slot);
    };
    run(signature, pieces.count(), post, [&](int64_t index) {
      const std::span<char> place = pieces.of(0, index);
      auto* own = reinterpret_cast<int64_t*>(place.data());
      for (int peer = 0; peer < size_; ++peer) {
        const auto* theirs = reinterpret_cast<const int64_t*>(slot_of(peer));
        for (size_t i = 0; i < place.size() / sizeof(int64_t); ++i)
          own[i] = std::max(own[i], theirs[i]);
      }
    });
  }

 private:
  static constexpr int64_t kInPlaceBytes = 256 << 10;

  /// Divides each rank's chunk of a tensor into pieces of at most `stride` bytes, one for each
  /// round.
  struct Pieces {
    Pieces(const at::Tensor& whole, int64_t chunk, int ranks, int64_t stride)
        : bytes(bytes_of(whole)),
          chunks{std::ssize(bytes), chunk * whole.element_size(), ranks},
          stride(stride) {}

    int64_t count() const { return ceil_div(chunks.chunk, stride); }
    std::span<char> of(int rank, int64_t index) const {
      const Range chunk = chunks.range(rank);
      const int64_t begin = std::min(chunk.end, chunk.begin + index * stride);
      return bytes.subspan(begin, std::min(stride, chunk.end - begin));
    }

    std::span<char> bytes;
    Partition chunks;
    int64_t stride;
  };
  using Counter = std::atomic<int64_t> SharedSegment::Member::*;

  /// If each peer gets other data, a slot is divided into one *compartment* for each.
  int64_t compartment_bytes() const { return segment_->slot_bytes() / (size_ - 1) / 64 * 64; }
  int64_t compartment(int from, int to) const {
    return (to - from - 1 + size_) % size_ * compartment_bytes();
  }

  /// Adds `mine` and each peer's term, which has the same length, and writes the sum to `out`.
  template <typename TermOf>
  void sum_terms(const at::Tensor& like, std::span<char> mine, char* out,
                 const TermOf& term_of) const {
    const auto values = [&](char* start) {
      return at::from_blob(start, {std::ssize(mine) / like.element_size()}, like.options());
    };
    std::vector<at::Tensor> terms(size_);
    for (int peer = 0; peer < size_; ++peer)
      terms[peer] = values(peer == rank_ ? mine.data() : term_of(peer));
    sum(values(out), terms);
  }

  bool suits_reading_in_place(const at::Tensor& whole, int64_t chunk) const {
    return segment_->reads_in_place() && chunk * whole.element_size() > kInPlaceBytes;
  }

  /// Lets the peers read `offered` while this rank calls `work`. The second round, which is empty,
  /// keeps this rank from changing the memory before every peer has finished.
  template <typename Work>
  void offer_in_place(uint64_t signature, const void* offered, const Work& work) {
    run(
        signature, 1,
        [&](int64_t, char* slot) {
          std::memcpy(slot, static_cast<const void*>(&offered), sizeof offered);
        },
        [&](int64_t) { work(); });
    run(signature, 1, [](int64_t, char*) {}, [](int64_t) {});
  }

  /// Reads from what `peer` has offered, starting `offset` bytes into it.
  void read_offer(int peer, int64_t offset, std::span<char> into) const {
    const char* offered = nullptr;
    std::memcpy(static_cast<void*>(&offered), slot_of(peer), sizeof offered);
    if (segment_->read(peer, offered + offset, into)) return;
    fail("the process of rank ", members_[peer],
         " has ended, or no longer lets its memory be read");
  }

  void all_gather_in_place(uint64_t signature, const at::Tensor& whole, const at::Tensor& own,
                           int64_t chunk) {
    // One system call copies less than 2 GiB.
    const Pieces pieces(whole, chunk, size_, int64_t{1} << 30);
    offer_in_place(signature, own.const_data_ptr(), [&] {
      for (int64_t index = 0; index < pieces.count(); ++index) {
        const int64_t offset = index * pieces.stride;
        for (int peer = 0; peer < size_; ++peer) {
          const std::span<char> place = pieces.of(peer, index);
          if (place.empty()) continue;
          if (peer != rank_) {
            read_offer(peer, offset, place);
          } else if (const char* source = bytes_of(own).data() + offset; source != place.data()) {
            std::memcpy(place.data(), source, place.size());
          }
        }
      }
    });
  }

  void reduce_scatter_in_place(uint64_t signature, const at::Tensor& own, const at::Tensor& whole,
                               int64_t chunk) {
    // The peers' terms stay in the cache between their copy and their sum.
    const int64_t stride = std::max<int64_t>(kInPlaceBytes / (size_ - 1) / 64 * 64, 32 << 10);
    const Pieces pieces(whole, chunk, size_, stride);
    const at::Tensor terms = scratch_vector(size_ * stride, at::kByte, at::kCPU);
    offer_in_place(signature, whole.const_data_ptr(), [&] {
      for (int64_t index = 0; index < pieces.count(); ++index) {
        const std::span<char> mine = pieces.of(rank_, index);
        if (mine.empty()) break;
        sum_terms(whole, mine, bytes_of(own).data() + index * stride, [&](int peer) {
          const std::span<char> term = bytes_of(terms).subspan(peer * stride, mine.size());
          read_offer(peer, mine.data() - pieces.bytes.data(), term);
          return term.data();
        });
      }
    });
  }

  SharedSegment::Member& self() const { return segment_->member(rank_); }
  /// Returns the peer's slot for the round that this rank is reading.
  char* slot_of(int peer) const { return segment_->slot(peer, self().consumed); }

  /// Returns a rank whose counter is below `least`, if there is one.
  std::optional<int> behind(Counter counter, int64_t least) const {
    for (int peer = 0; peer < size_; ++peer) {
      if (segment_->member(peer).*counter < least) return peer;
    }
    return std::nullopt;
  }

  /// Runs the rounds of one collective. `post(round, slot)` writes this rank's data, and
  /// `consume(round)` reads the peers' data. A rank may post up to kSlots rounds ahead of the
  /// slowest reader.
  template <typename Post, typename Consume>
  void run(uint64_t signature, int64_t rounds, const Post& post, const Consume& consume) {
    using Member = SharedSegment::Member;
    Member& own = self();
    const int64_t first = own.consumed;
    const int64_t end = first + rounds;
    const auto reading = [&] {
      return behind(&Member::consumed, own.posted + 1 - SharedSegment::kSlots);
    };
    const auto writing = [&] { return behind(&Member::posted, own.consumed + 1); };
    const auto can_post = [&] { return own.posted < end && !reading(); };
    while (own.consumed < end) {
      if (can_post()) {
        post(own.posted - first, segment_->slot(rank_, own.posted));
        own.signatures.at(own.posted % SharedSegment::kSlots) = signature;
        ++own.posted;
      } else if (!writing()) {
        await_verdict_unless_all_signed(signature);
        consume(own.consumed - first);
        ++own.consumed;
      } else {
        sleep([&] {
          return can_post() ? std::nullopt : own.posted > own.consumed ? writing() : reading();
        });
        continue;
      }
      wake_peers();
    }
  }

  /// Blocks forever if any peer posted this round with a different signature, so that ranks that
  /// have diverged never mix their data. The watchdog then reports the first call that differed.
  void await_verdict_unless_all_signed(uint64_t signature) const {
    for (int peer = 0; peer < size_; ++peer) {
      const auto& signatures = segment_->member(peer).signatures;
      while (signatures.at(self().consumed % SharedSegment::kSlots) != signature) {
        std::this_thread::sleep_for(std::chrono::hours(1));
      }
    }
  }

  void wake_peers() const {
    for (int peer = 0; peer < size_; ++peer) {
      SharedSegment::Member& member = segment_->member(peer);
      if (member.asleep && member.asleep.exchange(false)) member.bell.post();
    }
  }

  /// Sleeps until a peer wakes this rank or 50 ms pass. `awaited` returns the rank that this rank
  /// is waiting for, or nullopt if the wait is over. Throws if the awaited rank's process has
  /// ended.
  template <typename Awaited>
  void sleep(const Awaited& awaited) const {
    using namespace std::chrono_literals;
    self().asleep = true;
    const std::optional<int> peer = awaited();
    const bool silent = peer && !self().bell.timed_wait(std::chrono::system_clock::now() + 50ms);
    self().asleep = false;
    if (silent && !segment_->is_alive(*peer) && awaited() == peer) {
      fail("the process of rank ", members_[*peer], " has ended");
    }
  }

  std::unique_ptr<SharedSegment> segment_;
  std::vector<int> members_;
  int rank_;
  int size_;
};

}  // namespace

BackendPtr connect_shared_memory(const Rendezvous& rendezvous) {
  // Larger groups do not use shared memory. Each slot needs a compartment for every peer, so the
  // segment would exceed 128 MiB.
  constexpr int kMostMembers = 128;
  auto segment = rendezvous.size() <= kMostMembers ? SharedSegment::connect(rendezvous) : nullptr;
  if (!segment) return nullptr;
  return c10::make_intrusive<HostBackend>(
      std::make_shared<SharedMemoryTransport>(std::move(segment), rendezvous), "shared memory",
      rendezvous.rank, rendezvous.size());
}

}  // namespace zeroshard
