#include "formats/derived_tensor.h"

#include "base/draws.h"

namespace zeroshard::test {
namespace {

/// A random formula over matrices, beside the values that LibTorch computes for it.
struct RandomFormula {
  using Made = std::pair<json::value, Tensor>;

  static json::value operation(json::object fields, const std::vector<json::value>& operands) {
    fields["of"] = json::value_from(operands);
    return fields;
  }

  Made make(int64_t rows, int64_t columns, int depth) {
    const int64_t kind = depth == 0 ? 0 : draw(1, 5);
    if (kind == 0) {
      const std::string name = text(sources.size());
      return {json::value(name), sources[name] = torch::randn({rows, columns})};
    }
    if (kind == 1) {
      const int64_t spare = draw(0, 2);
      const auto [formula, values] = make(columns + spare, 2 * rows, depth - 1);
      const Tensor view = values.contiguous().t().slice(0, 1, 2 * rows, 2).slice(1, spare);
      return {operation({{"op", "view"},
                         {"offset", view.storage_offset()},
                         {"sizes", {rows, columns}},
                         {"strides", {view.stride(0), view.stride(1)}}},
                        {formula}),
              view.clone(at::MemoryFormat::Contiguous)};
    }
    if (kind == 2 && columns > 1) {
      const int64_t width = draw(1, columns - 1);
      const Made left = make(rows, width, depth - 1);
      const Made right = make(rows, columns - width, depth - 1);
      return {operation({{"op", "join"}, {"rows", rows}}, {left.first, right.first}),
              torch::cat({left.second, right.second}, 1)};
    }
    const int64_t inner = kind == 3 ? draw(1, 4) : columns;
    const Made left = make(rows, inner, depth - 1);
    const Made right = make(kind == 3 ? inner : rows, columns, depth - 1);
    if (kind == 3) {
      return {operation({{"op", "product"}, {"sizes", {1, rows, inner, columns}}},
                        {left.first, right.first}),
              left.second.mm(right.second)};
    }
    if (kind == 4)
      return {operation({{"op", "add"}}, {left.first, right.first}), left.second + right.second};
    return {operation({{"op", "multiply"}, {"by", 0.5}}, {left.first, right.first}),
            left.second * right.second * 0.5};
  }

  Draws draw;
  std::map<std::string, Tensor> sources;
};

RANKS_TEST(DerivedTensor, AnyRangeOfAnyFormulaHasLibTorchsValues, 1) {
  RandomFormula random;
  for (int trial = 0; trial < 300; ++trial) {
    const Shape shape{random.draw(1, 7), random.draw(1, 7)};
    const auto [formula, expected] = random.make(shape[0], shape[1], trial % 4);
    const auto lookup = [&](const std::string& name) {
      const Tensor source = random.sources.at(name);
      Elements values = Elements::in(source.numel(), [source] { return source.view(-1); });
      // A source in a file can only be read by ranges.
      if (trial % 3 == 0) values.memory = nullptr;
      return values;
    };
    const int64_t first = random.draw(0, expected.numel() - 1);
    const Tensor out = torch::empty({random.draw(1, expected.numel() - first)});
    DerivedTensor{.name = "w", .shape = shape, .formula = formula}.evaluate(lookup).read(out,
                                                                                         first);
    ASSERT_TRUE(close(out, expected.flatten().narrow(0, first, out.numel()), 1e-4)) << formula;
  }
}

RANKS_TEST(DerivedTensor, AFormulaFromAFileCannotReadOutsideItsSources, 1) {
  const auto lookup = [](const std::string& /*name*/) {
    return Elements::in(6, [] { return torch::ones({6}); });
  };
  for (
      const char* formula :
      {R"({"op": "view", "of": ["a"], "offset": 1, "sizes": [6], "strides": [1]})",
       R"({"op": "view", "of": ["a"], "offset": 5, "sizes": [6], "strides": [-2]})",
       R"({"op": "view", "of": ["a"], "offset": 0, "sizes": [6], "strides": [9223372036854775807]})",
       R"({"op": "join", "of": ["a"], "rows": 4})", R"({"op": "add", "of": []})",
       R"({"op": "product", "of": ["a", "a"], "sizes": [1, 2, 4, 3]})",
       R"({"op": "call", "of": [], "index": 0, "numel": 6})", R"({"op": "eval", "of": []})"}) {
    const DerivedTensor tensor{.name = "w", .shape = {6}, .formula = json::parse(formula)};
    EXPECT_ERROR(tensor.evaluate(lookup), "makes w", "does not fit") << formula;
  }
}

}  // namespace
}  // namespace zeroshard::test
