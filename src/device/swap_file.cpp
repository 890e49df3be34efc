#include "device/swap_file.h"

#include <future>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/failure_of.h"
#include "base/plain_tensors.h"
#include "device/piece_stream.h"
#include "device/streams.h"

namespace zeroshard {
namespace {

constexpr int64_t kAlignment = File::kDirectAlignment;
constexpr int64_t kBounceBytes = int64_t{8} << 20;

File create_swap_file(const fs::path& folder) {
  std::optional<File> file;
  const auto failure = failure_of([&] {
    fs::create_directories(folder);
    file.emplace(File::create_unnamed(folder));
  });
  if (failure) {
    fail("nvme_path ", folder, " cannot be used (", *failure,
         "). Give a writable folder on a local disk that supports direct I/O.");
  }
  if (file->is_in_memory()) {
    fail("nvme_path ", folder,
         " is on tmpfs, which is memory, so offloading there would save none. Give a folder on a "
         "local disk, or offload to \"cpu\".");
  }
  return std::move(*file);
}

void add_duration(std::atomic<double>& seconds, const std::function<void()>& work) {
  const auto began = std::chrono::steady_clock::now();
  work();
  seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

}  // namespace

/// The part of the file that holds one vector.
class SwapFile::Extent final : public LocalVector::Backing {
 public:
  Extent(std::shared_ptr<SwapFile> file, Range bytes, at::Device device)
      : file_(std::move(file)), bytes_(bytes), device_(device) {}
  Extent(const Extent&) = delete;
  Extent& operator=(const Extent&) = delete;
  ~Extent() override { file_->release(bytes_); }

  Transfer read(const at::Tensor& out, int64_t first) override {
    return file_->start([file = file_.get(), offset = offset_of(first, out), out] {
      file->transfer(offset, bytes_of(out), Direction::kRead);
    });
  }

  Transfer write(const at::Tensor& values, int64_t first) override {
    const at::Tensor host =
        values.is_cpu()
            ? values
            : staging(values.numel(), values.scalar_type()).copy_(values, /*non_blocking=*/true);
    return file_->start_write(static_cast<int64_t>(host.nbytes()),
                              [file = file_.get(), offset = offset_of(first, host), host,
                               download = Fence(values.device())] {
                                download.block_host();
                                file->transfer(offset, bytes_of(host), Direction::kWrite);
                              });
  }

  at::Tensor staging(int64_t numel, at::ScalarType dtype) const override {
    return device_.is_cpu() ? file_->pool_->take(numel, dtype)
                            : allocate_pinned(numel, dtype, device_);
  }

  int64_t piece_elements() const override {
    // An update has a weight, a gradient and two moments for each element.
    constexpr int64_t kBytesPerElement = 16;
    constexpr int64_t kPieces = PieceStream::kAhead + 1;
    return round_up(file_->window_bytes_ / 2 / kPieces / kBytesPerElement, kAlignment);
  }

  bool is_on_disk() const override { return true; }

 private:
  int64_t offset_of(int64_t first, const at::Tensor& values) const {
    return bytes_.begin + first * values.element_size();
  }

