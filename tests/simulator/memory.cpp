#include "simulator/memory.h"

#include "simulator/allocators.h"
#include "simulator/host_access.h"
#include "simulator/report.h"

namespace zeroshard::simulator {

std::string Access::describe() const {
  return text(name, use == Use::kWrite ? " (a write on " : " (a read on ",
              simulator::describe(stream), ")");
}

std::string Block::describe() const {
  return text(tensor.empty() ? text("a buffer of ", bytes, " bytes") : "a tensor " + tensor,
              is_pinned() ? " in pinned memory" : text(" on ", owner->device()));
}

std::map<const char*, Block>& blocks() { return lasting<std::map<const char*, Block>>(); }

Block* find_block(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  auto after = blocks().upper_bound(byte);
  if (after == blocks().begin()) return nullptr;
  Block& block = (--after)->second;
  return byte < block.address + block.bytes ? &block : nullptr;
}

bool is_pinned(const void* address) {
  const std::scoped_lock lock(state_mutex());
  const Block* block = find_block(address);
  return block != nullptr && block->is_pinned();
}

std::shared_ptr<char> access(const Launch& launch, const void* address, int64_t bytes, Use use) {
  const std::scoped_lock lock(state_mutex());
  Block* block = find_block(address);
  if (block == nullptr) {
    report_and_abort(text("an illegal address: ", launch.name, " on ", describe(launch.stream),
                          " uses memory that has been freed, or that is the host's."));
  }
  const int64_t begin = static_cast<const char*>(address) - block->address;
  if (begin + bytes > block->bytes) {
    report_and_abort(text("an illegal address: ", launch.name, " runs past the end of ",
                          block->describe(), "."));
  }
  const Access now{launch.name, launch.stream, launch.number(), {begin, begin + bytes}, use};
  const Clock host = host_clock();
  std::erase_if(block->accesses, [&](const Access& earlier) {
    // Two threads that share a stream may get here in the other order than they launched.
    const bool same_stream = earlier.stream == now.stream;
    const Range shared = earlier.bytes.intersect(now.bytes);
    const bool conflicts = !shared.empty() && (use == Use::kWrite || earlier.use == Use::kWrite);
    if (conflicts && !same_stream && !earlier.is_before(launch.clock)) {
      report_and_abort(text("a race between streams: ", now.describe(), " does not wait for ",
                            earlier.describe(), ". Both use ", block->describe(), "."));
    }
    const bool superseded = same_stream && earlier.use <= use && shared == earlier.bytes;
    return superseded || earlier.is_before(host);
  });
  block->accesses.push_back(now);
  if (block->is_pinned()) close_to_host(*block);
  return {block->shadow, block->shadow.get() + begin};
}

void release_memory(const Clock& host) {
  reopen_to_host(host);
  release_withheld_memory(host);
}

}  // namespace zeroshard::simulator
