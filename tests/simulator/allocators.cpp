#include "simulator/allocators.h"

#include <sys/mman.h>

#include <array>
#include <bit>

#include "simulator/devices.h"
#include "simulator/host_access.h"
#include "simulator/report.h"
#include "simulator/uninitialized.h"

namespace zeroshard::simulator {
namespace {

// LibTorch rounds every allocation up to a multiple of this.
constexpr int64_t kGranule = 512;

thread_local const AllocationPurpose* purpose = nullptr;

struct Usage {
  struct Withheld {
    c10::DeviceIndex device;
    int64_t bytes;
    Clock until;
  };

  // As in LibTorch, the active bytes are the allocated ones and the withheld ones.
  std::array<c10::CachingAllocator::Stat, kMostDevices> allocated;
  std::array<c10::CachingAllocator::Stat, kMostDevices> active;
  std::vector<Withheld> withheld;
  std::map<void*, int64_t> pinned;  // What each block counts as.
  int64_t pinned_bytes = 0;
  int64_t capacity = std::stoll(variable("ZEROSHARD_SIMULATOR_MEMORY").value_or(text(INT64_MAX)));
};

void free_device_memory(void* address) {
  const std::scoped_lock lock(state_mutex());
  const Block& block = *find_block(address);
  // LibTorch reuses the memory only after all that each recorded stream has queued or waited for.
  Clock reuse = clock_of(*block.owner);
  for (const c10::Stream stream : block.recorded) reuse.join(clock_of(stream));
  for (const Access& access : block.accesses) {
    if (access.is_before(reuse)) continue;
    report_and_abort(text("memory freed too early: ", block.describe(), " returns to the pool of ",
                          describe(*block.owner), " while ", access.describe(),
                          " may still run. Wait for that stream, or call record_stream."));
  }
  auto& usage = lasting<Usage>();
  Usage::Withheld freed{block.owner->device_index(), round_up(block.bytes, kGranule)};
  for (const c10::Stream stream : block.recorded)
    freed.until.raise(stream, clock_of(stream).at(stream));
  usage.allocated.at(freed.device).decrease(freed.bytes);
  if (host_clock().covers(freed.until)) {
    usage.active.at(freed.device).decrease(freed.bytes);
  } else {
    usage.withheld.push_back(freed);
  }
  blocks().erase(static_cast<char*>(address));
}

[[noreturn]] void run_out_of_memory(c10::Stream stream, int64_t bytes, const std::string& reason) {
  const std::string message =
      text("out of device memory: ", purpose != nullptr ? purpose->operation : "an allocation",
           " on ", describe(stream), " needs ", bytes, " bytes",
           purpose != nullptr ? " for a tensor " + purpose->tensor : "", ", but ", reason, ".");
  report(message);
  C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory. " + message);
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    const c10::Stream stream = current_stream(current_device());
    if (size == 0) return {nullptr, stream.device()};
    use_context(stream.device(), purpose != nullptr ? purpose->operation : "an allocation");
    const auto bytes = static_cast<int64_t>(size);
    const int64_t rounded = round_up(bytes, kGranule);

    const std::scoped_lock lock(state_mutex());
    auto& usage = lasting<Usage>();
    auto& allocated = usage.allocated.at(stream.device_index());
    auto& active = usage.active.at(stream.device_index());
    // Withheld memory does not count, since LibTorch waits for it before it gives up.
    if (rounded > usage.capacity - allocated.current) {
      run_out_of_memory(stream, bytes,
                        text(allocated.current, " of ", usage.capacity, " bytes are in use"));
    }
    // The padding after a kernel's `bool` argument may hold the rest of an old device address,
    // which a launch replaces. The shadow has the alignment of that address, so the `bool` keeps
    // its value.
    const std::shared_ptr<char> shadow(static_cast<char*>(std::aligned_alloc(kGranule, rounded)),
                                       &std::free);
    if (!shadow) run_out_of_memory(stream, bytes, "the host has no room to simulate them");
    mark_uninitialized({shadow.get(), static_cast<size_t>(rounded)});

    // A caching allocator hands out memory that the stream's earlier kernels may still be using.
    const Access earlier{"the kernel that had the memory before it was reused",
                         stream,
                         clock_of(stream).at(stream),
                         {0, bytes},
                         Use::kWrite};
    char* address = reserve_device_addresses(bytes);
    blocks().emplace(
        address,
        Block{
            address, bytes, shadow, stream, purpose != nullptr ? purpose->tensor : "", {earlier}});
    allocated.increase(rounded);
    active.increase(rounded);
    counts().peak_bytes = std::max<int64_t>(counts().peak_bytes, active.current);
    return {address, address, &free_device_memory, stream.device()};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "the simulator has no copy-on-write storage");
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  // LibTorch's allocator also ignores a pointer that has another deleter.
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (data.get_deleter() == &free_device_memory) record_stream(data.get(), stream);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const std::scoped_lock lock(state_mutex());
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = lasting<Usage>().allocated.at(index);
    stats.active_bytes[0] = stats.reserved_bytes[0] = lasting<Usage>().active.at(index);
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const int64_t capacity = std::min(lasting<Usage>().capacity, int64_t{1} << 60);
    return {capacity - getDeviceStats(index).active_bytes[0].current, capacity};
  }
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex index) override {
    const std::scoped_lock lock(state_mutex());
    lasting<Usage>().allocated.at(index).reset_peak();
    lasting<Usage>().active.at(index).reset_peak();
  }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::kCPU};
    // LibTorch rounds the size up to a power of two. It waits for a block's copies before it reuses
    // the block, so freeing is always safe.
    void* address = pin(bytes, std::bit_ceil(bytes));
    return {address, address, &unpin, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

c10::DeviceAllocator& device_allocator() { return lasting<DeviceAllocator>(); }
c10::Allocator& pinned_allocator() { return lasting<PinnedAllocator>(); }

void* pin(size_t bytes, size_t counted) {
  void* first = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  // With an old size of 0, mremap maps the same pages a second time.
  void* second = first == MAP_FAILED ? first : ::mremap(first, 0, bytes, MREMAP_MAYMOVE);
  TORCH_CHECK_WITH(OutOfMemoryError, second != MAP_FAILED, "cannot pin ", bytes, " bytes");
  const std::shared_ptr<char> shadow(static_cast<char*>(second),
                                     [bytes](char* start) { ::munmap(start, bytes); });
  auto* address = static_cast<char*>(first);
  const std::scoped_lock lock(state_mutex());
  blocks().emplace(address, Block{address, static_cast<int64_t>(bytes), shadow});
  auto& usage = lasting<Usage>();
  usage.pinned_bytes += usage.pinned[address] = static_cast<int64_t>(counted);
  counts().peak_pinned_bytes = std::max<int64_t>(counts().peak_pinned_bytes, usage.pinned_bytes);
  return address;
}

void unpin(void* address) {
  const std::scoped_lock lock(state_mutex());
  ::munmap(address, find_block(address)->bytes);
  blocks().erase(static_cast<char*>(address));
  lasting<Usage>().pinned_bytes -= lasting<Usage>().pinned.extract(address).mapped();
}

void record_stream(const void* address, c10::Stream stream) {
  const std::scoped_lock lock(state_mutex());
  Block* block = find_block(address);
  if (block != nullptr && block->owner != stream) block->recorded.insert(stream);
}

void release_withheld_memory(const Clock& host) {
  auto& usage = lasting<Usage>();
  std::erase_if(usage.withheld, [&](const Usage::Withheld& memory) {
    if (!host.covers(memory.until)) return false;
    usage.active.at(memory.device).decrease(memory.bytes);
    return true;
  });
}

AllocationPurpose::AllocationPurpose(std::string operation, std::string tensor)
    : operation(std::move(operation)), tensor(std::move(tensor)) {
  purpose = this;
}

AllocationPurpose::~AllocationPurpose() { purpose = nullptr; }

}  // namespace zeroshard::simulator
