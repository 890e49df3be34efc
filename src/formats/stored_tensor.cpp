#include "formats/stored_tensor.h"

#include <ATen/ATen.h>

#include "base/file_kinds.h"
#include "device/memory.h"

namespace zeroshard {

void StoredTensor::read_into(const at::Tensor& out, int64_t first) const {
  if (out.numel() == 0) return;
  if (out.is_cpu() && out.scalar_type() == dtype) return read(bytes_of(out), first);
  constexpr int64_t kScratchElements = int64_t{1} << 21;
  // A GPU copies from pinned memory at several times the speed.
  const at::Tensor scratch = at::empty({std::min(out.numel(), kScratchElements)},
                                       at::TensorOptions(dtype).pinned_memory(out.is_cuda()));
  for (const at::Tensor& piece : out.view(-1).split(kScratchElements)) {
    const at::Tensor part = scratch.narrow(0, 0, piece.numel());
    read(bytes_of(part), first);
    piece.copy_(part);
    first += piece.numel();
  }
}

StoredTensor StoredTensor::sliced(const Split& split) const {
  if (split.ranks == 1) return *this;
  const auto read_runs = [split, read = read, width = element_bytes()](std::span<char> out,
                                                                       int64_t first) {
    split.for_each_run({first, first + std::ssize(out) / width}, [&](Range run) {
      read(out.first(run.size() * width), run.begin);
      out = out.subspan(run.size() * width);
    });
  };
  return {name, dtype, split.slice_shape(), read_runs, aliases};
}

StoredTensor::Reader contiguous_reader(std::shared_ptr<const File> file, int64_t offset,
                                       at::ScalarType dtype) {
  return [file = std::move(file), offset, width = static_cast<int64_t>(at::elementSize(dtype))](
             std::span<char> out, int64_t first) { file->read(offset + first * width, out); };
}

int64_t checked_bytes(const Shape& shape, at::ScalarType dtype, const std::string& what) {
  // Count a size of zero as one, so that the bound also rules out overflow in a product of only
  // some of the sizes, such as a stride.
  auto bound = static_cast<double>(at::elementSize(dtype));
  for (const int64_t size : shape)
    bound *= size < 0 ? INFINITY : std::max(1.0, static_cast<double>(size));
  if (shape.size() > 32 || bound > 0x1p56) {
    fail(what, " has the shape [", listing(shape),
         "], which is negative or past the limits of 32 "
         "dimensions and 2^56 bytes. The file is damaged: copy it again.");
  }
  return element_count(shape) * static_cast<int64_t>(at::elementSize(dtype));
}

std::shared_ptr<const File> open_weights_file(const fs::path& path) {
  auto file = std::make_shared<const File>(File::open_unchanging(path));
  const std::string start = file->read(0, std::min<int64_t>(file->size(), 64));
  refuse_lfs_pointer(start, path.string());
  if (start.size() < 8)
    fail(path, " is truncated: it has ", start.size(), " bytes. Copy it again.");
  return file;
}

}  // namespace zeroshard
