#include "simulator/kernel_launch.h"

#include <cstring>
#include <map>

#include "simulator/devices.h"
#include "simulator/host_access.h"
#include "simulator/report.h"
#include "simulator/uninitialized.h"

namespace zeroshard::simulator {

KernelState kernel_state;

struct KernelLaunch::Running {
  /// A block that an argument points into, and the hull of the bytes that the kernel has used.
  struct Reachable {
    const char* address;
    int64_t bytes;
    std::shared_ptr<char> shadow;
    std::string name;
    bool is_table;
    std::array<Range, 2> used{Range{INT64_MAX, 0}, Range{INT64_MAX, 0}};  // By Use.
  };

  C10_ALWAYS_INLINE void note(const char* address, int64_t bytes, Use use) {
    const auto after = reachable.upper_bound(address);
    if (after == reachable.begin()) report_illegal_address(use);
    Reachable& block = std::prev(after)->second;
    const int64_t begin = address - block.shadow.get();
    if (begin + bytes > block.bytes) report_illegal_address(use);
    Range& used = block.used[static_cast<size_t>(use)];
    used = {std::min(used.begin, begin), std::max(used.end, begin + bytes)};
    // A wide load holds several numbers, of which none is wider than 4 bytes.
    if (use == Use::kRead && bytes > 1 && !block.is_table &&
        has_uninitialized_word({address, static_cast<size_t>(bytes)}, bytes <= 8 ? bytes : 4)) {
      report_uninitialized(block, begin);
    }
  }

  [[noreturn]] void report_uninitialized(const Reachable& block, int64_t byte) const {
    report_and_abort(text("a read of uninitialized device memory: ", where(), " reads byte ", byte,
                          " of ", block.name, ", which nothing has written."));
  }

  [[noreturn]] void report_illegal_address(Use use) const {
    report_and_abort(text("an illegal address: ", where(), use == Use::kRead ? " reads" : " writes",
                          " the host's memory, or outside the tensors that it was given."));
  }

  std::string where() const {
    return text(launch.name, " on ", describe(launch.stream), ", in thread ", kernel_state.thread.x,
                " of block ", kernel_state.block.x, ",");
  }

  Grid grid;
  Launch launch;
  std::map<const char*, Reachable> reachable{};  // By the address of the shadow.
  // The shadow of each table, and its bytes from before its pointers were replaced.
  std::vector<std::pair<std::shared_ptr<char>, std::string>> tables{};
};

namespace {

// One kernel runs at a time. The hooks below know its thread by the stack.
constexpr uintptr_t kKernelStackBytes = 1 << 16;
std::atomic<uintptr_t> kernel_stack = 0;
KernelLaunch::Running* running_kernel = nullptr;

C10_ALWAYS_INLINE void on_load_or_store(const void* address, size_t bytes, Use use) {
  const uintptr_t stack = kernel_stack.load(std::memory_order_relaxed);
  const auto is_on_stack = [&](const void* place) {
    return reinterpret_cast<uintptr_t>(place) - stack + kKernelStackBytes < 2 * kKernelStackBytes;
  };
  const bool built_in = address >= &kernel_state && address < &kernel_state + 1;
  if (built_in || is_on_stack(address) || !is_on_stack(__builtin_frame_address(0))) return;
  running_kernel->note(static_cast<const char*>(address), static_cast<int64_t>(bytes), use);
}

}  // namespace

KernelLaunch::KernelLaunch(const Grid& grid) {
  TORCH_CHECK(grid.blocks > 0 && grid.blocks <= INT32_MAX && grid.threads > 0 &&
                  grid.threads <= 1024 && grid.stream.device() == current_device(),
              "CUDA error: invalid configuration argument for ", grid.name);
  running_ = std::make_unique<Running>(grid, launch_kernel(grid.name, grid.stream));
}

KernelLaunch::~KernelLaunch() {
  for (const auto& [shadow, bytes] : running_->tables) std::ranges::copy(bytes, shadow.get());
}

void KernelLaunch::point_at_shadows(void* argument, size_t bytes) {
  const std::scoped_lock lock(state_mutex());
  for (size_t offset = 0; offset + sizeof(char*) <= bytes; offset += sizeof(char*)) {
    char* slot = static_cast<char*>(argument) + offset;
    const char* pointer = nullptr;
    std::memcpy(static_cast<void*>(&pointer), slot, sizeof pointer);
    const Block* block = find_block(pointer);
    if (block == nullptr) continue;
    if (block->owner && block->owner->device() != running_->grid.stream.device()) {
      report_and_abort(text("mixed devices: ", running_->launch.name, " on ",
                            describe(running_->grid.stream), " is given ", block->describe(), "."));
    }
    // The only tensors of signed bytes that the library's kernels take are the tables of
    // kernels/table.h.
    const bool is_table = block->tensor.starts_with("Char[");
    const Running::Reachable reached{block->address, block->bytes, block->shadow, block->describe(),
                                     is_table};
    if (running_->reachable.emplace(block->shadow.get(), reached).second && is_table) {
      running_->tables.emplace_back(block->shadow, std::string(block->shadow.get(), block->bytes));
      point_at_shadows(block->shadow.get(), block->bytes);
    }
    pointer = block->shadow.get() + (pointer - block->address);
    std::memcpy(slot, static_cast<const void*>(&pointer), sizeof pointer);
  }
}

void KernelLaunch::run(c10::function_ref<void()> thread) {
  {
    const std::scoped_lock lock(lasting<std::mutex>());
    running_kernel = running_.get();
    kernel_stack = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
    KernelState& state = kernel_state;
    state.blocks.x = static_cast<unsigned>(running_->grid.blocks);
    state.threads.x = static_cast<unsigned>(running_->grid.threads);
    for (state.block.x = 0; state.block.x < state.blocks.x; ++state.block.x) {
      for (state.thread.x = state.threads.x; state.thread.x-- > 0;) thread();
    }
    kernel_stack = 0;
  }
  for (const auto& [shadow, block] : running_->reachable) {
    for (const Use use : {Use::kRead, Use::kWrite}) {
      const Range used = block.used[static_cast<size_t>(use)];
      if (!used.empty()) access(running_->launch, block.address + used.begin, used.size(), use);
    }
  }
}

// The calls that -fsanitize=thread puts into the kernels. ThreadSanitizer itself is not linked.
#define ZEROSHARD_HOOKS(bytes)                                                             \
  void __tsan_read##bytes(void* address) { on_load_or_store(address, bytes, Use::kRead); } \
  void __tsan_write##bytes(void* address) { on_load_or_store(address, bytes, Use::kWrite); }
extern "C" {
ZEROSHARD_HOOKS(1)
ZEROSHARD_HOOKS(2)
ZEROSHARD_HOOKS(4)
ZEROSHARD_HOOKS(8)
ZEROSHARD_HOOKS(16)
void __tsan_read_range(void* address, size_t bytes) {
  on_load_or_store(address, bytes, Use::kRead);
}
void __tsan_write_range(void* address, size_t bytes) {
  on_load_or_store(address, bytes, Use::kWrite);
}
void __tsan_vptr_update(void** /*place*/, void* /*table*/) {}
void __tsan_init() {}
void* __tsan_atomic64_load(void* const* address, int /*order*/) {
  return __atomic_load_n(address, __ATOMIC_SEQ_CST);
}
}
#undef ZEROSHARD_HOOKS

}  // namespace zeroshard::simulator
