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

Snapshot::Snapshot(const CheckpointContents& contents, const ProcessGroups& groups)
    : rank_(groups.all.rank()) {
  manifest.world_size = groups.all.size();
  manifest.tensor_size = groups.tensor.size();
  manifest.training = contents.training;
  for (const auto& [names, role, values, layout, buffer_shape] : contents.entries) {
    Manifest::Tensor tensor{.name = names.front(),
                            .role = role,
                            .dtype = values.scalar_type(),
                            .shape = layout ? layout->slice().shape : values.sizes().vec(),
                            .aliases = {names.begin() + 1, names.end()}};
    if (buffer_shape) {
      tensor.shape = buffer_shape->of_first_rank;
      tensor.resizable = buffer_shape->varies;
    }
    if (!layout && role == Manifest::Role::kOptimizer) tensor.value = values.item<double>();
    if (layout && layout->partition.numel > 0) {
      add_sharded(std::move(tensor), *layout, values);
    } else {
      add_whole(std::move(tensor), values);
    }
  }
  for (const auto& [name, values] : contents.rank_state) {
    files_[{Content::kRank, 0}].push_back(
        {name, {Shape(values.dim()), values.sizes().vec()}, values_.size()});
    values_.push_back(values);
  }
}

void Snapshot::add_piece(const Manifest::Tensor& tensor, size_t file, const Box& box,
                         const at::Tensor& values) {
  const Content content =
      tensor.role == Manifest::Role::kOptimizer ? Content::kOptimizer : Content::kWeights;
  auto& pieces = files_[{content, file}];
  pieces.push_back({tensor.name, box, values_.size()});
  // PyTorch's loader wants every name, and safetensors cannot share data between names.
  for (const std::string& alias : tensor.aliases) pieces.push_back({alias, box, values_.size()});
  values_.push_back(values);
}

void Snapshot::add_sharded(Manifest::Tensor tensor, const ShardLayout& layout,
                           const at::Tensor& local) {
  const Split split = layout.slice();
  const FileShare own(layout);
  tensor.chunk = own.chunk;
  tensor.share = own.share;
  tensor.shards = layout.groups->shard.size();
  tensor.split = layout.split;
  // Every tensor-parallel rank has a copy of a tensor that is not split, and only the first writes
  // it.
  if (tensor.split || layout.groups->tensor.rank() == 0) {
    const Shape strides = row_major_strides(layout.shape);
    for (size_t file = 0; const Box& box : split.boxes(own.range)) {
      const int64_t start =
          std::inner_product(box.offsets.begin(), box.offsets.end(), strides.begin(),
                             local.storage_offset() - layout.range().begin);
      add_piece(tensor, file++, split.place(box), local.as_strided(box.sizes, strides, start));
    }
  }
  manifest.tensors.push_back(std::move(tensor));
}

void Snapshot::add_whole(Manifest::Tensor tensor, const at::Tensor& values) {
  tensor.chunk = tensor.share = element_count(tensor.shape);
  if (rank_ == 0) add_piece(tensor, 0, {Shape(tensor.shape.size()), tensor.shape}, values);
  manifest.tensors.push_back(std::move(tensor));
}

void Snapshot::copy_to_host() {
  const auto room_for = [](const at::Tensor& values) {
    return round_up(static_cast<int64_t>(values.nbytes()), 256);
  };
  int64_t remaining = 0;
  for (const at::Tensor& values : values_) remaining += values.is_cpu() ? 0 : room_for(values);
  std::unordered_set<at::Device> devices;
  at::Tensor spare;  // The unused end of the latest block of pinned memory.
  for (at::Tensor& values : values_) {
    if (values.is_cpu() || values.numel() == 0) {
      values =
          allocate(values.numel(), values.scalar_type(), at::kCPU).view_as(values).copy_(values);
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
    values = place.view_as(values).copy_(values, /*non_blocking=*/true);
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
    return values_[piece.values].element_size();
  });
  SafetensorsHeader header{.metadata = {{"format", "pt"}, {"DCP_VERSION", "1.0"}}};
  json::object offsets;
  int64_t blocks = 0;
  for (const auto& [name, box, index] : pieces) {
    blocks += ceil_div(header.add(name, values_[index].scalar_type(), box.sizes).bytes.size(),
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
    const at::Tensor values = values_[piece.values].reshape(-1);
    if (values.numel() == 0) continue;
    for (const at::Tensor& block : values.split(Manifest::kBlockBytes / values.element_size())) {
      const at::Tensor host = block.cpu().resolve_conj().resolve_neg().contiguous();
      const std::string_view bytes(bytes_of(host).data(), host.nbytes());
      checksums += to_hex(checksum_block(bytes));
      file.write(part.bytes, bytes);
      part.bytes += std::ssize(bytes);
      if (part.bytes - synced < kSyncBytes) continue;
      file.start_sync(synced, kSyncBytes);
      synced += kSyncBytes;
    }
  }
  const std::string encoded = header.encode();
  part.header_checksum = hash_bytes(encoded);
  file.write(0, encoded);
  file.sync();
  return part;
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
