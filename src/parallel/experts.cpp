// The dispatch of tokens to experts, and the way back.
#include <atomic>
#include <numeric>

#include <torch/csrc/autograd/graph_task.h>

#include <zeroshard/experts.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "device/upload.h"
#include "dispatch/scope.h"
#include "model/direct_access.h"
#include "model/placement.h"
#include "parallel/all_to_all.h"
#include "parallel/expert_product.h"
#include "parameter/adapter.h"
#include "parameter/owner.h"
#include "parameter/sharded_parameter.h"

namespace zeroshard {

struct RoutedTokens::Impl {
  at::Tensor rows;
  ExpertRows experts;
};

namespace {

at::Tensor indices_on(at::Device device, const std::vector<int64_t>& indices) {
  const PlainTensors plain;
  return upload(at::tensor(indices, at::kLong), device);
}

/// The inverse of `index_select` with a permutation.
at::Tensor unpermute(const at::Tensor& rows, const at::Tensor& order) {
  return at::empty_like(rows).index_copy_(0, order, rows);
}

/// How many rows go from each rank to each expert, as far as this rank must know.
struct Traffic {
  /// Collective. This is the layer's only wait for a GPU.
  static Traffic exchange(const at::Tensor& chosen, int64_t experts, Group& ranks,
                          const std::string& label) {
    const PlainTensors plain;
    const at::Tensor both = at::zeros({2, experts}, chosen.options());
    both[0].scatter_add_(0, chosen, at::ones_like(chosen));
    const std::vector<int64_t> each(ranks.size(), experts / ranks.size());
    const Together in_step;
    ranks.all_to_all(both[1], both[0], each, each, label).wait();
    const at::Tensor counts = ranks.to_host(both, label);
    // NCCL ends an aborted collective without an error.
    ranks.throw_if_failed();
    const int64_t* first = counts.const_data_ptr<int64_t>();
    return {{first, first + experts}, {first + experts, first + 2 * experts}, each.front()};
  }

  std::vector<int64_t> by_rank(const std::vector<int64_t>& counts) const {
    std::vector<int64_t> sums;
    for (auto first = counts.begin(); first != counts.end(); first += own_experts)
      sums.push_back(std::reduce(first, first + own_experts));
    return sums;
  }

  std::vector<int64_t> received_by_expert() const {
    std::vector<int64_t> sums(own_experts);
    for (int64_t i = 0; i < std::ssize(received); ++i) sums[i % own_experts] += received[i];
    return sums;
  }

  /// The rows arrive sorted by their rank, and then by their expert. This order swaps the two.
  std::vector<int64_t> order_by_expert() const {
    std::vector<int64_t> starts(received.size());
    std::exclusive_scan(received.begin(), received.end(), starts.begin(), int64_t{0});
    std::vector<int64_t> order;
    for (int64_t expert = 0; expert < own_experts; ++expert) {
      for (int64_t i = expert; i < std::ssize(received); i += own_experts) {
        for (int64_t row = 0; row < received[i]; ++row) order.push_back(starts[i] + row);
      }
    }
    return order;
  }

