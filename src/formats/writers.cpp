#include "formats/writers.h"

#include <caffe2/serialize/inline_container.h>

#include <bit>
#include <future>
#include <map>

#include <ATen/ATen.h>
#include <boost/multiprecision/cpp_int.hpp>

#include "base/fail.h"
#include "device/memory.h"
#include "formats/long_integers.h"
#include "formats/safetensors.h"
#include "formats/torch_dtypes.h"
#include "kernels/crc32.h"

namespace zeroshard {
namespace {

/// Copies tensors to their offsets piece by piece, and writes each piece while it reads the next.
/// If `crcs` is not null, it receives the CRC-32 of each tensor.
void copy_tensors(const TensorWriter& writer, const StoredTensors& tensors,
                  const std::vector<int64_t>& offsets, File& file,
                  std::vector<uint32_t>* crcs = nullptr) {
  // A piece is small enough to stay in the CPU's cache. It also spans several of a checkpoint's
  // checksum blocks, because a block that straddles two pieces is partly read twice.
  constexpr int64_t kPieceElements = int64_t{1} << 20;
  constexpr size_t kWorthAThread = size_t{1} << 19;
  const auto pool = std::make_shared<BufferPool>(at::kCPU);
  at::Tensor written;
  // Declare the future after `written`, so that it is destroyed first. If an exception is thrown,
  // the future's destructor then waits for a running write before the write's buffer is freed.
  std::future<void> writing;
  const auto finish_write = [&] {
    if (!writing.valid()) return;
    writing.get();
    if (writer.wrote) writer.wrote(static_cast<int64_t>(written.nbytes()));
  };
  for (size_t i = 0; i < tensors.size(); ++i) {
    const StoredTensor& tensor = tensors[i];
    for (int64_t first = 0; first < tensor.numel(); first += kPieceElements) {
      at::Tensor piece = pool->take(std::min(kPieceElements, tensor.numel() - first), tensor.dtype);
      tensor.read_into(piece, first);
      finish_write();
      written = std::move(piece);
      const std::span<char> bytes = bytes_of(written);
      const auto write = [&file, crcs, i, offset = offsets[i] + first * written.element_size(),
                          view = std::string_view(bytes.data(), bytes.size())] {
        if (crcs != nullptr) (*crcs)[i] = extend_crc32((*crcs)[i], view);
        file.write(offset, view);
        if (view.size() >= kWorthAThread) file.start_sync(offset, std::ssize(view));
      };
      writing = std::async(
          bytes.size() < kWorthAThread ? std::launch::deferred : std::launch::async, write);
    }
  }
  finish_write();
}

/// Writes a pickle of protocol 2, using only what `torch.load(weights_only=True)` accepts.
/// LibTorch's own pickler does not keep to that subset.
class Pickler {
 public:
  std::string finish() && { return std::move(out_) + '.'; }

  void begin_dict() { out_ += "}("; }
  void end_dict() { out_ += 'u'; }
  void string(std::string_view value) {
    raw('X', static_cast<uint32_t>(value.size()));
    out_ += value;
  }

  void tensor(const StoredTensor& tensor, at::ScalarType dtype, size_t record) {
    const auto* known = std::ranges::find(kTorchDtypes, dtype, &TorchDtype::dtype);
    if (known == kTorchDtypes.end())
      fail(tensor.name, " has the dtype ", dtype, ". Convert it first.");
    const bool typed = known->has_storage_class();
    out_ += text("ctorch._utils\n_rebuild_tensor_v", typed ? 2 : 3, "\n((");
    string("storage");
    out_ += typed ? text("ctorch\n", known->name, "\n") : "ctorch.storage\nUntypedStorage\n";
    string(text(record));
    string("cpu");
    integer(tensor.numel() * (typed ? 1 : static_cast<int64_t>(at::elementSize(dtype))));
    out_ += "tQ";
    integer(0);
    tuple(tensor.shape);
    tuple(row_major_strides(tensor.shape));
    out_ +=
        "\x89"
        "ccollections\nOrderedDict\n)R";
    out_ += typed ? "tR" : text("ctorch\n", known->name, "\ntR");
  }

