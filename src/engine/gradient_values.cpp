#include "engine/gradient_values.h"

#include "base/hash.h"
#include "comm/schedule.h"
#include "device/upload.h"
#include "kernels/squares.h"

namespace zeroshard {
namespace {

/// The sum has each parameter's squares, then these, then whether each parameter was used, and last
/// each tensor-parallel rank's squares of the gradients that are not split.
enum Summed : uint8_t { kOverflow, kSaveFailed, kHasGradients, kDrops, kSquaredDrops, kOtherSums };

constexpr const char* kSumLabel = "add up the gradients' norms";

double small_hash(uint64_t value) { return static_cast<double>(value % (1 << 18)); }

}  // namespace

GradientValues::GradientValues(ParameterStates& parameters, Reducer& reducer, ProcessGroups& groups,
                               const LossScale& loss_scale, std::function<void()> flush,
                               std::function<bool()> save_failed)
    : parameters_(parameters),
      reducer_(reducer),
      groups_(groups),
      loss_scale_(loss_scale),
      flush_(std::move(flush)),
      save_failed_(std::move(save_failed)) {
  for (const ParameterState& state : parameters) places_.emplace(&state, places_.size());
}

void GradientValues::settle() {
  if (is_settled_) return;
  flush_();
  const Together together(groups_.all, "use the gradients");
  is_settled_ = true;
}

void GradientValues::wait_for_all(bool with_norms) {
  const PlainTensors plain;
  expect_changes();
  with_norms ? void(sum()) : settle();
}

void GradientValues::expect_changes() {
  is_settled_ = false;
  forget_norms();
}

at::Tensor GradientValues::reduced_times(const ParameterState& state, double factor) {
  reducer_.wait_for_downloads();
  const int64_t count = state.sharded->range().size();
  const auto options = at::TensorOptions(groups_.device())
                           .dtype(at::promote_types(state.sharded->dtype(), at::kFloat));
  if (!state.gradient.has_reduced) return at::zeros({count}, options);
  return state.gradient.reduced[{0, count}].load().to(options) * factor;
}

at::Tensor GradientValues::own(const ParameterState& state) {
  const PlainTensors plain;
  settle();
  const at::Tensor values = reduced_times(state, unit() * state.gradient.factor);
  if (state.gradient.device_factor.defined()) values.mul_(state.gradient.device_factor);
  if (loss_scale_.dynamic && !state.is_excluded && values.numel() > 0) {
    const at::Tensor zero_if_finite = sum_of_squares({values}) * 0;
    overflow_ = overflow_.defined() ? overflow_ + zero_if_finite : zero_if_finite;
  }
  return values;
}

void GradientValues::change(ParameterState& state,
                            const std::function<void(const at::Tensor&)>& change) {
  const PlainTensors plain;
  const at::Tensor values = own(state);
  change(values);
  reducer_.replace(state, values.div_(unit()));
  forget_norms();
}

void GradientValues::scale(ParameterState& state, const at::Tensor& factor) {
  const PlainTensors plain;
  settle();
  if (factor.is_cpu()) {
    state.gradient.factor *= factor.item<double>();
    return;
  }
  auto& [given, version, copy] = latest_factor_;
  const int64_t present = factor.is_inference() ? -1 : factor._version();
  if (!factor.is_same(given) || present != version || present < 0)
    latest_factor_ = {factor, present, factor.reshape({}).to(at::kDouble, false, /*copy=*/true)};
  at::Tensor& noted = state.gradient.device_factor;
  noted = noted.defined() ? noted * copy : copy;
}

void GradientValues::apply_factors() {
  const PlainTensors plain;
  for (ParameterState& state : parameters_) {
    const GradientState& gradient = state.gradient;
    if (gradient.factor == 1 && !gradient.device_factor.defined()) continue;
    const at::Tensor values = reduced_times(state, gradient.factor);
    reducer_.replace(
        state, gradient.device_factor.defined() ? values.mul_(gradient.device_factor) : values);
  }
  forget_norms();
}

void GradientValues::forget_norms() {
  sum_.reset();
  norms_.clear();
  unused_norms_.clear();
}

void GradientValues::note_dropped(size_t parameter) {
  drops_ += hash_bytes(text(parameter));
  forget_norms();
}

/// All replicas hold the same reduced gradient, so only the first one counts it.
bool GradientValues::counts_here(const ParameterState& state) const {
  return state.gradient.has_reduced && state.sharded->groups().replica.rank() == 0;
}

at::Tensor GradientValues::own_squares() const {
  std::vector<at::Tensor> vectors;
  for (const ParameterState& state : parameters_) {
    if (counts_here(state) && !state.gradient.squares.defined())
      vectors.push_back(state.gradient.reduced.tensor());
  }
  const auto found = vectors.empty() ? vectors : partial_squares(vectors);
  std::vector terms{at::zeros({0}, at::TensorOptions(at::kDouble).device(groups_.device()))};
  std::vector<int64_t> lengths;
  for (auto next = found.begin(); const ParameterState& state : parameters_) {
    const at::Tensor& known = state.gradient.squares;
    lengths.push_back(
        counts_here(state) ? terms.emplace_back(known.defined() ? known : *next++).numel() : 0);
  }
  if (terms.size() == 1) return terms.front().new_zeros({std::ssize(lengths)});
  return at::segment_reduce(at::cat(terms), "sum", upload(at::tensor(lengths), groups_.device()),
                            {}, {}, 0, /*unsafe=*/true);
}

const Group::CheckedSum& GradientValues::sum() {
  if (sum_) return *sum_;
  flush_();
  const Together together(groups_.all, kSumLabel);
  is_settled_ = true;
  const at::Device device = groups_.device();
  at::Tensor squares = own_squares();
  std::vector<double> others{save_failed_() ? 1.0 : 0.0, reducer_.has_gradients() ? 1.0 : 0.0,
                             small_hash(drops_), small_hash(drops_) * small_hash(drops_)};
  std::vector<double> copies;  // How many tensor-parallel ranks have the same gradient.
  for (const ParameterState& state : parameters_) {
    others.push_back(state.gradient.used ? 1 : 0);
    copies.push_back(state.sharded->spec().split ? 1 : groups_.tensor.size());
  }
  const at::Tensor unsplit = squares.new_zeros({groups_.tensor.size()});
  if (groups_.tensor.size() > 1) {
    const at::Tensor counts = upload(at::tensor(copies, at::kDouble), device);
    unsplit[groups_.tensor.rank()].copy_(at::where(counts > 1, squares, 0).sum());
    squares = squares / counts;
  }
  const at::Tensor overflow = overflow_.defined() ? overflow_.reshape({1}) : squares.new_zeros({1});
  return sum_.emplace(groups_.all.start_checked_sum(
      at::cat({squares, overflow, upload(at::tensor(others, at::kDouble), device), unsplit}),
      kSumLabel));
}

at::Tensor GradientValues::all_norms(double order) {
  const int64_t count = std::ssize(parameters_);
  if (order == 2) return sum().values.narrow(0, 0, count).sqrt() * unit();
  settle();
  const auto options = at::TensorOptions(at::kDouble).device(groups_.device());
  const at::Tensor own = at::zeros({count}, options);
  for (const ParameterState& state : parameters_) {
    const bool is_copy = !state.sharded->spec().split && groups_.tensor.rank() > 0;
    if (counts_here(state) && !is_copy && !state.sharded->range().empty())
      own[places_.at(&state)].copy_(at::linalg_vector_norm(reduced_times(state, unit()), order));
  }
  const at::Tensor all = at::empty({groups_.all.size(), count}, options);
  groups_.all.all_gather(all.view(-1), own, "gather the gradients' norms").wait();
  return at::linalg_vector_norm(all, order, at::IntArrayRef{0});
}

at::Tensor GradientValues::norm(const ParameterState& state, double order, at::ScalarType dtype) {
  const PlainTensors plain;
  if (!norms_.contains(order)) {
    at::Tensor all = all_norms(order);
    norms_.emplace(order, std::move(all));
  }
  const int64_t place = places_.at(&state);
  const GradientState& gradient = state.gradient;
  if (gradient.factor != 1 || gradient.device_factor.defined()) {
    const at::Tensor scaled = norms_[order][place] * gradient.factor;
    return (gradient.device_factor.defined() ? scaled * gradient.device_factor : scaled)
        .abs()
        .to(dtype);
  }
  std::vector<at::Tensor>& unused = unused_norms_[{order, dtype}];
  if (unused.empty()) unused = norms_[order].to(dtype, false, /*copy=*/true).unbind();
  if (unused[place].defined()) return std::exchange(unused[place], {});
  return norms_[order][place].to(dtype, false, /*copy=*/true);
}

StepTotals GradientValues::totals() {
  const PlainTensors plain;
  const Group::CheckedSum& summed = sum();
  std::map<const void*, size_t> factor_places;
  std::vector factors{summed.values.new_zeros({0})};
  for (const ParameterState& state : parameters_) {
    const at::Tensor& factor = state.gradient.device_factor;
    if (factor.defined() &&
        factor_places.emplace(factor.unsafeGetTensorImpl(), factor_places.size()).second)
      factors.push_back(factor.reshape({1}));
  }
  const std::vector<double> read = groups_.all.read(summed, at::cat(factors));
  const auto others = read.begin() + std::ssize(parameters_);
  const auto used = others + kOtherSums;
  const auto unsplit = used + std::ssize(parameters_);
  const auto read_factors = unsplit + groups_.tensor.size();

  StepTotals totals{.weight = others[kHasGradients] > 0 ? 1.0 : 0.0,
                    .votes = {.save_failed = others[kSaveFailed] > 0},
                    .unsplit_squares = {unsplit, read_factors}};
  const double drops = small_hash(std::exchange(drops_, 0));
  totals.are_calls_alike = others[kDrops] == drops * groups_.all.size() &&
                           others[kSquaredDrops] == drops * drops * groups_.all.size();
  double squares = others[kOverflow];
  for (int64_t i = 0; ParameterState& state : parameters_) {
    GradientState& gradient = state.gradient;
    if (const at::Tensor factor = std::exchange(gradient.device_factor, {}); factor.defined())
      gradient.factor *=
          read_factors[static_cast<int64_t>(factor_places.at(factor.unsafeGetTensorImpl()))];
    gradient.used = used[i] > 0;
    if (gradient.used && !state.is_excluded) squares += read[i] * gradient.factor * gradient.factor;
    ++i;
  }
  totals.norm = std::sqrt(squares);
  overflow_.reset();
  latest_factor_ = {};
  forget_norms();
  return totals;
}

}  // namespace zeroshard
