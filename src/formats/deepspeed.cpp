#include "formats/deepspeed.h"

#include <deque>
#include <set>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "formats/torch_file.h"

namespace zeroshard {
namespace {

using Node = Pickle::Node;

/// A concatenation of ranges of flat stored tensors. No data is read until the tensor that
/// `as_tensor` returns is read.
class Chain {
 public:
  int64_t size() const { return size_; }

  void append(const StoredTensor& tensor) {
    append(std::make_shared<StoredTensor>(tensor), {0, tensor.numel()});
  }
  void append(const Chain& other, Range wanted) {
    other.each(wanted, [&](const Link& link, Range part) { append(link.tensor, part); });
  }

  StoredTensor as_tensor(std::string_view name, Shape shape) const {
    return {std::string(name), at::kFloat, std::move(shape),
            [*this](std::span<char> out, int64_t first) {
              const int64_t count = std::ssize(out) / static_cast<int64_t>(sizeof(float));
              each({first, first + count}, [&](const Link& link, Range part) {
                link.tensor->read_into(at::from_blob(out.data(), {part.size()}, at::kFloat),
                                       part.begin);
                out = out.subspan(part.size() * sizeof(float));
              });
            }};
  }

 private:
  struct Link {
    std::shared_ptr<StoredTensor> tensor;
    Range range;
  };

  void append(std::shared_ptr<StoredTensor> tensor, Range range) {
    links_.push_back({std::move(tensor), range});
    size_ += range.size();
  }
  void each(Range wanted, const std::function<void(const Link&, Range)>& visit) const {
    int64_t start = 0;
    for (const Link& link : links_) {
      const Range part = wanted.intersect({start, start + link.range.size()});
      const int64_t shift = link.range.begin - start;
      if (!part.empty()) visit(link, {part.begin + shift, part.end + shift});
      start += link.range.size();
    }
  }

  std::vector<Link> links_;
  int64_t size_ = 0;
};

/// Reassembles full tensors from the per-rank files of a DeepSpeed checkpoint of stage 1, 2 or 3.
class Importer {
 public:
  explicit Importer(const fs::path& folder) : folder_(folder) {
    const TorchFile& first = optimizers_.emplace_back(optimizer_path(0));
    const Node& state = first.member(first.root(), "optimizer_state_dict");
    const Node& stage = first.member(state, "zero_stage");
    by_parameter_ = (stage.items.empty() ? stage : *stage.items.front()).integer == 3;
    const Node& count = first.member(state, "partition_count");
    ranks_ = (count.items.empty() ? count : *count.items.front()).integer;
    if (ranks_ < 1) first.refuse("its partition_count is not positive. Copy it again.");
    for (int64_t rank = 1; rank < ranks_; ++rank) optimizers_.emplace_back(optimizer_path(rank));
    for (int64_t rank = 0; rank < (by_parameter_ ? ranks_ : 1); ++rank) {
      models_.emplace_back(folder / text(by_parameter_ ? text("zero_pp_rank_", rank, "_") : "",
                                         "mp_rank_00_model_states.pt"));
    }
  }

  StoredTensors run() && {
    const TorchFile& model = models_.front();
    for (const Node* name : model.member(model.root(), "buffer_names").items) {
      const Node* buffer = model.member(model.root(), "module").find(name->text);
      if (buffer != nullptr) tensors_.push_back(tensor(model, *buffer, name->text));
    }
    add_frozen();
    add_trained();
    each_entry(model.root().find("shared_params"), [&](std::string_view alias, const Node& source) {
      const auto found = std::ranges::find(tensors_, source.text, &StoredTensor::name);
      const bool known = std::ranges::find(tensors_, alias, &StoredTensor::name) != tensors_.end();
      if (found != tensors_.end() && !known) found->aliases.emplace_back(alias);
    });
    if (!by_parameter_) add_unlisted();
    return std::move(tensors_);
  }

 private:
  fs::path optimizer_path(int64_t rank) const {
    const std::string name = text("zero_pp_rank_", rank, "_mp_rank_00_optim_states.pt");
    const bool bf16 = fs::exists(folder_ / "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt");
    return folder_ / (bf16 ? "bf16_" + name : name);
  }

  static StoredTensor tensor(const TorchFile& file, const Node& node, std::string_view name) {
    if (auto found = file.tensor(node, name)) return std::move(*found);
    file.refuse(text(name, " is not a tensor. Copy the file again."));
  }

  static void each_entry(const Node* dict,
                         const std::function<void(std::string_view, const Node&)>& visit) {
    for (size_t i = 0; dict != nullptr && i + 1 < dict->items.size(); i += 2) {
      visit(dict->items[i]->text, *dict->items[i + 1]);
    }
  }

  Shape shape_of(std::string_view name, const Node& node) const {
    Shape shape = models_.front().integers(node);
    checked_bytes(shape, at::kFloat, text(folder_, ": ", name));
    return shape;
  }

  void add(std::string_view name, const Shape& shape, const Chain& chain) {
    if (chain.size() < element_count(shape)) refuse_count(name);
    tensors_.push_back(chain.as_tensor(name, shape));
  }

  [[noreturn]] void refuse_count(std::string_view where) const {
    fail(folder_, ": the ranks' files do not hold the number of elements that the model needs, at ",
         where, ". Check that they all come from one save.");
  }

