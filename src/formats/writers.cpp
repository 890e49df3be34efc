#include "formats/writers.h"

#include <caffe2/serialize/inline_container.h>

#include <bit>
#include <future>

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "base/fail.h"
#include "device/memory.h"
#include "formats/safetensors.h"
#include "formats/torch_dtypes.h"

namespace zeroshard {
namespace {

template <typename Write>
void write_whole(const fs::path& path, const Write& write) {
  const fs::path partial = fs::path(path) += ".partial";
  const auto clean_up = c10::make_scope_exit([&] {
    std::error_code ignored;
    fs::remove(partial, ignored);
  });
  File file = File::create(partial);
  write(file);
  fs::rename(partial, path);
}

/// Copies tensors to their offsets piece by piece, and writes each piece while it reads the next.
void copy_tensors(const TensorWriter& writer, const StoredTensors& tensors,
                  const std::vector<int64_t>& offsets, File& file) {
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
      at::Tensor piece =
          pool->take(std::min(kPieceElements, tensor.numel() - first), writer.dtype_of(tensor));
      tensor.read_into(piece, first);
      finish_write();
      written = std::move(piece);
      const std::span<char> bytes = bytes_of(written);
      writing =
          std::async(bytes.size() < kWorthAThread ? std::launch::deferred : std::launch::async,
                     &File::write, &file, offsets[i] + first * written.element_size(),
                     std::string_view(bytes.data(), bytes.size()));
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

  void value(const json::value& given) {
    if (given.is_object()) {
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

std::string pickle_of(const TensorWriter& writer, const StoredTensors& tensors,
                      const std::optional<json::object>& outer) {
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
      pickler.tensor(tensors[i], writer.dtype_of(tensors[i]), i);
    }
  }
  pickler.end_dict();
  if (outer) pickler.end_dict();
  return std::move(pickler).finish();
}

}  // namespace

void TensorWriter::write_safetensors(const fs::path& path, const StoredTensors& tensors) const {
  StoredTensors ordered = tensors;
  std::ranges::stable_sort(ordered, std::greater<>(), [&](const StoredTensor& tensor) {
    return at::elementSize(dtype_of(tensor));
  });
  SafetensorsHeader header{.metadata = {{"format", "pt"}}};
  for (const StoredTensor& tensor : ordered) {
    header.add(tensor.name, dtype_of(tensor), tensor.shape);
    // Record each alias of a tied tensor in the metadata, as safetensors' own `save_model` does.
    for (const std::string& alias : tensor.aliases) header.metadata.emplace(alias, tensor.name);
  }
  const std::string encoded = header.encode();
  std::vector<int64_t> offsets;
  offsets.reserve(ordered.size());
  for (const auto& entry : header.entries)
    offsets.push_back(std::ssize(encoded) + entry.bytes.begin);
  write_whole(path, [&](File& file) {
    file.write(0, encoded);
    copy_tensors(*this, ordered, offsets, file);
  });
}

void TensorWriter::write_torch_file(const fs::path& path, const StoredTensors& tensors,
                                    const std::optional<json::object>& outer) const {
  const std::string pickle = pickle_of(*this, tensors, outer);
  // LibTorch's zip writer needs a record's data in memory all at once, but leaves a hole for a
  // record whose data is null. So write the tensors' records as holes, and stream the data into the
  // holes afterwards. The callback only collects the zip writer's output, because an exception from
  // a failed write could not propagate through the zip writer.
  std::vector<std::pair<int64_t, std::string>> fragments;
  std::vector<int64_t> holes(tensors.size());
  int64_t position = 0;
  int64_t* next_hole = nullptr;
  caffe2::serialize::PyTorchStreamWriter zip(
      [&](const void* bytes, size_t count) {
        if (bytes != nullptr) {
          fragments.emplace_back(position, std::string(static_cast<const char*>(bytes), count));
        } else if (next_hole != nullptr) {
          *std::exchange(next_hole, nullptr) = position;
        }
        position += static_cast<int64_t>(count);
        return count;
      },
      /*compute_crc32=*/false);
  zip.writeRecord("data.pkl", pickle.data(), pickle.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    next_hole = &holes[i];
    zip.writeRecord(text("data/", i), nullptr, bytes_of(tensors[i]));
  }
  zip.writeEndOfFile();
  write_whole(path, [&](File& file) {
    copy_tensors(*this, tensors, holes, file);
    for (const auto& [offset, bytes] : fragments) file.write(offset, bytes);
  });
}

}  // namespace zeroshard
