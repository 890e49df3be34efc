#include "checkpoint/reader.h"

#include <set>

#include "base/fail.h"
#include "base/hash.h"
#include "checkpoint/snapshot.h"
#include "formats/safetensors.h"
#include "kernels/checksum.h"

namespace zeroshard {
namespace {

using Content = Manifest::Content;
constexpr int64_t kBlock = Manifest::kBlockBytes;
constexpr const char* kRemedy = " Restore it from a copy, or load an earlier checkpoint.";

}  // namespace

/// Reads one data file of a checkpoint, and remembers which blocks have passed their checksums.
class CheckpointReader::PartReader {
 public:
  // A tensor in this file, which holds the part `box` of a full tensor. `first_block` is the index
  // of the piece's first checksum in the file's list.
  struct Piece {
    SafetensorsHeader::Entry entry;
    Box box;
    int64_t first_block = 0;
  };

  PartReader(const fs::path& folder, const Manifest::Part& part, RecentFiles& files)
      : path_(folder / part.name), files_(files) {
    if (!fs::exists(path_)) fail(path_, " is missing.", kRemedy);
    const auto file = files_.open(path_);
    if (file->size() != part.bytes) {
      fail(path_, " has ", file->size(), " bytes where ", part.bytes,
           " were saved: it is truncated, or "
           "is another file.",
           kRemedy);
    }
    const std::string encoded = SafetensorsHeader::read_encoded(*file);
    if (hash_bytes(encoded) != part.header_checksum) {
      fail(path_, " does not match its checksum: it is damaged, or is another file.", kRemedy);
    }
    data_start_ = std::ssize(encoded);
    SafetensorsHeader header =
        SafetensorsHeader::parse(encoded, part.bytes - data_start_, path_.string());
    checksums_ = header.metadata[kChecksumsKey];
    const json::value offsets = parse_json(header.metadata[kOffsetsKey], path_.string());
    int64_t blocks = 0;
    for (const auto& entry : header.entries) {
      boost::system::error_code error;
      const json::value* placed =
          offsets.is_object() ? offsets.get_object().if_contains(entry.name) : nullptr;
      const json::value* start =
          placed != nullptr ? placed->find_pointer("/saved_offsets", error) : nullptr;
      const auto parsed = json::try_value_to<Shape>(start != nullptr ? *start : json::value());
      if (!parsed) fail(path_, " does not say where ", entry.name, " belongs.", kRemedy);
      pieces[entry.name] = {entry, {*parsed, entry.shape}, blocks};
      blocks += ceil_div(entry.bytes.size(), kBlock);
    }
    if (checksums_.size() != blocks * kDigits) fail(path_, " lacks checksums.", kRemedy);
    verified_ = std::vector<std::atomic<bool>>(blocks);
  }

  /// Reads the range `bytes`, counted from the start of the piece, into `out` and verifies its
  /// checksums. If `out` is empty, only verifies the checksums.
  void read(const Piece& piece, Range bytes, std::span<char> out) {
    const int64_t start = data_start_ + piece.entry.bytes.begin;
    std::shared_ptr<const File> opened;
    for (int64_t block = bytes.begin / kBlock; block * kBlock < bytes.end; ++block) {
      const Range whole{block * kBlock, std::min((block + 1) * kBlock, piece.entry.bytes.size())};
      const Range part = whole.intersect(bytes);
      const std::span<char> target =
          out.empty() ? out : out.subspan(part.begin - bytes.begin, part.size());
      const int64_t index = piece.first_block + block;
      if (verified_[index] && out.empty()) continue;
      if (!opened) opened = files_.open(path_);
      const File& file = *opened;
      if (verified_[index]) {
        file.read(start + part.begin, target);
      } else if (std::ssize(target) == whole.size()) {
        file.read(start + whole.begin, target);
        check(index, target, piece);
      } else {
        thread_local std::vector<char> scratch;
        scratch.resize(kBlock);
        const std::span<char> all = std::span(scratch).first(whole.size());
        file.read(start + whole.begin, all);
        check(index, all, piece);
        std::ranges::copy(all.subspan(part.begin - whole.begin, target.size()), target.begin());
      }
    }
  }

  const fs::path& path() const { return path_; }

  std::map<std::string, Piece> pieces;

 private:
  static constexpr size_t kDigits = 16;

  void check(int64_t block, std::span<char> bytes, const Piece& piece) {
    if (checksums_.compare(block * kDigits, kDigits,
                           to_hex(checksum_block({bytes.data(), bytes.size()}))) != 0) {
      fail(path_, " does not match its checksum, in ", piece.entry.name, ": it is damaged.",
           kRemedy);
    }
    verified_[block] = true;
  }