  void add_frozen() {
    each_entry(models_.front().root().find("frozen_param_shapes"), [&](std::string_view name,
                                                                       const Node& shape) {
      Chain chain;
      for (const TorchFile& model : models_) {
        chain.append(tensor(
            model, model.member(model.member(model.root(), "frozen_param_fragments"), name), name));
      }
      add(name, shape_of(name, shape), chain);
    });
  }

  // Adds the tensors of the saved module that have not been found yet. A stage 1 checkpoint does
  // not list its frozen parameters, but its copy of the whole module contains them.
  void add_unlisted() {
    std::set<std::string> known;
    for (const StoredTensor& tensor : tensors_) {
      known.insert(tensor.name);
      known.insert(tensor.aliases.begin(), tensor.aliases.end());
    }
    const TorchFile& model = models_.front();
    for (StoredTensor& tensor : model.tensors(model.member(model.root(), "module"))) {
      if (!known.contains(tensor.name)) tensors_.push_back(std::move(tensor));
    }
  }

  std::vector<StoredTensor> flat_groups(const TorchFile& file) const {
    const char* key = by_parameter_ ? "fp32_flat_groups" : "single_partition_of_fp32_groups";
    std::vector<StoredTensor> groups;
    for (const Node* group :
         file.member(file.member(file.root(), "optimizer_state_dict"), key).items) {
      groups.push_back(tensor(file, *group, key));
    }
    return groups;
  }

  /// The number of unused elements after each of a group's parameters, which `parameter_alignment`
  /// adds.
  Shape gaps_in_group(size_t group, size_t parameters) const {
    const TorchFile& file = optimizers_.front();
    const Node* all =
        file.member(file.root(), "optimizer_state_dict").find("param_alignment_paddings");
    if (by_parameter_ || all == nullptr || all->items.empty()) return Shape(parameters);
    Shape gaps = group < all->items.size() ? file.integers(*all->items[group]) : Shape();
    const auto is_possible = [](int64_t gap) { return gap >= 0 && gap <= INT32_MAX; };
    if (gaps.size() != parameters || !std::ranges::all_of(gaps, is_possible))
      refuse_count("its param_alignment_paddings");
    return gaps;
  }

  // Adds the trained parameters. Stages 1 and 2 concatenate the parameters of each group and divide
  // that vector among the ranks, whereas stage 3 divides each parameter separately.
  void add_trained() {
    const auto& groups = models_.front().member(models_.front().root(), "param_shapes").items;
    std::vector<Chain> chains(by_parameter_ ? ranks_ : groups.size());
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      const auto flats = flat_groups(optimizers_[rank]);
      if (!by_parameter_ && flats.size() != groups.size()) refuse_count("its parameter groups");
      for (size_t g = 0; g < flats.size(); ++g) chains[by_parameter_ ? rank : g].append(flats[g]);
    }
    int64_t offset = 0;
    for (size_t g = 0; g < groups.size(); ++g) {
      const Shape gaps = gaps_in_group(g, groups[g]->items.size() / 2);
      auto gap = gaps.begin();
      each_entry(groups[g], [&](std::string_view name, const Node& node) {
        const Shape shape = shape_of(name, node);
        const int64_t count =
            by_parameter_ ? ceil_div(element_count(shape), ranks_) : element_count(shape);
        Chain chain;
        for (const Chain& source :
             by_parameter_ ? std::span(chains) : std::span(chains).subspan(g, 1)) {
          chain.append(source, {offset, offset + count});
        }
        add(name, shape, chain);
        offset += count + *gap++;
      });
      if (by_parameter_) continue;
      if (round_up(std::exchange(offset, 0), 2 * ranks_) !=
          round_up(chains[g].size(), 2 * ranks_)) {
        refuse_count(text("group ", g));
      }
    }
    for (const Chain& chain : chains) {
      if (by_parameter_ && chain.size() != offset) refuse_count("the end");
    }
  }

  fs::path folder_;
  // True for stage 3, which divides each parameter among the ranks separately.
  bool by_parameter_ = false;
  int64_t ranks_ = 0;
  std::deque<TorchFile> optimizers_;
  std::deque<TorchFile> models_;
  StoredTensors tensors_;
};

}  // namespace

bool is_deepspeed_checkpoint(const fs::path& folder) {
  return fs::is_directory(folder) &&
         std::ranges::any_of(fs::directory_iterator(folder), [](const fs::directory_entry& entry) {
           return entry.path().native().ends_with("_model_states.pt") ||
                  entry.path().native().ends_with("_optim_states.pt");
         });
}

StoredTensors read_deepspeed_checkpoint(const fs::path& folder) {
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.find("mp_rank_01") != std::string::npos || name.starts_with("layer_") ||
        name.starts_with("expert_")) {
      fail(folder,
           " is from a DeepSpeed job with tensor, pipeline or expert parallelism. "
           "Convert it with that job's own script first.");
    }
  }
  const auto is_optimizer = [](const fs::directory_entry& entry) {
    return entry.path().native().ends_with("_optim_states.pt");
  };
  const fs::path whole = folder / "mp_rank_00_model_states.pt";
  // A stage 0 checkpoint has no per-rank optimizer files, and its model file holds the full
  // weights.
  if (std::ranges::none_of(fs::directory_iterator(folder), is_optimizer) && fs::exists(whole)) {
    return read_torch_file(whole);
  }
  return Importer(folder).run();
}

}  // namespace zeroshard
