#include "engine/gradient_marker.h"

#include "base/fail.h"
#include "comm/schedule.h"
#include "parameter/full_tensor.h"

namespace zeroshard {

class GradientMarker::View final : public GradientView {
 public:
  explicit View(GradientMarker& marker)
      : marker(&marker), parameter_(marker.state_.sharded->label()) {}
  View(const View&) = delete;
  View& operator=(const View&) = delete;
  ~View() override {
    if (marker == nullptr || marker->values_ == nullptr) return;
    marker->reducer_.drop(state());
    marker->values_->forget_norms();
  }

  void zero() override {
    if (marker == nullptr) return;
    marker->reducer_.zero(state());
    marker->zeroed_ = true;
    if (marker->values_ != nullptr) values().forget_norms();
  }
  void require_values(const std::string& op) const override {
    if (marker == nullptr) {
      fail(op, " uses a gradient of ", parameter_,
           " that has since been dropped, as by zero_grad. To keep a gradient, clone it.");
    }
    if (marker->values_ != nullptr) return;
    fail(op, " uses the gradient of ", parameter_,
         ", which an engine holds in shards. The engine clips and updates by itself: call "
         "engine.backward(loss), and read it with engine.gradient(). For PyTorch's own loop, use "
         "zeroshard's Optimizer in place of the Engine.");
  }
  at::Tensor norm(double order, std::optional<at::ScalarType> dtype) override {
    return values().norm(state(), order, dtype.value_or(state().given_dtype));
  }
  void scale(const at::Tensor& factor) override { values().scale(state(), factor); }
  void change_elements(const std::function<void(const at::Tensor&)>& change) override {
    values().change(state(), change);
  }
  at::Tensor gather() override {
    const ShardedParameter& parameter = *state().sharded;
    const std::string what = "the gradient of " + parameter_;
    const at::Tensor own = values().own(state());
    marker->was_read_ = true;
    const Together together(parameter.groups().all, "gather " + what);
    at::Tensor all = gather_slice(parameter.layout(), own.to(parameter.dtype()), what);
    parameter.groups().shard.confirm(what);
    return all;
  }
  void assign(const at::Tensor& all) override {
    change_elements(
        [&](const at::Tensor& own) { own.copy_(slice(all, state().sharded->range())); });
  }

  GradientMarker* marker;  // Null once the gradient has been dropped.

 private:
  ParameterState& state() const { return marker->state_; }
  GradientValues& values() const { return *marker->values_; }

  std::string parameter_;
};

GradientMarker::GradientMarker(ParameterState& state, Reducer& reducer, GradientValues* values)
    : state_(state), reducer_(reducer), values_(values) {}

/// Weights that were tied by their data have one gradient, which clipping must count once.
std::span<const at::Tensor> GradientMarker::leaves() const {
  return std::span(state_.leaves).first(values_ != nullptr ? 1 : state_.leaves.size());
}

bool GradientMarker::is_own(const at::Tensor& gradient) const {
  const ManagedStorage* storage = ManagedStorage::of(gradient);
  return storage != nullptr && storage->gradient() != nullptr &&
         storage->gradient() == view_.lock().get() && storage->is_filled_by(gradient);
}

void GradientMarker::show() {
  if (!held_.defined() && is_own(state_.leaves.front().grad())) return;
  if (!held_.defined()) {
    remove();
    const auto view = std::make_shared<View>(*this);
    view_ = view;
    held_ = ManagedStorage::make_gradient_marker(*state_.sharded, view);
  }
  for (const at::Tensor& leaf : leaves()) leaf.mutable_grad() = held_;
  if (values_ != nullptr) held_.reset();
  exists_ = true;
}

void GradientMarker::hide() {
  if (is_own(state_.leaves.front().grad())) held_ = state_.leaves.front().grad();
  for (const at::Tensor& leaf : state_.leaves) leaf.mutable_grad().reset();
}

void GradientMarker::remove() {
  if (const auto view = std::exchange(view_, {}).lock()) view->marker = nullptr;
  for (const at::Tensor& leaf : state_.leaves) leaf.mutable_grad().reset();
  held_.reset();
  exists_ = zeroed_ = was_read_ = false;
}

at::Tensor GradientMarker::assigned() const {
  for (const at::Tensor& leaf : state_.leaves) {
    if (leaf.grad().defined() && !is_own(leaf.grad())) return leaf.grad();
  }
  return {};
}

GradientMarker::Change GradientMarker::take_change() {
  const bool zeroed = std::exchange(zeroed_, false);
  if (assigned().defined()) return Change::kAssigned;
  const auto has_gradient = [](const at::Tensor& leaf) { return leaf.grad().defined(); };
  if (!std::ranges::all_of(leaves(), has_gradient)) return Change::kReset;
  return zeroed ? Change::kZeroed : Change::kNone;
}

}  // namespace zeroshard