  fs::path path_;
  RecentFiles& files_;
  int64_t data_start_ = 0;
  std::string checksums_;
  std::vector<std::atomic<bool>> verified_;
};

CheckpointReader::CheckpointReader(const fs::path& checkpoint)
    : folder_(checkpoint), manifest_(Manifest::read(checkpoint)) {
  for (const Manifest::Tensor& tensor : manifest_.tensors) by_name_[tensor.name] = &tensor;
  for (size_t i = 0; i < manifest_.files.size(); ++i)
    parts_by_rank_.emplace(manifest_.files[i].rank, i);
}

CheckpointReader::PartReader& CheckpointReader::open(size_t part) {
  const std::scoped_lock lock(mutex_);
  auto& reader = opened_[part];
  if (!reader) reader = std::make_shared<PartReader>(folder_, manifest_.files[part], files_);
  return *reader;
}

std::vector<size_t> CheckpointReader::parts_for(const Manifest::Tensor& tensor, Range range) const {
  if (range.empty()) return {};
  const Content content =
      tensor.role == Manifest::Role::kOptimizer ? Content::kOptimizer : Content::kWeights;
  std::vector<size_t> parts;
  for (const int64_t rank : manifest_.writers(tensor, range)) {
    for (auto [it, end] = parts_by_rank_.equal_range(rank); it != end; ++it) {
      if (manifest_.files[it->second].content == content) parts.push_back(it->second);
    }
  }
  return parts;
}

void CheckpointReader::locate(const Manifest::Tensor& tensor, const std::string& name, Range range,
                              const Visit& visit) {
  const auto width = static_cast<int64_t>(at::elementSize(tensor.dtype));
  std::map<int64_t, int64_t> covered;
  for (const size_t part : parts_for(tensor, range)) {
    PartReader& reader = open(part);
    const auto found = reader.pieces.find(name);
    if (found == reader.pieces.end()) continue;
    const Box& box = found->second.box;
    bool fits = found->second.entry.dtype == tensor.dtype &&
                box.sizes.size() == tensor.shape.size() &&
                box.offsets.size() == tensor.shape.size();
    for (size_t d = 0; fits && d < box.sizes.size(); ++d) {
      fits = box.offsets[d] >= 0 && box.offsets[d] <= tensor.shape[d] - box.sizes[d];
    }
    if (!fits)
      fail(reader.path(), " has a piece of ", name, " that does not fit the manifest.", kRemedy);
    box.region(tensor.shape).for_each_run(range, [&](Range run) {
      const int64_t index = box.index_of(tensor.shape, run.begin);
      visit(reader, name, {index * width, (index + run.size()) * width},
            (run.begin - range.begin) * width);
      covered[run.begin] = run.end;
    });
  }
  int64_t reached = range.begin;
  for (const auto& [begin, end] : covered) reached = begin == reached ? end : reached;
  if (reached < range.end)
    fail(folder_, " has no piece with element ", reached, " of ", name, ".", kRemedy);
}

StoredTensors CheckpointReader::tensors(bool optimizer) {
  StoredTensors all;
  for (const Manifest::Tensor& tensor : manifest_.tensors) {
    if ((tensor.role == Manifest::Role::kOptimizer) != optimizer) continue;
    const auto read = [self = shared_from_this(), &tensor](std::span<char> out, int64_t first) {
      const auto count = static_cast<int64_t>(out.size() / at::elementSize(tensor.dtype));
      self->locate(tensor, tensor.name, {first, first + count},
                   [&](PartReader& reader, const std::string& name, Range bytes, int64_t position) {
                     reader.read(reader.pieces.at(name), bytes,
                                 out.subspan(position, bytes.size()));
                   });
    };
    all.push_back(
        {tensor.name, tensor.dtype, tensor.shape, read, tensor.aliases, tensor.resizable});
  }
  return all;
}

StoredTensors CheckpointReader::private_tensors(int rank) {
  StoredTensors all;
  for (auto [it, end] = parts_by_rank_.equal_range(rank); it != end; ++it) {
    if (manifest_.files[it->second].content != Content::kRank) continue;
    PartReader& reader = open(it->second);
    for (const auto& [name, piece] : reader.pieces) {
      const auto read = [self = shared_from_this(), &reader, held = &piece](std::span<char> out,
                                                                            int64_t first) {
        const int64_t begin = first * static_cast<int64_t>(at::elementSize(held->entry.dtype));
        reader.read(*held, {begin, begin + std::ssize(out)}, out);
      };
      all.push_back({name, piece.entry.dtype, piece.entry.shape, read});
    }
  }
  return all;
}

StoredTensors CheckpointReader::extra_state(int rank) {
  if (!manifest_.has_extra_state) return {};
  StoredTensors all = private_tensors(rank);
  std::erase_if(all, [](const auto& each) { return !each.name.starts_with(kExtraStatePrefix); });
  for (StoredTensor& tensor : all) tensor.name.erase(0, kExtraStatePrefix.size());
  return all;
}

void CheckpointReader::verify(const std::vector<Need>& needs) {
  const Visit check = [](PartReader& reader, const std::string& key, Range bytes,
                         int64_t /*position*/) { reader.read(reader.pieces.at(key), bytes, {}); };
  for (const Need& need : needs) {
    const Manifest::Tensor& tensor = *by_name_.at(need.name);
    need.split.for_each_run(need.range, [&](Range run) {
      locate(tensor, tensor.name, run, check);
      for (const std::string& alias : tensor.aliases) locate(tensor, alias, run, check);
    });
  }
}

void CheckpointReader::verify(const Manifest::Part& part) {
  PartReader reader(folder_, part, files_);
  for (const auto& [name, piece] : reader.pieces)
    reader.read(piece, {0, piece.entry.bytes.size()}, {});
}

void CheckpointReader::require_files(const std::vector<Need>& needs) const {
  std::set<size_t> parts;
  for (const Need& need : needs) {
    need.split.for_each_run(need.range, [&](Range run) {
      for (const size_t part : parts_for(*by_name_.at(need.name), run)) parts.insert(part);
    });
  }
  std::vector<std::string> missing;
  for (const size_t part : parts) {
    if (!fs::exists(folder_ / manifest_.files[part].name))
      missing.push_back(manifest_.files[part].name);
  }
  if (missing.empty()) return;
  fail(folder_, " is missing ", listing(missing, 32),
       ". If each host saved to its own disk, copy the "
       "files together, or resume with ",
       manifest_.world_size, " ranks placed as before.");
}

}  // namespace zeroshard
