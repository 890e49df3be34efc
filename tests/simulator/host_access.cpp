#include "simulator/host_access.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <set>

#include "simulator/report.h"

namespace zeroshard::simulator {
namespace {

void on_segmentation_fault(int signal, siginfo_t* info, void* context);

struct Protection {
  static constexpr int64_t kAddresses = int64_t{1} << 44;

  Protection() {
    TORCH_CHECK(first != MAP_FAILED, "the simulator cannot reserve its addresses. See ulimit -v.");
    struct sigaction action = {};
    action.sa_sigaction = &on_segmentation_fault;
    action.sa_flags = SA_SIGINFO;
    ::sigaction(SIGSEGV, &action, &earlier_handler);
  }

  char* first = static_cast<char*>(
      ::mmap(nullptr, kAddresses, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  int64_t used = 0;
  std::set<const char*> closed_blocks;
  struct sigaction earlier_handler = {};
  const char* last_tolerated_read = nullptr;
};

void protect(const Block& block, Range bytes, int allowed) {
  const int64_t page = ::getpagesize();
  const int64_t begin = bytes.begin / page * page;
  ::mprotect(block.address + begin, bytes.end - begin, allowed);
}

/// Protection covers whole pages, so the host may have touched a byte that no copy uses. In that
/// case the page is opened, and the instruction runs again.
void check_pinned_access(const Block& block, const char* address) {
  const Range byte{address - block.address, address - block.address + 1};
  int allowed = PROT_READ | PROT_WRITE;
  for (const Access& access : block.accesses) {
    if (access.bytes.intersect(byte).empty()) continue;
    // The host may read what a copy reads. An instruction that faults a second time is a write.
    if (access.use == Use::kWrite || lasting<Protection>().last_tolerated_read == address) {
      report_and_abort(text("a race between the host and a copy: the host uses ", block.describe(),
                            " while ", access.describe(), " may still run."));
    }
    allowed = PROT_READ;
  }
  if (allowed == PROT_READ) lasting<Protection>().last_tolerated_read = address;
  protect(block, byte, allowed);
}

// The signal comes from the thread's own instruction, so the handler may lock and allocate.
void on_segmentation_fault(int /*signal*/, siginfo_t* info, void* /*context*/) {
  const std::scoped_lock lock(state_mutex());
  const auto* address = static_cast<const char*>(info->si_addr);
  const Block* block = find_block(address);
  if (is_device_address(address)) {
    const bool used = block != nullptr && !block->accesses.empty();
    report_and_abort(text("a host access to device memory: the host reads or writes ",
                          block != nullptr ? block->describe() : "a tensor that has been freed",
                          used ? ", last used by " + block->accesses.back().describe() : "", "."));
  }
  if (block != nullptr) return check_pinned_access(*block, address);
  // The fault is the program's own. The instruction runs again, and ends the process as usual.
  ::sigaction(SIGSEGV, &lasting<Protection>().earlier_handler, nullptr);
}

}  // namespace

char* reserve_device_addresses(int64_t bytes) {
  constexpr int64_t kAlignment = 512;
  auto& protection = lasting<Protection>();
  char* address = protection.first + protection.used;
  protection.used += round_up(bytes, kAlignment) + kAlignment;
  TORCH_CHECK(protection.used <= Protection::kAddresses,
              "the simulator has allocated 16 TiB in all, which is its limit. Run fewer steps.");
  return address;
}

bool is_device_address(const void* address) {
  const char* first = lasting<Protection>().first;
  return address >= first && address < first + Protection::kAddresses;
}

void close_to_host(Block& block) {
  lasting<Protection>().closed_blocks.insert(block.address);
  lasting<Protection>().last_tolerated_read = nullptr;
  protect(block, {0, block.bytes}, PROT_READ | PROT_WRITE);
  for (const Use use : {Use::kRead, Use::kWrite}) {
    for (const Access& access : block.accesses) {
      if (access.use == use)
        protect(block, access.bytes, use == Use::kRead ? PROT_READ : PROT_NONE);
    }
  }
}

void reopen_to_host(const Clock& host) {
  std::erase_if(lasting<Protection>().closed_blocks, [&](const char* address) {
    Block* block = find_block(address);
    if (block == nullptr) return true;
    const auto is_over = [&](const Access& access) { return access.is_before(host); };
    if (std::erase_if(block->accesses, is_over) > 0) close_to_host(*block);
    return block->accesses.empty();
  });
}

}  // namespace zeroshard::simulator
