#include <random>
#include <set>

#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "support/twin.h"

namespace zeroshard::test {
namespace {

/// Seeded arguments for any operator, chosen by each argument's type and name. Many are invalid,
/// and LibTorch's error then ends the trial.
class Arguments {
 public:
  explicit Arguments(uint64_t seed) : random_(seed) {}

  torch::jit::Stack make(const c10::FunctionSchema& schema, const Tensor& self) {
    torch::jit::Stack stack{self};
    for (const c10::Argument& argument : std::span(schema.arguments()).subspan(1)) {
      const bool keeps_default = argument.default_value() && pick(2) == 0;
      stack.push_back(keeps_default ? *argument.default_value()
                                    : value(argument.name(), argument.real_type(), self));
    }
    return stack;
  }

 private:
  int64_t pick(int64_t count) { return static_cast<int64_t>(random_() % count); }

  Tensor tensor(const std::string& name, const Tensor& self) {
    if (name.starts_with("ind"))
      return torch::arange(self.dim() > 0 ? self.size(0) : 1, device()).flip(0);
    // `set_` would enlarge a scalar source with undefined values.
    const Tensor values =
        data(pick(4) == 0 && name != "source" ? torch::IntArrayRef() : self.sizes(), pick(99));
    return name == "mask" ? values > 0 : values.to(self.scalar_type());
  }

  /// Some operators do not check their sizes and strides, so these always lie within `self`.
  std::vector<int64_t> integers(const std::string& name, const Tensor& self) {
    if (name == "stride") return {1, 1};
    const std::vector<std::vector<int64_t>> sizes{
        {self.numel() / 2, 2}, {2, self.numel() / 2}, {1, self.numel()}};
    const std::vector<std::vector<int64_t>> dimensions{{1, 0}, {0}, {0, 1}, {-1}};
    return name.find("size") != std::string::npos || name == "shape" ? sizes[pick(3)]
                                                                     : dimensions[pick(4)];
  }

  c10::IValue value(const std::string& name, const c10::TypePtr& type, const Tensor& self) {
    using Kind = c10::TypeKind;
    switch (type->kind()) {
      case Kind::TensorType:
        return tensor(name, self);
      case Kind::IntType:
      case Kind::SymIntType:
        return name == "storage_offset" ? 0 : pick(name.starts_with("dim") ? 2 : 3);
      case Kind::FloatType:
      case Kind::NumberType:
        return 0.25 * static_cast<double>(1 + pick(8));
      case Kind::BoolType:
        return name != "non_blocking" && pick(2) == 0;
      case Kind::ScalarTypeType:
        return std::array{torch::kFloat, torch::kInt, torch::kDouble, torch::kByte}.at(pick(4));
      case Kind::OptionalType:
        return pick(2) == 0 || name == "generator" || name == "device" || name == "layout" ||
                       name.ends_with("memory") || name == "memory_format"
                   ? c10::IValue()
                   : value(name, type->containedType(0), self);
      case Kind::ListType:
        if (type->containedType(0)->kind() == Kind::OptionalType)
          return c10::List<std::optional<Tensor>>({tensor(name, self)});
        if (type->containedType(0)->kind() == Kind::IntType ||
            type->containedType(0)->kind() == Kind::SymIntType)
          return integers(name, self);
        [[fallthrough]];
      default:
        fail("no value for ", type->str());
    }
  }

  std::mt19937_64 random_;
};

/// The operators whose result is a view of their first argument, or that write to it.
std::vector<c10::OperatorHandle> view_and_in_place_operators() {
  std::map<std::string, c10::OperatorHandle> found;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->schema().arguments().empty()) continue;
    const c10::Argument& self = op->schema().arguments().front();
    if (self.alias_info() != nullptr && self.type()->kind() == c10::TypeKind::TensorType)
      found.emplace(text(name), *op);
  }
  std::vector<c10::OperatorHandle> operators;
  operators.reserve(found.size());
  for (const auto& [name, op] : found) operators.push_back(op);
  return operators;
}

/// Runs the operator on a view of `weight`, and writes through its result if that is a view too.
/// Returns the results from before that write, and then the weight.
Tensors outcome(const c10::OperatorHandle& op, const Tensor& weight, uint64_t seed) {
  const std::array<std::function<Tensor()>, 8> views{
      [&] { return weight; },
      [&] { return weight.t(); },
      [&] { return weight.view({12, 2}); },
      [&] { return weight.slice(0, 1, 5); },
      [&] { return torch::_neg_view(weight); },
      [&] { return torch::view_as_complex(weight.view({6, 2, 2})); },
      [&] { return torch::view_as_complex(weight.view({6, 2, 2})).conj(); },
      [&] { return weight.view(torch::kInt); }};
  torch::jit::Stack stack = Arguments(seed).make(op.schema(), views.at(seed % views.size())());
  op.callBoxed(stack);
  Tensors results;
  for (const c10::IValue& result : stack) {
    if (result.isTensor()) results.push_back(result.toTensor());
    if (result.isTensorList())
      std::ranges::copy(result.toTensorVector(), std::back_inserter(results));
  }
  Tensors copies;
  for (const Tensor& result : results)
    copies.push_back(torch::empty(result.sizes(), result.options()).copy_(result).cpu());
  if (!op.schema().is_mutable() && !results.empty()) results.front().fill_(3);
  copies.push_back(whole(weight));
  return copies;
}

