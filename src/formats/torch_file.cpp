#include "formats/torch_file.h"

#include <caffe2/serialize/inline_container.h>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "formats/torch_dtypes.h"

namespace zeroshard {
namespace {

using Node = Pickle::Node;
using Kind = Node::Kind;

std::optional<at::ScalarType> dtype_of(const Node& global) {
  for (const TorchDtype& known : kTorchDtypes) {
    if (global.text == text("torch.", known.name)) return known.dtype;
  }
  return std::nullopt;
}

int64_t last_element(const Shape& sizes, const Shape& strides) {
  int64_t last = 0;
  for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
  return last;
}

// Copies a strided view that starts at byte `offset` of the file into `out`. A view that spans more
// than 16 MiB is halved recursively, so that only a small part of the file is mapped at a time.
void copy_strided(const File& file, int64_t offset, const Shape& strides, const at::Tensor& out) {
  const Shape sizes = out.sizes().vec();
  const int64_t span = (last_element(sizes, strides) + 1) * out.element_size();
  if (span <= int64_t{16} << 20) {
    const auto mapped = file.map(offset, span);
    out.copy_(at::from_blob(const_cast<char*>(mapped.get()), sizes, strides, out.options()));
    return;
  }
  size_t widest = 0;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if ((sizes[d] - 1) * strides[d] > (sizes[widest] - 1) * strides[widest]) widest = d;
  }
  const int64_t half = sizes[widest] / 2;
  const auto along = static_cast<int64_t>(widest);
  copy_strided(file, offset, strides, out.narrow(along, 0, half));
  copy_strided(file, offset + half * strides[widest] * out.element_size(), strides,
               out.narrow(along, half, sizes[widest] - half));
}

const Node& find_state_dict(const TorchFile& file) {
  const Node& root = file.root();
  for (const char* key : {"state_dict", "model", "module", "model_state_dict", "model_state"}) {
    const Node* inner = root.find(key);
    if (inner != nullptr && !file.tensors(*inner).empty()) return *inner;
  }
  std::vector<std::string_view> candidates;
  for (size_t i = 0; root.kind == Kind::kDict && i + 1 < root.items.size(); i += 2) {
    // A module's extra state is a part of its state dict.
    if (!root.items[i]->text.ends_with("_extra_state") && !file.tensors(*root.items[i + 1]).empty())
      candidates.push_back(root.items[i]->text);
  }
  if (candidates.empty()) return root;
  // A scalar beside a state dict is a loss or a step count.
  const auto is_scalar = [](const StoredTensor& tensor) { return tensor.shape.empty(); };
  if (candidates.size() == 1 && std::ranges::all_of(file.tensors(root), is_scalar))
    return file.member(root, candidates.front());
  file.refuse(text("it has tensors in several places, among them [", listing(candidates),
                   "]. Save the model's weights alone, or under \"state_dict\"."));
}

/// One of DeepSpeed's model files looks like any other state dict, but may have slices or
/// placeholders for weights.
void refuse_part_of_deepspeed_model(const TorchFile& file, const StoredTensors& tensors) {
  if (const Node* slices = file.root().find("mp_world_size");
      slices != nullptr && slices->integer > 1)
    file.refuse(
        "it is from a DeepSpeed job with tensor or pipeline parallelism. Convert it with that "
        "job's own script first.");
  std::vector<const Node*> shapes;
  if (const Node* groups = file.root().find("param_shapes")) shapes = groups->items;
  if (const Node* frozen = file.root().find("frozen_param_shapes")) shapes.push_back(frozen);
  for (const Node* group : shapes) {
    for (const StoredTensor& tensor : tensors) {
      const Node* shape = group->find(tensor.name);
      if (shape == nullptr || file.integers(*shape) == tensor.shape) continue;
      file.refuse(text("it has only a placeholder for ", tensor.name,
                       ", because DeepSpeed's stage 3 keeps the weights in the optimizer's files. "
                       "Give the checkpoint's folder."));
    }
  }
}

}  // namespace

/// Describes where and how a tensor's elements are laid out in the file.
struct TorchFile::View {
  // The position of the first element in the file, in bytes.
  int64_t offset;
  at::ScalarType dtype;
  Shape shape;
  Shape strides;

  auto operator<=>(const View&) const = default;

