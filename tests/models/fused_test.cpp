#include "../../models/fused.h"

#include <map>

#include <torch/csrc/autograd/autograd.h>

#include "support/common.h"

namespace zeroshard::test {
namespace {

using OfTensors = std::function<Tensor(const Tensors&)>;

/// Compares the value and the gradients of `fused` in each dtype with those of `plain` in fp64, and
/// in fp64 also a second derivative.
void expect_same_function(const OfTensors& fused, const OfTensors& plain, const Tensors& inputs) {
  for (const auto& [dtype, precision] : std::map<torch::Dtype, double>{{torch::kDouble, 1e-12},
                                                                       {torch::kFloat, 1e-6},
                                                                       {torch::kHalf, 1e-3},
                                                                       {torch::kBFloat16, 8e-3}}) {
    SCOPED_TRACE(text(dtype, " ", inputs.front().sizes()));
    const auto results = [&](const OfTensors& function, torch::Dtype computes_in) {
      Tensors leaves;
      for (const Tensor& input : inputs)
        leaves.push_back(input.to(dtype).to(computes_in).detach().requires_grad_());
      const Tensor value = function(leaves);
      EXPECT_EQ(value.scalar_type(), computes_in);
      const Tensor slope = data(value.sizes(), 9).to(dtype).to(computes_in);
      Tensors all = torch::autograd::grad({value}, leaves, {slope}, /*retain_graph=*/true);
      all.push_back(value);
      if (dtype != torch::kDouble) return all;
      const Tensor first =
          torch::autograd::grad({value.sin().sum()}, leaves, {}, true, /*create_graph=*/true)
              .front();
      all.push_back(torch::autograd::grad({(first * slope).sum()}, leaves).back());
      return all;
    };
    const Tensors expected = results(plain, torch::kDouble);
    const Tensors actual = results(fused, dtype);
    for (size_t i = 0; i < expected.size(); ++i) {
      // A rounding error is relative to the value.
      const Tensor size = 1 + expected[i].abs();
      EXPECT_TRUE(close(actual[i] / size, expected[i] / size, precision)) << i;
    }
  }
}

RANKS_TEST(Fused, RopeEqualsItsFormula, 1) {
  // Heads with and without whole packs of 16 bytes.
  for (const int64_t half : {1, 3, 8, 64}) {
    const Tensor angles = data({5, half}, 1) * 3;
    const Tensor cosine = angles.cos();
    const Tensor sine = angles.sin();
    const auto plain = [&](const Tensors& in) {
      const Tensors parts = in[0].unflatten(2, {3, 2, half}).unbind(3);
      const Tensor c = cosine.unsqueeze(1);
      const Tensor s = sine.unsqueeze(1);
      return torch::cat({parts[0] * c - parts[1] * s, parts[1] * c + parts[0] * s}, 3).flatten(2);
    };
    expect_same_function([&](const Tensors& in) { return models::rope(in[0], cosine, sine); },
                         plain, {data({5, 2, 6 * half}, 2).transpose(0, 1)});
    EXPECT_ERROR(models::rope(data({2, 4, 6 * half}, 2), cosine, sine), "one row of angles");
  }
}

RANKS_TEST(Fused, SwigluEqualsItsFormula, 1) {
  for (const int64_t width : {0, 1, 13, 4096}) {
    expect_same_function([](const Tensors& in) { return models::swiglu(in[0], in[1]); },
                         [](const Tensors& in) { return in[0] * in[0].sigmoid() * in[1]; },
                         {data({3, width}, 1) * 4, data({width, 3}, 2).t()});
  }
  EXPECT_ERROR(models::swiglu(data({3}, 1), data({4}, 1)), "[3]", "[4]");
}

}  // namespace
}  // namespace zeroshard::test
