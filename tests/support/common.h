#pragma once

#include <gmock/gmock.h>
#include <torch/nn.h>
#include <torch/optim.h>
#include <torch/serialize.h>
#include <torch/utils.h>

#include <zeroshard/zeroshard.h>

#include "base/fail.h"
#include "base/file.h"
#include "support/ranks.h"

/// Expects the statement to throw an error whose message has all the given parts.
#define EXPECT_ERROR(statement, ...) \
  EXPECT_TRUE(                       \
      zeroshard::test::has_all(zeroshard::test::error_of([&] { statement; }), {__VA_ARGS__}))

namespace zeroshard::test {

namespace nn = torch::nn;
using torch::Tensor;
using Tensors = std::vector<Tensor>;

std::string error_of(const std::function<void()>& action);
testing::AssertionResult has_all(const std::string& message, const std::vector<std::string>& parts);

/// The same dtype, shape and bits.
testing::AssertionResult same(const Tensor& actual, const Tensor& expected);
testing::AssertionResult same(const StateDict& actual, const StateDict& expected);
testing::AssertionResult close(const Tensor& actual, const Tensor& expected,
                               double tolerance = 1e-5);
testing::AssertionResult close(const StateDict& actual, const StateDict& expected,
                               double tolerance = 1e-5);

/// Collective for sharded tensors. Plain copies on the CPU.
Tensor whole(const Tensor& tensor);
StateDict whole(ModuleRef module);
void assign(ModuleRef plain, const StateDict& state);
/// Whether the tensor's memory is there to be read.
bool has_data(const Tensor& tensor);
/// Collective. Whether every rank passed the same values.
bool agreed(const Tensor& tensor);

/// Standard normal values on the rank's device that depend on `seed` alone.
Tensor data(torch::IntArrayRef shape, int64_t seed);
fs::path fixture(const std::string& name);
fs::path write(const fs::path& name, std::string_view bytes);

/// `rest` holds more top-level members, and `zero` more of `zero_optimization`.
Config config_of(int stage, const std::string& rest = "", const std::string& zero = "");
inline const std::string kAdamW =
    R"("optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-6, "weight_decay": 0.1}},)";
inline const std::string kSgd =
    R"("optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}},)";

inline const std::string kOffload =
    R"("offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"},)";

/// Runs `make` in a scope, after seeding.
template <typename Make>
auto build(const Make& make, const Config& config = Config(), const InitOptions& options = {},
           uint64_t seed = 1) {
  torch::manual_seed(seed);
  const ZeroInit scope(config, options);
  return make();
}

/// Expects `make` to give the same bits here as it does on one rank, and returns them.
template <typename Make>
StateDict expect_reference_values(const Make& make) {
  const auto sharded = build(make);
  const auto reference = build(make, Config(), {.mesh = Mesh::solo()});
  StateDict values = whole(sharded);
  EXPECT_TRUE(same(values, whole(reference)));
  return values;
}

/// A module whose constructor is a lambda.
struct Bag : nn::Module {
  explicit Bag(const std::function<void(Bag&)>& construct) { construct(*this); }
  Tensor add(const std::string& name, const Tensor& tensor, bool trained = true) {
    return register_parameter(name, tensor, trained);
  }
  Tensor operator[](const std::string& name) const { return named_parameters()[name]; }
};
inline std::shared_ptr<Bag> bag(const std::function<void(Bag&)>& construct) {
  return std::make_shared<Bag>(construct);
}

/// Memory on the rank's device above what it had at construction, in MiB, as the system sees it.
class MemoryMeter {
 public:
  explicit MemoryMeter(torch::Device device = zeroshard::device());
  double now() const;
  double peak() const;

 private:
  double read(bool peak) const;

  torch::Device device_;
  double base_ = 0;
};

/// The bytes that this process has read from files so far.
int64_t bytes_read();
int64_t collectives();

}  // namespace zeroshard::test
