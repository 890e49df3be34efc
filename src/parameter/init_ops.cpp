#include "parameter/init_ops.h"

#include <iomanip>
#include <mutex>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "base/fail.h"
#include "base/hash.h"
#include "device/memory.h"
#include "kernels/fill.h"

namespace zeroshard {
namespace {

const auto kAllDigits = std::setprecision(15);

uint64_t draw_key(const std::optional<at::Generator>& given) {
  at::Generator generator =
      given && given->defined() ? *given : at::detail::getDefaultCPUGenerator();
  if (!generator.device().is_cpu()) {
    const auto options = at::TensorOptions(at::kLong).device(generator.device());
    return at::empty({}, options).random_(INT64_MIN, std::nullopt, generator).item<int64_t>();
  }
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

at::Tensor read_source(const Source& source, const at::Tensor& like, int64_t first) {
  at::Tensor values = scratch_vector(like.numel(), source.recipe.dtype(), like.device());
  source.recipe.evaluate(values, first + source.shift);
  return values;
}

bool is_wider(at::ScalarType dtype, at::ScalarType other) {
  return at::elementSize(dtype) > at::elementSize(other);
}

class Constant final : public InitOp {
 public:
  explicit Constant(at::Scalar value) : value_(std::move(value)) {}

  void run(const at::Tensor& out, int64_t /*first*/) const override { out.fill_(value_); }
  std::string describe() const override {
    return text(kAllDigits, "fill(", value_.toDouble(), ")");
  }

 private:
  at::Scalar value_;
};

class Random final : public InitOp {
 public:
  explicit Random(RandomFill fill) : fill_(fill) {}

  void run(const at::Tensor& out, int64_t first) const override { fill_random(fill_, first, out); }
  std::string describe() const override {
    return text(std::setprecision(9), fill_.normal ? "normal(" : "uniform(", fill_.shift, ", ",
                fill_.normal ? fill_.scale : fill_.shift + fill_.scale, ")");
  }
  void collect(RankInputs& inputs) override {
    inputs.keys.push_back(&fill_.key);
    inputs.random_unsliced = true;
  }

 private:
  RandomFill fill_;
};

class Copy final : public InitOp {
 public:
  explicit Copy(Source source) : source_(std::move(source)) {}

  void run(const at::Tensor& out, int64_t first) const override {
    if (out.scalar_type() == source_.recipe.dtype()) {
      source_.recipe.evaluate(out, first + source_.shift);
    } else {
      out.copy_(read_source(source_, out, first));
    }
  }
  std::string describe() const override {
    return text("copy(", source_.recipe.describe(), ", from ", source_.shift, ")");
  }
  void collect(RankInputs& inputs) override { source_.recipe.collect(inputs); }
  bool rounds_to(at::ScalarType dtype) const override {
    return !codes() && is_wider(source_.recipe.dtype(), dtype);
  }
  std::optional<Encoding> codes() const override {
    const bool is_exact = source_.recipe.dtype() == at::kFloat && source_.shift == 0;
    return is_exact ? source_.recipe.codes() : std::nullopt;
  }
  bool reads_files() const override { return source_.recipe.reads_files(); }
  int64_t cost() const override { return 1 + source_.recipe.cost(); }

 private:
  Source source_;
};

class Join final : public InitOp {
 public:
  explicit Join(std::vector<JoinedPart> parts) : parts_(std::move(parts)) {
    for (const JoinedPart& part : parts_) starts_.push_back(starts_.back() + part.run);
  }

  void run(const at::Tensor& out, int64_t first) const override {
    const int64_t width = starts_.back();
    for (int64_t done = 0; done < out.numel();) {
      const int64_t column = (first + done) % width;
      const auto index = std::ranges::upper_bound(starts_, column) - starts_.begin() - 1;
      const auto& [source, run] = parts_[index];
      const int64_t count = std::min(out.numel() - done, starts_[index + 1] - column);
      source.recipe.evaluate(out.narrow(0, done, count),
                             source.shift + (first + done) / width * run + column - starts_[index]);
      done += count;
    }
  }
  std::string describe() const override {
    std::string parts;
    for (const auto& [source, run] : parts_) parts += text(Copy(source).describe(), run);
    return text("join(", parts_.size(), " parts #", hash_bytes(parts), ")");
  }
  void collect(RankInputs& inputs) override {
    for (const JoinedPart& part : parts_) part.source.recipe.collect(inputs);
  }
  std::optional<Encoding> codes() const override {
    const std::optional<Encoding> first = parts_.front().source.recipe.codes();
    const auto fits = [&](const JoinedPart& part) {
      return part.source.recipe.codes() == first && part.source.shift % first->unit() == 0 &&
             part.run % first->unit() == 0;
    };
    return first && std::ranges::all_of(parts_, fits) ? first : std::nullopt;
  }
  bool reads_files() const override {
    return std::ranges::all_of(
        parts_, [](const JoinedPart& part) { return part.source.recipe.reads_files(); });
  }
  int64_t cost() const override {
    int64_t most = 0;  // An element comes from one part only.
    for (const JoinedPart& part : parts_) most = std::max(most, part.source.recipe.cost());
    return 1 + most;
  }

 private:
  std::vector<JoinedPart> parts_;
  std::vector<int64_t> starts_{0};  // Where each part's run starts in a round, and the round's end.
};

class Slice final : public InitOp {
 public:
  Slice(Recipe unsplit, Split split) : unsplit_(std::move(unsplit)), split_(std::move(split)) {}

  void run(const at::Tensor& out, int64_t first) const override {
    constexpr int64_t kScratchElements = int64_t{1} << 20;
    const Range columns = split_.columns();
    const int64_t width = split_.width();
    // If the slice is narrow, a call for each row costs more than computing the other ranks'
    // columns as well. In that case, compute many whole rows at once, and keep this rank's columns.
    const int64_t shortest_run = out.is_cpu() && !unsplit_.needs_alignment() ? 1024 : 1 << 16;
    const int64_t most_rows = columns.size() < shortest_run ? kScratchElements / width : 0;
    for (int64_t done = 0; done < out.numel();) {
      const int64_t column = (first + done) % columns.size();
      const int64_t row_start = (first + done) / columns.size() * width;
      const int64_t left = out.numel() - done;
      const int64_t rows = column == 0 ? std::min(most_rows, left / columns.size()) : 0;
      const at::Tensor target = out.narrow(
          0, done, rows > 1 ? rows * columns.size() : std::min(left, columns.size() - column));
      if (rows > 1) {
        const at::Tensor wide = scratch_vector(rows * width, out.scalar_type(), out.device());
        unsplit_.evaluate(wide, row_start);
        target.view({rows, -1})
            .copy_(wide.view({rows, -1}).narrow(1, columns.begin, columns.size()));
      } else {
        unsplit_.evaluate(target, row_start + columns.begin + column);
      }
      done += target.numel();
    }
  }
  std::string describe() const override {
    return text("slice(", unsplit_.describe(), ", of ", split_.fused, " parts along ", split_.dim,
                ")");
  }
  void collect(RankInputs& inputs) override {
    // Inside a slice, supplied values are unsplit ones, and random values differ between slices.
    const bool random_unsliced = inputs.random_unsliced;
    std::swap(inputs.values, inputs.unsplit_values);
    unsplit_.collect(inputs);
    inputs.random_unsliced = random_unsliced;
    std::swap(inputs.values, inputs.unsplit_values);
    inputs.sliced = true;
  }
  bool rounds_to(at::ScalarType /*dtype*/) const override { return unsplit_.rounds(); }
  bool reads_files() const override { return unsplit_.reads_files(); }
  int64_t cost() const override { return 1 + unsplit_.cost(); }

 private:
  Recipe unsplit_;
  Split split_;
};

class Values final : public InitOp {
 public:
  explicit Values(const at::Tensor& values) : values_(values.view(-1)) {}

  void run(const at::Tensor& out, int64_t first) const override {
    out.copy_(values_.narrow(0, first, out.numel()));
  }
  std::string describe() const override { return text("given ", values_.scalar_type(), " values"); }
  void collect(RankInputs& inputs) override { inputs.values.push_back(values_); }

 private:
  at::Tensor values_;
};

class Pointwise final : public InitOp {
 public:
  Pointwise(c10::OperatorHandle op, std::vector<Operand> operands)
      : op_(std::move(op)), operands_(std::move(operands)) {}

  void run(const at::Tensor& out, int64_t first) const override {
    torch::jit::Stack stack;
    for (const Operand& operand : operands_) {
      if (const auto* source = std::get_if<Source>(&operand)) {
        stack.emplace_back(read_source(*source, out, first));
      } else if (const auto* value = std::get_if<c10::IValue>(&operand)) {
        stack.push_back(*value);
      } else {
        stack.emplace_back(out);
      }
    }
    op_.callBoxed(stack);
    if (!reads_output()) out.copy_(stack.front().toTensor());
  }

  std::string describe() const override {
    std::vector<std::string> parts;
    for (const Operand& operand : operands_) {
      if (const auto* source = std::get_if<Source>(&operand)) {
        parts.push_back(text(source->recipe.describe(), " from ", source->shift));
      } else if (const auto* value = std::get_if<c10::IValue>(&operand)) {
        const bool tensor = value->isTensor() && value->toTensor().defined();
        parts.push_back(text(kAllDigits, tensor ? c10::IValue(value->toTensor().item()) : *value));
      }
    }
    return text(op_.operator_name().name, "(", listing(parts), ")");
  }

  void collect(RankInputs& inputs) override {
    for (const Operand& operand : operands_) {
      if (const auto* source = std::get_if<Source>(&operand)) source->recipe.collect(inputs);
    }
  }
  bool reads_output() const override { return std::holds_alternative<Output>(operands_.front()); }
  bool needs_alignment() const override { return true; }
  int64_t cost() const override {
    int64_t total = 1;
    for (const Operand& operand : operands_) {
      if (const auto* source = std::get_if<Source>(&operand)) total += source->recipe.cost();
    }
    return total;
  }

 private:
  c10::OperatorHandle op_;
  std::vector<Operand> operands_;
};

class Read final : public InitOp {
 public:
  Read(std::string description, at::ScalarType dtype, ReadElements read)
      : description_(std::move(description)), dtype_(dtype), read_(std::move(read)) {}

  void run(const at::Tensor& out, int64_t first) const override { read_(out, first); }
  std::string describe() const override { return description_; }
  bool rounds_to(at::ScalarType dtype) const override { return is_wider(dtype_, dtype); }

 private:
  std::string description_;
  at::ScalarType dtype_;
  ReadElements read_;
};

class ReadFile final : public InitOp {
 public:
  ReadFile(std::string description, StoredTensor stored)
      : description_(std::move(description)), stored_(std::move(stored)) {}

  void run(const at::Tensor& out, int64_t first) const override { stored_.read_into(out, first); }
  std::string describe() const override { return description_; }
  // Codes have less precision than any dtype, so no master weights need their exact values.
  bool rounds_to(at::ScalarType dtype) const override {
    return !stored_.codes && is_wider(stored_.dtype, dtype);
  }
  std::optional<Encoding> codes() const override { return stored_.codes; }
  bool reads_files() const override { return true; }

 private:
  std::string description_;
  StoredTensor stored_;
};

}  // namespace

InitOpPtr constant_op(const at::Scalar& value) { return std::make_shared<Constant>(value); }

InitOpPtr uniform_op(double low, double high, const std::optional<at::Generator>& generator) {
  if (!(low <= high)) fail("uniform_ needs from <= to, but got ", low, " and ", high, ".");
  return std::make_shared<Random>(RandomFill{draw_key(generator), false, static_cast<float>(low),
                                             static_cast<float>(high - low)});
}

InitOpPtr normal_op(double mean, double deviation, const std::optional<at::Generator>& generator) {
  if (!(deviation >= 0)) fail("normal_ needs std >= 0, but got ", deviation, ".");
  return std::make_shared<Random>(RandomFill{draw_key(generator), true, static_cast<float>(mean),
                                             static_cast<float>(deviation)});
}

InitOpPtr copy_op(Source source) { return std::make_shared<Copy>(std::move(source)); }

InitOpPtr join_op(std::vector<JoinedPart> parts) {
  return std::make_shared<Join>(std::move(parts));
}

InitOpPtr slice_op(Recipe unsplit, Split split) {
  return std::make_shared<Slice>(std::move(unsplit), std::move(split));
}

InitOpPtr values_op(const at::Tensor& values) { return std::make_shared<Values>(values); }

InitOpPtr pointwise_op(const c10::OperatorHandle& op, std::vector<Operand> operands) {
  return std::make_shared<Pointwise>(op, std::move(operands));
}

InitOpPtr read_op(std::string description, at::ScalarType dtype, ReadElements read) {
  return std::make_shared<Read>(std::move(description), dtype, std::move(read));
}

InitOpPtr file_op(std::string description, StoredTensor stored) {
  return std::make_shared<ReadFile>(std::move(description), std::move(stored));
}

}  // namespace zeroshard