  StoredTensor::Reader reader(const std::shared_ptr<const File>& file) const {
    if (at::geometry_is_contiguous(shape, strides)) return contiguous_reader(file, offset, dtype);
    return [file, *this](std::span<char> out, int64_t first) {
      const auto width = static_cast<int64_t>(at::elementSize(dtype));
      for (const Box& box : boxes_of(shape, {first, first + std::ssize(out) / width})) {
        const int64_t start =
            std::inner_product(strides.begin(), strides.end(), box.offsets.begin(), int64_t{0});
        copy_strided(*file, offset + start * width, strides,
                     at::from_blob(out.data(), box.sizes, dtype));
        out = out.subspan(element_count(box.sizes) * width);
      }
    };
  }
};

TorchFile::TorchFile(const fs::path& path) : file_(open_weights_file(path)) {
  if (file_->read(0, 2) == "PK") {
    open_zip();
  } else {
    open_legacy();
  }
}

TorchFile::~TorchFile() = default;

void TorchFile::refuse(const std::string& why) const { fail(file_->path(), ": ", why); }

void TorchFile::open_zip() {
  try {
    zip_ = std::make_unique<caffe2::serialize::PyTorchStreamReader>(file_->path().string());
    if (zip_->hasRecord("constants.pkl")) {
      refuse("this is a TorchScript or C++ torch::save archive. Load it with torch::load.");
    }
    if (zip_->hasRecord("byteorder") && zip_->getRecordSize("byteorder") == std::size("big") - 1) {
      refuse("it was saved on a big-endian machine. Save it again as safetensors.");
    }
    const Range bytes = storage_bytes("");
    zip_pickle_ = file_->read(bytes.begin, std::min(bytes.size(), Pickle::kMostBytes));
  } catch (const c10::Error&) {
    refuse("it is truncated, or is a zip file that torch.save did not write. Copy it again.");
  }
  pickle_.emplace(zip_pickle_, file_->path().string());
}

// A legacy file starts with five pickles: a magic number, the format version, system information,
// the saved object and the list of storage keys. The storages follow, each as an element count and
// then the data.
void TorchFile::open_legacy() {
  const int64_t mapped = std::min(file_->size(), Pickle::kMostBytes);
  legacy_start_ = file_->map(0, mapped);
  std::string_view rest(legacy_start_.get(), mapped);
  const std::string origin = file_->path().string();
  for (int skipped = 0; skipped < 3; ++skipped)
    rest.remove_prefix(Pickle(rest, origin).bytes_used());
  rest.remove_prefix(pickle_.emplace(rest, origin).bytes_used());
  const Pickle keys(rest, origin);

  std::map<std::string_view, at::ScalarType> dtypes;
  for (const Node& node : pickle_->nodes()) {
    if (node.kind != Kind::kPersistent || node.items.size() < 3) continue;
    dtypes[node.items[2]->text] = dtype_of(*node.items[1]).value_or(at::kByte);
  }
  int64_t offset = mapped - std::ssize(rest) + static_cast<int64_t>(keys.bytes_used());
  for (const Node* key : keys.root().items) {
    int64_t count = 0;
    file_->read(offset, {reinterpret_cast<char*>(&count), sizeof count});
    offset += sizeof count;
    const int64_t bytes = checked_bytes({count}, dtypes[key->text], origin + ": a storage");
    legacy_storages_.emplace(key->text, Range{offset, offset + bytes});
    offset += bytes;
  }
}

/// Returns the range of the file that holds the storage `key`. For an empty key, returns the range
/// of the zip archive's pickle.
Range TorchFile::storage_bytes(std::string_view key) const try {
  Range bytes;
  if (const std::string record = key.empty() ? "data.pkl" : text("data/", key);
      zip_ && zip_->hasRecord(record)) {
    constexpr int64_t kMethodField = 8;
    const auto header = static_cast<int64_t>(zip_->getRecordHeaderOffset(record));
    if (file_->read(header + kMethodField, 2) != std::string(2, '\0')) {
      refuse("it has been compressed. Load it in Python and save it again.");
    }
    bytes.begin = static_cast<int64_t>(zip_->getRecordOffset(record));
    bytes.end = bytes.begin + static_cast<int64_t>(
                                  std::min<size_t>(zip_->getRecordSize(record), size_t{1} << 60));
  } else if (const auto found = legacy_storages_.find(key); found != legacy_storages_.end()) {
    bytes = found->second;
  } else {
    refuse(text("its record ", record, " is missing. Copy it again."));
  }
  if (bytes.end > file_->size()) refuse("it is truncated. Copy it again.");
  return bytes;
} catch (const c10::Error&) {
  refuse("its zip directory is damaged. Copy it again.");
}

const Node& TorchFile::member(const Node& dict, std::string_view key) const {
  const Node* found = dict.find(key);
  if (found == nullptr)
    refuse(text("it has no entry '", key, "'. Check that it is the file you meant."));
  return *found;
}