  std::shared_ptr<SwapFile> file_;
  Range bytes_;
  at::Device device_;
};

std::shared_ptr<SwapFile> SwapFile::in(const fs::path& folder, int64_t window_bytes) {
  static auto* const kOpen = new std::map<std::pair<fs::path, int64_t>, std::weak_ptr<SwapFile>>;
  static auto* const kMutex = new std::mutex;
  const std::scoped_lock lock(*kMutex);
  const fs::path absolute = fs::absolute(folder);
  std::weak_ptr<SwapFile>& known = (*kOpen)[{absolute, window_bytes}];
  std::shared_ptr<SwapFile> file = known.lock();
  if (!file || file->has_failed_) {
    // A forked child would wait for ever for the file's thread, which it does not have.
    known = file = {new SwapFile(absolute, window_bytes), [](const SwapFile* ended) {
                      if (!ended->creator_.is_forked()) delete ended;
                    }};
  }
  return file;
}

SwapFile::SwapFile(const fs::path& folder, int64_t window_bytes)
    : folder_(folder), window_bytes_(window_bytes), file_(create_swap_file(folder)) {
  const PlainTensors plain;
  bounce_ = zeroshard::allocate(kBounceBytes, at::kByte, at::kCPU);
}

LocalVector SwapFile::allocate(int64_t numel, at::ScalarType dtype, at::Device device) {
  const int64_t bytes = round_up(
      std::max<int64_t>(1, numel) * static_cast<int64_t>(at::elementSize(dtype)), kAlignment);
  const std::scoped_lock lock(space_mutex_);
  const auto unused = free_extents_.extract(bytes);
  const int64_t offset = unused.empty() ? std::exchange(end_, end_ + bytes) : unused.mapped();
  if (const auto failure = failure_of([&] { file_.reserve(offset, bytes); })) {
    file_.discard(offset, bytes);
    fail("the disk of nvme_path ", folder_, " has no room for the offloaded state (", *failure,
         "). Free some space there, or choose another folder.");
  }
  return {std::make_shared<Extent>(shared_from_this(), Range{offset, offset + bytes}, device),
          numel, dtype};
}

// An extent is used again only if its space could be freed, because only then does it read as
// zeros.
void SwapFile::release(Range extent) {
  if (creator_.is_forked()) return;
  thread_.run([this, extent] {
    const std::scoped_lock lock(space_mutex_);
    if (file_.discard(extent.begin, extent.size()))
      free_extents_.emplace(extent.size(), extent.begin);
  });
}

Transfer SwapFile::start(std::function<void()> work) {
  // The future keeps the task alive, so the task gives up `work`, and with it the buffer.
  const auto task =
      std::make_shared<std::packaged_task<void()>>([this, work = std::move(work)]() mutable {
        const auto own = std::exchange(work, nullptr);
        if (!failure_) add_duration(traffic_.busy_seconds, [&] { failure_ = failure_of(own); });
        if (!failure_) return;
        has_failed_ = true;
        fail("the offloaded state in nvme_path ", folder_, " is lost (", *failure_,
             "). Check that disk, and start again from the last checkpoint, which is intact.");
      });
  const std::shared_future<void> end = task->get_future();
  thread_.run([task] { (*task)(); });
  return {[this, end] { add_duration(traffic_.waiting_seconds, [&] { end.get(); }); }};
}

Transfer SwapFile::start_write(int64_t bytes, std::function<void()> work) {
  const std::scoped_lock lock(writes_mutex_);
  while (!writes_.empty() && written_bytes_ + bytes > window_bytes_ / 2) {
    writes_.front().first.wait();
    written_bytes_ -= writes_.front().second;
    writes_.pop_front();
  }
  written_bytes_ += std::max(bytes, kAlignment);
  return writes_.emplace_back(start(std::move(work)), std::max(bytes, kAlignment)).first;
}

void SwapFile::flush() {
  start([] {}).wait();
}

void SwapFile::transfer_aligned(int64_t offset, std::span<char> bytes, Direction direction) {
  if (direction == Direction::kRead) {
    file_.read(offset, bytes);
    traffic_.bytes_read += std::ssize(bytes);
  } else {
    file_.write(offset, {bytes.data(), bytes.size()});
    traffic_.bytes_written += std::ssize(bytes);
  }
}

void SwapFile::transfer(int64_t offset, std::span<char> bytes, Direction direction) {
  while (!bytes.empty()) {
    const int64_t skipped = offset % kAlignment;
    int64_t done = std::ssize(bytes) / kAlignment * kAlignment;
    if (done > 0 && skipped == 0 && reinterpret_cast<uintptr_t>(bytes.data()) % kAlignment == 0) {
      transfer_aligned(offset, bytes.first(done), direction);
    } else {
      done = std::min(std::ssize(bytes), kBounceBytes - skipped);
      const int64_t start = offset - skipped;
      const std::span<char> blocks = bytes_of(bounce_).first(round_up(skipped + done, kAlignment));
      if (direction == Direction::kRead) {
        transfer_aligned(start, blocks, Direction::kRead);
        std::ranges::copy(blocks.subspan(skipped, done), bytes.begin());
      } else {
        // The first and the last block may hold other values, which must be kept.
        if (skipped > 0) transfer_aligned(start, blocks.first(kAlignment), Direction::kRead);
        if (skipped + done < std::ssize(blocks))
          transfer_aligned(start + std::ssize(blocks) - kAlignment, blocks.last(kAlignment),
                           Direction::kRead);
        std::ranges::copy(bytes.first(done), blocks.begin() + skipped);
        transfer_aligned(start, blocks, Direction::kWrite);
      }
    }
    offset += done;
    bytes = bytes.subspan(done);
  }
}

}  // namespace zeroshard