  std::vector<int64_t> sent;      // To each expert of the layer.
  std::vector<int64_t> received;  // From each rank, for each of this rank's experts.
  int64_t own_experts;
};

/// Whether all ranks have come to this layer, with passes that need the same collectives.
bool all_ranks_came(ShardedParameter& stack, const at::Tensor& tokens, const std::string& variant) {
  // A recomputation must repeat what forward did, and other ranks may need gathers to get here.
  const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  if (in_backward && stack.ran_experts_alone) return false;
  const bool records = at::GradMode::is_enabled();
  const bool came = Schedule::get().offer_in_pass(
      text("send tokens to ", stack.id(), " ", tokens.scalar_type(), " ", tokens.size(1), " ",
           records, records && tokens.requires_grad(), in_backward, variant),
      /*waits=*/in_backward);
  if (records && !in_backward) stack.ran_experts_alone = !came;
  return came;
}

void check_routing(const at::Tensor& tokens, const at::Tensor& chosen, const at::Tensor& weights,
                   const at::Tensor& stack) {
  if (tokens.dim() == 2 && chosen.dim() == 2 && chosen.sizes() == weights.sizes() &&
      chosen.size(0) == tokens.size(0) && !chosen.is_floating_point() && stack.dim() == 3)
    return;
  fail("run_experts was given the tokens ", tokens.sizes(), ", the choices ", chosen.sizes(),
       ", the weights ", weights.sizes(), " and the stack ", stack.sizes(),
       ". Give [T, width], integers of [T, k], [T, k] and [experts, out, in].");
}

}  // namespace

const at::Tensor& RoutedTokens::rows() const { return impl_->rows; }

at::Tensor RoutedTokens::experts() const {
  std::vector<int64_t> numbers;
  for (int64_t expert = impl_->experts.first_expert; const int64_t count : impl_->experts.counts)
    numbers.insert(numbers.end(), count, expert++);
  return indices_on(impl_->rows.device(), numbers);
}

at::Tensor RoutedTokens::linear(const at::Tensor& input, const at::Tensor& stack,
                                bool transposed) const {
  const ExpertRows& rows = impl_->experts;
  if (input.dim() != 2 || input.size(0) != impl_->rows.size(0) || stack.dim() != 3 ||
      input.size(1) != stack.size(transposed ? 1 : 2)) {
    fail("RoutedTokens::linear cannot multiply ", input.sizes(), " by the stack ", stack.sizes(),
         ". Give one row for each of the ", impl_->rows.size(0), " rows, of the stack's width.");
  }
  const Scope pause(std::nullopt);
  at::Tensor output = expert_product(input, stack, transposed, rows);
  const ManagedStorage* storage = ManagedStorage::of(stack);
  const Adapter* adapter = storage != nullptr ? storage->adapter() : nullptr;
  if (adapter == nullptr || !adapter->applies_to(stack)) return output;
  adapter->has_been_recorded |= at::GradMode::is_enabled();
  const auto [a, b] = adapter->stacked();
  const at::Tensor kept = at::dropout(input, adapter->dropout, adapter->is_training());
  const at::Tensor change = expert_product(expert_product(kept, a, false, rows), b, false, rows);
  return output.add(change, adapter->scale).to(output.scalar_type());
}

at::Tensor run_experts(const at::Tensor& tokens, const at::Tensor& chosen,
                       const at::Tensor& weights, const at::Tensor& stack,
                       const std::function<at::Tensor(const RoutedTokens&)>& compute,
                       const std::string& variant) {
  check_routing(tokens, chosen, weights, stack);
  const Scope pause(std::nullopt);
  prepare_access(stack);
  ShardedParameter* parameter = ShardedParameter::of(stack);
  const int64_t experts = stack.size(0);
  const bool is_divided = parameter != nullptr && parameter->spec().expert_size > 1;
  if (is_divided) check_experts(parameter->label(), experts, parameter->spec().expert_size);
  Group alone(tokens.device());
  Group& ranks = is_divided && all_ranks_came(*parameter, tokens, variant)
                     ? parameter->expert_groups().dispatch
                     : alone;
  // The number keeps one rank's backward pass from meeting another's for a different forward pass.
  static std::atomic<int64_t> calls = 0;
  const std::string name = ranks.size() > 1 ? text(parameter->label(), " #", ++calls) : "";

  const auto [sorted, order] = chosen.reshape(-1).to(at::kLong).sort(/*stable=*/true, 0, false);
  const Traffic traffic = Traffic::exchange(sorted, experts, ranks, "count the tokens for " + name);
  if (is_divided && parameter->owner() != nullptr && at::GradMode::is_enabled())
    parameter->owner()->note_routing(*parameter, traffic.sent);
  const std::vector<int64_t> sent = traffic.by_rank(traffic.sent);
  const std::vector<int64_t> received = traffic.by_rank(traffic.received);
  at::Tensor rows = tokens.index_select(0, order.div(chosen.size(1), "floor"));
  at::Tensor by_expert;
  if (ranks.size() > 1) {
    by_expert = indices_on(tokens.device(), traffic.order_by_expert());
    rows = all_to_all(rows, sent, received, ranks, "send tokens to " + name)
               .index_select(0, by_expert);
  }

  const ExpertRows own{ranks.rank() * traffic.own_experts, traffic.received_by_expert()};
  rows = compute(
      RoutedTokens(std::make_shared<RoutedTokens::Impl>(RoutedTokens::Impl{std::move(rows), own})));

  if (ranks.size() > 1)
    rows =
        all_to_all(unpermute(rows, by_expert), received, sent, ranks, "return tokens from " + name);
  rows = unpermute(rows, order).view({chosen.size(0), chosen.size(1), rows.size(1)});
  return (rows * weights.unsqueeze(-1)).sum(1).to(tokens.scalar_type());
}

ExpertsImpl::ExpertsImpl(int64_t experts, int64_t width, int64_t inner_width) {
  const auto stack = [&](const char* name, int64_t outputs, int64_t inputs) {
    const double bound = 1 / std::sqrt(static_cast<double>(inputs));
    return register_parameter(name, at::empty({experts, outputs, inputs}).uniform_(-bound, bound));
  };
  gate_up_proj = stack("gate_up_proj", 2 * inner_width, width);
  down_proj = stack("down_proj", width, inner_width);
}

at::Tensor ExpertsImpl::forward(const at::Tensor& tokens, const at::Tensor& chosen,
                                const at::Tensor& weights) {
  return run_experts(tokens, chosen, weights, down_proj, [&](const RoutedTokens& routed) {
    const std::vector<at::Tensor> halves = routed.linear(routed.rows(), gate_up_proj).chunk(2, 1);
    return routed.linear(at::silu(halves[0]) * halves[1], down_proj);
  });
}

}  // namespace zeroshard
