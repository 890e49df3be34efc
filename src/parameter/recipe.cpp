#include "parameter/recipe.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "device/memory.h"
#include "parameter/init_ops.h"

namespace zeroshard {
namespace {

// A recipe is replayed in blocks. A block on the host is small enough to stay in the cache through
// all the writes, and a block on a GPU is large enough to hide the cost of launching kernels.
// Reads from files take large blocks too, since a network file system charges for each call.
constexpr int64_t kHostBlock = int64_t{1} << 16;
constexpr int64_t kLargeBlock = int64_t{1} << 21;

}  // namespace

Recipe::Recipe(at::ScalarType dtype, int64_t numel, InitOpPtr op) : Recipe(dtype, numel) {
  append(Region({0, numel}), std::move(op));
}

void Recipe::append(const Region& region, InitOpPtr op) {
  if (region.covers(numel_) && !op->reads_output()) {
    *this = Recipe(dtype_, numel_);
    overwrites_ = true;
  }
  needs_alignment_ = needs_alignment_ || op->needs_alignment();
  cost_ += op->cost();
  writes_.push_back({region, std::move(op)});
}

Recipe Recipe::cast(at::ScalarType dtype) const {
  if (dtype == dtype_) return *this;
  if (dtype == at::kFloat && at::isReducedFloatingType(dtype_) && rounds()) {
    Recipe widened = *this;
    widened.dtype_ = dtype;
    return widened;
  }
  return empty() ? Recipe(dtype, numel_) : Recipe(dtype, numel_, copy_op({*this, 0}));
}

bool Recipe::rounds() const {
  return std::ranges::any_of(writes_,
                             [&](const Write& write) { return write.op->rounds_to(dtype_); });
}

void Recipe::evaluate(const at::Tensor& out, int64_t first) const { replay(out, first, true); }

void Recipe::apply(const at::Tensor& out, int64_t first) const { replay(out, first, false); }

void Recipe::replay(const at::Tensor& out, int64_t first, bool from_zero) const {
  const Range wanted{first, first + out.numel()};
  if (wanted.empty()) return;
  const int64_t block_size = out.is_cpu() && !reads_files() ? kHostBlock : kLargeBlock;

  const auto run_block = [&](int64_t index) {
    const PlainTensors plain;
    const Range block{index * block_size, std::min(numel_, (index + 1) * block_size)};
    const Range part = block.intersect(wanted);
    const at::Tensor target = out.narrow(0, part.begin - first, part.size());
    if (from_zero && !overwrites_) target.zero_();
    // If alignment matters, compute the whole block and keep only the wanted part. The bits are
    // then the same however the block is divided among ranks.
    const Range window = needs_alignment_ ? block : part;
    const at::Tensor work =
        window == part ? target
                       : scratch_vector(window.size(), out.scalar_type(), out.device()).zero_();
    const at::Tensor kept = work.narrow(0, part.begin - window.begin, part.size());
    if (window != part && !overwrites_) kept.copy_(target);
    for (const Write& write : writes_) {
      write.region.for_each_run(window, [&](Range run) {
        write.op->run(work.narrow(0, run.begin - window.begin, run.size()), run.begin);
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
    // Run even a single block in a parallel region. Outside one, ATen would divide the block among
    // its threads, and the bits would depend on the number of threads.
    at::parallel_for(begin, std::max(end, begin + 2), 1, run_blocks);
  } else {
    run_blocks(begin, end);
  }
}

std::string Recipe::describe() const {
  std::string out;
  for (const Write& write : writes_) {
    out += text(out.empty() ? "" : " then ", write.op->describe());
    if (!write.region.covers(numel_)) out += text(" on ", write.region.describe());
  }
  return out.empty() ? "no initializer" : out;
}

void Recipe::collect(RankInputs& inputs) const {
  for (const Write& write : writes_) write.op->collect(inputs);
}

}  // namespace zeroshard
