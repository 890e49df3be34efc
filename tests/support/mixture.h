#pragma once

#include "support/twin.h"

namespace zeroshard::test {

/// Two layers of experts, with a router each. No token ever goes to expert 1.
struct Mixture : nn::Module {
  explicit Mixture(int64_t count = 12, int64_t width = 5, int64_t inner = 3) {
    for (const char* layer : {"0", "1"}) {
      routers.push_back(register_module(text("router", layer), nn::Linear(width, count)));
      experts.push_back(register_module(text("experts", layer), Experts(count, width, inner)));
    }
    is_plain = !info(experts[0]->down_proj);
  }

  Tensor layer(size_t index, const Tensor& x) {
    const Tensor idle = torch::arange(routers[index]->options.out_features(), x.device()) == 1;
    const auto [weights, chosen] = routers[index](x).masked_fill(idle, -100).softmax(1).topk(2);
    return x + (is_plain ? by_definition(*experts[index], x, chosen, weights)
                         : experts[index](x, chosen, weights));
  }

  /// Runs every token through every expert.
  static Tensor by_definition(const ExpertsImpl& stacks, const Tensor& x, const Tensor& chosen,
                              const Tensor& weights) {
    const Tensors halves = torch::matmul(x, stacks.gate_up_proj.mT()).chunk(2, 2);
    const Tensor all = torch::matmul(torch::silu(halves[0]) * halves[1], stacks.down_proj.mT());
    const Tensor shares =
        torch::zeros({x.size(0), all.size(0)}, x.options()).scatter(1, chosen, weights);
    return (all * shares.t().unsqueeze(2)).sum(0);
  }

  /// The ranks have different numbers of tokens, and in some steps none.
  Tensor loss(Turn turn, bool recomputes = false) {
    const Tensor& weight = routers[0]->weight;
    Tensor x =
        data({(turn.rank + turn.step) % 3 * 4, weight.size(1)}, turn.seed()).to(weight.dtype());
    for (size_t i = 0; i < experts.size(); ++i) {
      x = recomputes && !is_plain
              ? recompute([=, this](const Tensor& in) { return layer(i, in); }, x)
              : layer(i, x);
    }
    return x.square().sum() / 20;
  }

  std::vector<nn::Linear> routers;
  std::vector<Experts> experts;
  /// True for a twin, which is built outside a scope and uses none of the library.
  bool is_plain = false;
};

inline std::string experts_over(int ranks) {
  return text(R"("expert_parallel": {"enabled": true, "autoep_size": )", ranks, "},");
}

}  // namespace zeroshard::test
