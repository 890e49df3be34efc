#include "checkpoint/snapshot.h"

#include <bit>
#include <numeric>
#include <unordered_set>

#include <boost/format.hpp>

#include "base/fail.h"
#include "base/hash.h"
#include "checkpoint/file_share.h"
#include "device/memory.h"
#include "formats/safetensors.h"
#include "kernels/checksum.h"

namespace zeroshard {

using Content = Manifest::Content;

namespace {

/// The elements of `box`, within a slice of `shape` of which `local` holds those from `first` on.
LocalVector values_of_box(const LocalVector& local, int64_t first, const Shape& shape,
                          const Box& box) {
  const Shape strides = row_major_strides(shape);
  const int64_t start =
      std::inner_product(box.offsets.begin(), box.offsets.end(), strides.begin(), -first);
  if (const at::Tensor& tensor = local.tensor(); tensor.defined())
    return tensor.as_strided(box.sizes, strides, tensor.storage_offset() + start);
  const auto place_of = [=](int64_t index) {
    int64_t place = start;
    for (size_t d = strides.size(); d-- > 0; index /= box.sizes[d])
      place += index % box.sizes[d] * strides[d];
    return place;
  };
  const int64_t numel = element_count(box.sizes);
  if (place_of(numel - 1) == start + numel - 1) return local[{start, start + numel}];
  return LocalVector::computed(numel, local.dtype(), [=](const at::Tensor& out, int64_t from) {
    const Range window{place_of(from), place_of(from + out.numel() - 1) + 1};
    const at::Tensor all = local[window].load();
    int64_t done = 0;
    Region(start, box.sizes, strides).for_each_run(window, [&](Range run) {
      out.narrow(0, done, run.size()).copy_(all.narrow(0, run.begin - window.begin, run.size()));
      done += run.size();
    });
  });
}

/// Calls `visit` with the bytes of each block that has its own checksum.
void for_each_block(const LocalVector& values, const std::function<void(std::string_view)>& visit) {
  std::string begun;  // A block that spans several pieces.
  values.for_each_piece(Direction::kRead, [&](const at::Tensor& piece, Range part) {
    const at::Tensor flat = piece.reshape(-1);
    const int64_t block = Manifest::kBlockBytes / flat.element_size();
    for (int64_t first = part.begin; first < part.end;) {
      const int64_t end = std::min(part.end, (first / block + 1) * block);
      const at::Tensor host = slice(flat, {first - part.begin, end - part.begin})
                                  .cpu()
                                  .resolve_conj()
                                  .resolve_neg()
                                  .contiguous();
      const std::string_view bytes(bytes_of(host).data(), host.nbytes());
      const bool is_complete = end % block == 0 || end == values.numel();
      if (!is_complete || !begun.empty()) begun += bytes;
      if (is_complete) visit(begun.empty() ? bytes : std::string_view(std::exchange(begun, {})));
      first = end;
    }
  });
}

}  // namespace

Snapshot::Snapshot(const CheckpointContents& contents, const ProcessGroups& groups)
    : rank_(groups.all.rank()) {
  manifest.world_size = groups.all.size();
  manifest.tensor_size = groups.tensor.size();
  manifest.training = contents.training;
  manifest.fine_tuning = contents.fine_tuning;
  manifest.has_record = contents.record != nullptr;
  manifest.has_extra_state = contents.has_extra_state;
  manifest.version =
      manifest.has_record || manifest.has_extra_state ? 3 : contents.fine_tuning.version();
  for (const auto& [names, role, values, layout, buffer_shape, writer] : contents.entries) {
    Manifest::Tensor tensor{.name = names.front(),
                            .role = role,
                            .dtype = values.dtype(),
                            .shape = layout ? layout->slice().shape : values.tensor().sizes().vec(),
                            .aliases = {names.begin() + 1, names.end()}};
    if (buffer_shape) {
      tensor.shape = buffer_shape->of_first_rank;
      tensor.resizable = buffer_shape->varies;
    }
    for (const std::string& name : names) require_storable(name, tensor.dtype, tensor.shape);
    tensor.writer = writer;
    if (writer) manifest.version = 3;
    if (!layout && !writer && role == Manifest::Role::kOptimizer)
      tensor.value = values.tensor().item<double>();
    if (layout && layout->partition.numel > 0) {
      add_sharded(std::move(tensor), *layout, values);
    } else {
      add_whole(std::move(tensor), values.load());
    }
  }
  add_private(contents.rank_state);
}

void Snapshot::add_private(const NamedTensors& tensors) {
  for (const auto& [name, values] : tensors) {
    files_[{Content::kRank, 0}].push_back(
        {name, {Shape(values.dim()), values.sizes().vec()}, values_.size()});
    values_.emplace_back(values);
  }
}

void Snapshot::add_piece(const Manifest::Tensor& tensor, size_t file, const Box& box,
                         const LocalVector& values) {
  const Content content =
      tensor.role == Manifest::Role::kOptimizer ? Content::kOptimizer : Content::kWeights;
  auto& pieces = files_[{content, file}];
  pieces.push_back({tensor.name, box, values_.size()});
  // PyTorch's loader wants every name, and safetensors cannot share data between names.
  for (const std::string& alias : tensor.aliases) pieces.push_back({alias, box, values_.size()});
  values_.push_back(values);
}

void Snapshot::add_sharded(Manifest::Tensor tensor, const ShardLayout& layout,
                           const LocalVector& local) {
  const Split split = layout.slice();
  const FileShare own(layout);
  tensor.chunk = own.chunk;
  tensor.share = own.share;
  tensor.shards = layout.groups->shard.size();
  tensor.split = layout.split;
  // Every tensor-parallel rank has a copy of a tensor that is not split, and only the first writes
  // it.
  if (tensor.split || layout.groups->tensor.rank() == 0) {
    for (size_t file = 0; const Box& box : split.boxes(own.range)) {
      add_piece(tensor, file++, split.place(box),
                values_of_box(local, layout.range().begin, layout.shape, box));
    }
  }
  manifest.tensors.push_back(std::move(tensor));
}

void Snapshot::add_whole(Manifest::Tensor tensor, const at::Tensor& values) {
  tensor.chunk = tensor.share = element_count(tensor.shape);
  if (rank_ == tensor.writer.value_or(0))
    add_piece(tensor, 0, {Shape(tensor.shape.size()), tensor.shape}, values);
  manifest.tensors.push_back(std::move(tensor));
}

void Snapshot::copy_to_host() {
  const auto room_for = [](const at::Tensor& values) {
    return round_up(static_cast<int64_t>(values.nbytes()), 256);
  };
  int64_t remaining = 0;
  for (const LocalVector& each : values_)
    remaining += each.tensor().defined() && !each.tensor().is_cpu() ? room_for(each.tensor()) : 0;
  std::unordered_set<at::Device> devices;
  at::Tensor spare;  // The unused end of the latest block of pinned memory.
  for (LocalVector& each : values_) {
    const at::Tensor values = each.tensor();
    if (!values.defined()) {
      each = each.load();
      continue;
    }
    if (values.is_cpu() || values.numel() == 0) {
      each = allocate(values.numel(), values.scalar_type(), at::kCPU).view_as(values).copy_(values);
      continue;
    }
    // LibTorch rounds pinned memory up to a power of two, and keeps it for the next save. So the
    // tensors share a few blocks of exactly such sizes.
    const int64_t bytes = room_for(values);
    if (!spare.defined() || spare.numel() < bytes) {
      const uint64_t block =
          std::max(std::bit_ceil<uint64_t>(bytes), std::bit_floor<uint64_t>(remaining));
      spare = allocate_pinned(static_cast<int64_t>(block), at::kByte, values.device());
    }
    const at::Tensor place =
        spare.narrow(0, 0, bytes).view(values.scalar_type()).narrow(0, 0, values.numel());
    spare = spare.slice(0, bytes);
    remaining -= bytes;
    devices.insert(values.device());
    each = place.view_as(values).copy_(values, /*non_blocking=*/true);
  }
  for (const at::Device device : devices) copies_.emplace_back(device);
}

Manifest::Part Snapshot::write_file(const fs::path& folder, FileKey key,
                                    std::vector<Piece> pieces) const {
  // PyTorch reads every .safetensors file in the folder, so a rank's own file has another suffix.
  constexpr std::array kNames{"weights-%05d-%d.safetensors", "optimizer-%05d-%d.safetensors",
                              "rank-%05d-%d.state"};
  Manifest::Part part{.name = text(boost::format(kNames.at(static_cast<size_t>(key.first)),
                                                 std::locale::classic()) %
                                   rank_ % key.second),
                      .rank = rank_,
                      .content = key.first};
  // Putting the widest dtypes first keeps every tensor aligned without padding.
  std::ranges::stable_sort(pieces, std::greater<>(), [&](const Piece& piece) {
    return at::elementSize(values_[piece.values].dtype());
  });
  SafetensorsHeader header{.metadata = {{"format", "pt"}, {"DCP_VERSION", "1.0"}}};
  json::object offsets;
  int64_t blocks = 0;
  for (const auto& [name, box, index] : pieces) {
    blocks += ceil_div(header.add(name, values_[index].dtype(), box.sizes).bytes.size(),
                       Manifest::kBlockBytes);
    offsets[name] = {{"saved_offsets", json::value_from(box.offsets)}};
  }
  header.metadata[kOffsetsKey] = json::serialize(offsets);
  // The checksums are known only after the data has been written, so the header is written last.
  // Measure the header now, with placeholders, to find where the data starts.
  std::string& checksums = header.metadata[kChecksumsKey];
  checksums.assign(blocks * to_hex(0).size(), '0');
  part.bytes = std::ssize(header.encode());
  checksums.clear();

  constexpr int64_t kSyncBytes = int64_t{8} << 20;
  File file = File::create(folder / part.name);
  int64_t synced = 0;
  for (const Piece& piece : pieces) {
    for_each_block(values_[piece.values], [&](std::string_view bytes) {
      checksums += to_hex(checksum_block(bytes));
      file.write(part.bytes, bytes);
      part.bytes += std::ssize(bytes);
      if (part.bytes - synced < kSyncBytes) return;
      file.start_sync(synced, kSyncBytes);
      synced += kSyncBytes;
    });
  }
  const std::string encoded = header.encode();
  part.header_checksum = hash_bytes(encoded);
  file.write(0, encoded);
  file.sync();
  return part;
}

int64_t Snapshot::bytes() const {
  int64_t total = 0;
  for (const auto& [key, pieces] : files_) {
    for (const Piece& piece : pieces) total += values_[piece.values].bytes();
  }
  return total;
}

std::vector<Manifest::Part> Snapshot::write(const fs::path& folder) const {
  for (const Fence& copies : copies_) copies.block_host();
  std::vector<Manifest::Part> parts;
  parts.reserve(files_.size());
  for (const auto& [key, pieces] : files_) parts.push_back(write_file(folder, key, pieces));
  sync_parent(folder / Manifest::kFileName);
  return parts;
}

}  // namespace zeroshard