bool are_alike(const Tensor& actual, const Tensor& expected, bool with_values) {
  if (actual.scalar_type() != expected.scalar_type() || actual.sizes() != expected.sizes())
    return false;
  return !with_values || actual.allclose(expected, 1e-5, 1e-6, /*equal_nan=*/true);
}

RANKS_TEST(Views, EveryViewAndInPlaceOperatorOfTheDispatcherGivesWhatPlainLibTorchGives, 2) {
  const auto make = [] {
    return bag([](Bag& m) { torch::nn::init::normal_(m.add("w", torch::empty({6, 4}))); });
  };
  const Tensor start = whole((*build(make))["w"]).to(device());
  std::set<std::string> compared;
  for (const c10::OperatorHandle& op : view_and_in_place_operators()) {
    const std::string name = text(op.operator_name());
    // Random values come from zeroshard's own generator, and new memory has no defined values.
    const bool with_values =
        !op.hasTag(at::Tag::nondeterministic_seeded) && name.find("resize_") == std::string::npos;
    for (uint64_t seed = 0; seed < (full() ? 80 : 16); ++seed) {
      Tensors expected;
      if (!error_of([&] { expected = outcome(op, start.clone(), seed); }).empty()) continue;
      const auto model = build(make);
      // Half of the trials find the weight's shard in memory, and the others only its recipe.
      if (seed / 8 % 2 == 0) shard(model);
      const Tensor weight = (*model)["w"].set_requires_grad(false);
      const auto is_alike = [&](const Tensor& first, const Tensor& second) {
        return are_alike(first, second, with_values);
      };
      const std::string error = error_of([&] {
        if (Mesh().any(!std::ranges::equal(outcome(op, weight, seed), expected, is_alike)))
          fail("other values");
        // A parameter whose elements share memory is refused. Any other must keep its new shape
        // when it is sharded again.
        if (at::has_internal_overlap(weight) != at::MemOverlap::No) return;
        shard(model);
        if (info(weight).value_or(ShardInfo()).unsplit_shape != expected.back().sizes() ||
            !is_alike(whole(weight), expected.back()))
          fail("other shards");
      });
      // Stop all ranks together, even if only one of them has failed.
      ASSERT_FALSE(Mesh().any(!error.empty())) << name << " with seed " << seed << ": " << error;
      compared.insert(op.operator_name().name);
    }
  }
  EXPECT_GT(compared.size(), 200);
  for (const char* name :
       {"view_as_complex", "imag", "_neg_view", "set_", "resize_", "t_", "as_strided_", "mul_"})
    EXPECT_TRUE(compared.contains(text("aten::", name))) << name;
}

struct Reshaping : nn::Module {
  Reshaping() {
    const torch::NoGradGuard no_grad;
    layer->bias.unsqueeze_(0);
    layer->weight.set_data(layer->weight.detach().view({7, 7, 1}));
    turned.t_();
  }
  Tensor loss(Turn turn) {
    const Tensor x = (data({2, 7}, turn.seed()).mm(layer->weight.squeeze(2)) + layer->bias) *
                     torch::view_as_complex(pairs).abs();
    return ((x + torch::imag(torch::view_as_complex(pairs).conj())).mm(turned).mm(table))
        .square()
        .mean();
  }
  nn::Linear layer = register_module("layer", nn::Linear(7, 7));
  Tensor pairs = register_parameter("pairs", torch::randn({7, 2}));
  Tensor turned = register_parameter("turned", torch::randn({3, 7}));
  Tensor table = register_parameter("table", torch::empty({0}).resize_({3, 5}).fill_(0.1));
};

RANKS_TEST(Views, ComplexViewsAndNewShapesTrainAndSaveLikeTheTwin, 3) {
  const auto make = [] { return std::make_shared<Reshaping>(); };
  for (const int stage : {1, 3})
    expect_twin(make, std::mem_fn(&Reshaping::loss), config_of(stage, kAdamW));
  const auto model = build(make);
  const auto plain = make();
  load_weights(plain, Engine(model, Config()).save_checkpoint(scratch() / "run"));
  EXPECT_TRUE(same(whole(plain), whole(model)));
}

RANKS_TEST(Views, ALargeWeightPrintsAndTakesAWriteThroughConjPhysical, 2) {
  const nn::Linear layer = build([] {
    nn::Linear made(200, 100);
    made->weight.detach().conj_physical().fill_(2);
    return made;
  });
  EXPECT_EQ(text(layer->weight), text(torch::full({100, 200}, 2.0, device())));
}

}  // namespace
}  // namespace zeroshard::test