Shape TorchFile::integers(const Node& node) const {
  const bool wrapped = node.kind == Kind::kCall && node.items.size() == 1;
  Shape values;
  for (const Node* item : (wrapped ? *node.items.front() : node).items) {
    if (item->kind != Kind::kInteger)
      refuse("a shape in it is not made of integers. Copy it again.");
    values.push_back(item->integer);
  }
  return values;
}

std::optional<TorchFile::View> TorchFile::view(const Node& node, std::string_view name) const {
  if (node.kind != Kind::kCall) return std::nullopt;
  std::string_view callable = node.text;
  const std::vector<const Node*>* arguments = &node.items;
  // Unwrap the calls that rebuild a tensor subclass or a Parameter, to reach the call that rebuilds
  // the tensor itself.
  for (int depth = 0; depth < 4; ++depth) {
    if (callable == "torch._tensor._rebuild_from_type_v2" && arguments->size() >= 3) {
      callable = (*arguments)[0]->text;
      arguments = &(*arguments)[2]->items;
    } else if (callable.starts_with("torch._utils._rebuild_parameter") && !arguments->empty()) {
      callable = arguments->front()->text;
      arguments = &arguments->front()->items;
    }
  }
  if (!callable.starts_with("torch._utils._rebuild_")) return std::nullopt;
  const std::vector<const Node*>& given = *arguments;
  const bool states_dtype = callable.ends_with("_tensor_v3") && given.size() >= 7;
  const bool dense = callable.starts_with("torch._utils._rebuild_tensor") && given.size() >= 4 &&
                     given[0]->kind == Kind::kPersistent && given[0]->items.size() >= 3;
  const auto dtype =
      dense ? dtype_of(states_dtype ? *given[6] : *given[0]->items[1]) : std::nullopt;
  if (!dtype)
    refuse(
        text(name, " is sparse, quantized or of an unknown dtype. Save it dense and unquantized."));

  // The last argument may say that the values are the negatives or conjugates of the stored ones.
  if (given.size() >= 7 &&
      (given.back()->find("neg") != nullptr || given.back()->find("conj") != nullptr))
    refuse(
        text(name, " is a negated or conjugated view. Save its resolve_neg() or resolve_conj()."));

  View view{given[1]->integer, *dtype, integers(*given[2]), integers(*given[3])};
  if (checked_bytes(view.shape, view.dtype, text(file_->path(), ": ", name)) == 0) {
    return View{0, view.dtype, view.shape, row_major_strides(view.shape)};
  }
  const Range storage = storage_bytes(given[0]->items[2]->text);
  const auto width = static_cast<int64_t>(at::elementSize(view.dtype));
  const auto capacity = static_cast<double>(storage.size()) / static_cast<double>(width);
  auto reach = static_cast<double>(view.offset) + 1;
  for (size_t d = 0; d < std::min(view.shape.size(), view.strides.size()); ++d) {
    reach += view.strides[d] < 0
                 ? INFINITY
                 : static_cast<double>(view.shape[d] - 1) * static_cast<double>(view.strides[d]);
  }
  if (view.offset < 0 || view.shape.size() != view.strides.size() || reach > capacity) {
    refuse(text(name, " lies outside its storage. The file is damaged: copy it again."));
  }
  view.offset = storage.begin + view.offset * width;
  return view;
}

std::optional<StoredTensor> TorchFile::tensor(const Node& node, std::string_view name) const {
  const auto found = view(node, name);
  if (!found) return std::nullopt;
  return StoredTensor{std::string(name), found->dtype, found->shape, found->reader(file_)};
}

StoredTensors TorchFile::tensors(const Node& dict) const {
  StoredTensors all;
  std::map<View, size_t> seen;
  for (size_t i = 0; dict.kind == Kind::kDict && i + 1 < dict.items.size(); i += 2) {
    const std::string name(dict.items[i]->text.substr(0, 1024));
    const auto found = view(*dict.items[i + 1], name);
    if (!found) continue;
    if (const auto [first, added] = seen.emplace(*found, all.size());
        added || element_count(found->shape) == 0) {
      all.push_back({name, found->dtype, found->shape, found->reader(file_)});
    } else {
      all[first->second].aliases.push_back(name);
    }
  }
  return all;
}

StoredTensors read_torch_file(const fs::path& path) {
  const TorchFile file(path);
  StoredTensors tensors = file.tensors(find_state_dict(file));
  if (tensors.empty())
    file.refuse("it holds no state dict. Save model.state_dict(), and not the model.");
  refuse_part_of_deepspeed_model(file, tensors);
  return tensors;
}

}  // namespace zeroshard
