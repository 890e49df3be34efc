#include "parameter/recipe.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "device/memory.h"
#include "parameter/init_ops.h"

namespace zeroshard {
namespace {

// A host block stays in cache through all its steps. A GPU's is large enough to hide launches.
constexpr int64_t kHostBlock = int64_t{1} << 16;
constexpr int64_t kDeviceBlock = int64_t{1} << 21;

}  // namespace

Recipe::Recipe(at::ScalarType dtype, int64_t numel, InitOpPtr step) : Recipe(dtype, numel) {
  append(Region({0, numel}), std::move(step));
}

void Recipe::append(const Region& region, InitOpPtr step) {
  if (region.covers(numel_) && !step->reads_output()) {
    *this = Recipe(dtype_, numel_);
    overwrites_ = true;
  }
  needs_alignment_ = needs_alignment_ || step->needs_alignment();
  cost_ += step->cost();
  writes_.push_back({region, std::move(step)});
}

Recipe Recipe::cast(at::ScalarType dtype) const {
  if (dtype == dtype_) return *this;
  return empty() ? Recipe(dtype, numel_) : Recipe(dtype, numel_, copy_op({*this, 0}));
}

void Recipe::evaluate(const at::Tensor& out, int64_t first) const { replay(out, first, true); }

void Recipe::apply(const at::Tensor& out, int64_t first) const { replay(out, first, false); }

void Recipe::replay(const at::Tensor& out, int64_t first, bool from_zero) const {
  const Range wanted{first, first + out.numel()};
  if (wanted.empty()) return;
  const int64_t block_size = out.is_cpu() ? kHostBlock : kDeviceBlock;

  const auto run_block = [&](int64_t index) {
    const PlainTensors plain;
    const Range block{index * block_size, std::min(numel_, (index + 1) * block_size)};
    const Range part = block.intersect(wanted);
    const at::Tensor target = out.narrow(0, part.begin - first, part.size());
    if (from_zero && !overwrites_) target.zero_();
    // Every rank that owns a part of the block computes all of it, and so gets the same bits.
    const Range window = needs_alignment_ ? block : part;
    const at::Tensor work =
        window == part ? target
                       : scratch_vector(window.size(), out.scalar_type(), out.device()).zero_();
    const at::Tensor kept = work.narrow(0, part.begin - window.begin, part.size());
    if (window != part && !overwrites_) kept.copy_(target);
    for (const Write& write : writes_) {
      write.region.for_each_run(window, [&](Range run) {
        write.step->run(work.narrow(0, run.begin - window.begin, run.size()), run.begin);
      });
    }
    if (window != part) target.copy_(kept);
  };

  const int64_t begin = first / block_size;
  const int64_t end = ceil_div(wanted.end, block_size);
  const auto run_blocks = [&](int64_t from, int64_t to) {
    for (int64_t index = from; index < std::min(to, end); ++index) run_block(index);
  };
  if (out.is_cpu() && (needs_alignment_ || end - begin > 1)) {
    // Even one block runs in a parallel region, where ATen does not split it by thread count.
    at::parallel_for(begin, std::max(end, begin + 2), 1, run_blocks);
  } else {
    run_blocks(begin, end);
  }
}

std::string Recipe::describe() const {
  std::string out;
  for (const Write& write : writes_) {
    out += text(out.empty() ? "" : " then ", write.step->describe());
    if (!write.region.covers(numel_)) out += text(" on ", write.region.describe());
  }
  return out.empty() ? "no initializer" : out;
}

void Recipe::collect(RankInputs& inputs) const {
  for (const Write& write : writes_) write.step->collect(inputs);
}

}  // namespace zeroshard