  void members(const json::object& object) {
    for (const auto& [key, member] : object) {
      string(key);
      value(member);
    }
  }

 private:
  template <typename Integer>
  void raw(char opcode, Integer value) {
    out_ += opcode;
    out_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void integer(int64_t value) {
    out_ += '\x8a';
    raw(sizeof value, value);
  }
  void tuple(const Shape& values) {
    out_ += '(';
    for (const int64_t value : values) integer(value);
    out_ += 't';
  }

  /// The bytes are in two's complement, lowest first.
  void long_integer(const std::string& digits) {
    const boost::multiprecision::cpp_int number(digits);
    const size_t count = msb(abs(number) + 1) / 8 + 2;
    if (count > UINT8_MAX)
      fail("torch.load takes no integer of ", digits.size(),
           " digits. Write the weights without nesting.");
    const boost::multiprecision::cpp_int limit = boost::multiprecision::cpp_int(1) << (8 * count);
    const boost::multiprecision::cpp_int bits = number < 0 ? number + limit : number;
    std::vector<uint8_t> bytes;
    export_bits(bits, std::back_inserter(bytes), 8, /*msv_first=*/false);
    bytes.resize(count);
    raw('\x8a', static_cast<uint8_t>(count));
    out_.append(bytes.begin(), bytes.end());
  }

  void value(const json::value& given) {
    if (const auto digits = long_integer_in(given)) {
      long_integer(*digits);
    } else if (given.is_object()) {
      begin_dict();
      members(given.get_object());
      end_dict();
    } else if (given.is_array()) {
      out_ += "](";
      for (const json::value& item : given.get_array()) value(item);
      out_ += 'e';
    } else if (given.is_string()) {
      string(given.get_string());
    } else if (given.is_int64()) {
      integer(given.get_int64());
    } else if (given.is_uint64()) {
      out_ += '\x8a';
      raw(sizeof(uint64_t) + 1, given.get_uint64());
      out_ += '\0';
    } else if (given.is_double()) {
      raw('G', __builtin_bswap64(std::bit_cast<uint64_t>(given.get_double())));
    } else {
      out_ += given.is_null() ? 'N' : given.get_bool() ? '\x88' : '\x89';
    }
  }

  std::string out_ = "\x80\x02";
};

std::string pickle_of(const StoredTensors& tensors, const std::optional<json::object>& outer) {
  Pickler pickler;
  if (outer) {
    pickler.begin_dict();
    pickler.members(*outer);
    pickler.string("state_dict");
  }
  pickler.begin_dict();
  for (size_t i = 0; i < tensors.size(); ++i) {
    std::vector<std::string> names = tensors[i].aliases;
    names.insert(names.begin(), tensors[i].name);
    for (const std::string& name : names) {
      pickler.string(name);
      pickler.tensor(tensors[i], tensors[i].dtype, i);
    }
  }
  pickler.end_dict();
  if (outer) pickler.end_dict();
  return std::move(pickler).finish();
}

/// The parts of a zip file other than the tensors' data, by their offsets.
using Fragments = std::map<int64_t, std::string>;

/// Gives the record of each tensor its CRC, which a zip file has twice: in a descriptor after the
/// data, and in the central directory. The directory lists data.pkl and then the tensors.
void insert_crcs(Fragments& fragments, const std::vector<int64_t>& holes,
                 const std::vector<uint32_t>& crcs) {
  constexpr size_t kCrcInDescriptor = 4;
  constexpr size_t kCrcInEntry = 16;
  constexpr size_t kLengthsInEntry =
      28;  // Of the name, the extra field and the comment, which follow the fixed part.
  constexpr size_t kFixedEntryBytes = 46;
  const auto is_directory = [](const auto& fragment) {
    return fragment.second.starts_with("PK\x01\x02");
  };
  const auto directory = std::ranges::find_if(fragments, is_directory);
  if (directory == fragments.end())
    fail("this LibTorch writes zip files in an unknown way. Write safetensors instead.");
  size_t entry = 0;
  for (size_t i = 0; i < crcs.size(); ++i) {
    std::array<uint16_t, 3> lengths{};
    directory->second.copy(reinterpret_cast<char*>(lengths.data()), sizeof lengths,
                           entry + kLengthsInEntry);
    entry += kFixedEntryBytes + lengths[0] + lengths[1] + lengths[2];
    if (crcs[i] == 0) continue;  // The record has that value already, and may be empty.
    const std::string_view crc(reinterpret_cast<const char*>(&crcs[i]), sizeof(uint32_t));
    directory->second.replace(entry + kCrcInEntry, crc.size(), crc);
    fragments.upper_bound(holes[i])->second.replace(kCrcInDescriptor, crc.size(), crc);
  }
}

}  // namespace

void TensorWriter::write_safetensors(const fs::path& path, const StoredTensors& tensors,
                                     const std::map<std::string, std::string>& metadata) const {
  StoredTensors ordered = tensors;
  std::ranges::stable_sort(ordered, std::greater<>(), &StoredTensor::element_bytes);
  SafetensorsHeader header{.metadata = metadata};
  for (const StoredTensor& tensor : ordered) {
    header.add(tensor.name, tensor.dtype, tensor.shape);
    // Record each alias of a tied tensor in the metadata, as safetensors' own `save_model` does.
    for (const std::string& alias : tensor.aliases) header.metadata.emplace(alias, tensor.name);
  }
  const std::string encoded = header.encode();
  // A header that cannot be read back, as for a name that is not UTF-8, is an error before anything
  // is written.
  SafetensorsHeader::parse(encoded, header.entries.empty() ? 0 : header.entries.back().bytes.end,
                           text("the header for ", path));
  std::vector<int64_t> offsets;
  offsets.reserve(ordered.size());
  for (const auto& entry : header.entries)
    offsets.push_back(std::ssize(encoded) + entry.bytes.begin);
  replace_file(path, [&](File& file) {
    file.write(0, encoded);
    copy_tensors(*this, ordered, offsets, file);
  });
}

void TensorWriter::write_torch_file(const fs::path& path, const StoredTensors& tensors,
                                    const std::optional<json::object>& outer) const {
  const std::string pickle = pickle_of(tensors, outer);
  // LibTorch's zip writer needs a record's data in memory all at once, but leaves a hole for a
  // record whose data is null. So write the tensors' records as holes, and stream the data into the
  // holes afterwards. The callback only collects the zip writer's output, because an exception from
  // a failed write could not propagate through the zip writer.
  Fragments fragments;
  std::vector<int64_t> holes(tensors.size());
  int64_t position = 0;
  int64_t* next_hole = nullptr;
  caffe2::serialize::PyTorchStreamWriter zip([&](const void* bytes, size_t count) {
    if (bytes != nullptr) {
      fragments.emplace(position, std::string(static_cast<const char*>(bytes), count));
    } else if (next_hole != nullptr) {
      *std::exchange(next_hole, nullptr) = position;
    }
    position += static_cast<int64_t>(count);
    return count;
  });
  zip.writeRecord("data.pkl", pickle.data(), pickle.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    next_hole = &holes[i];
    zip.writeRecord(text("data/", i), nullptr, tensors[i].bytes());
  }
  zip.writeEndOfFile();
  replace_file(path, [&](File& file) {
    std::vector<uint32_t> crcs(tensors.size());
    copy_tensors(*this, tensors, holes, file, &crcs);
    insert_crcs(fragments, holes, crcs);
    for (const auto& [offset, bytes] : fragments) file.write(offset, bytes);
  });
}

}  // namespace zeroshard
