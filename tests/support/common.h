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

/// Succeeds if both arguments have the same dtype, shape and bits.
testing::AssertionResult same(const Tensor& actual, const Tensor& expected);
testing::AssertionResult same(const StateDict& actual, const StateDict& expected);
testing::AssertionResult close(const Tensor& actual, const Tensor& expected,
                               double tolerance = 1e-5);
testing::AssertionResult close(const StateDict& actual, const StateDict& expected,
                               double tolerance = 1e-5);

/// Returns unsharded copies on the CPU. If a tensor is sharded, every rank must make the call.
Tensor whole(const Tensor& tensor);
StateDict whole(ModuleRef module);
void assign(ModuleRef plain, const StateDict& state);
/// Whether the tensor's data can be read directly. That is false for a sharded parameter that is
/// not gathered.
bool has_data(const Tensor& tensor);
/// Whether every rank passed the same values. Every rank must make the call.
bool agreed(const Tensor& tensor);

/// Standard normal values on the rank's device that depend on `seed` alone.
Tensor data(torch::IntArrayRef shape, int64_t seed);
fs::path fixture(const std::string& name);
fs::path write(const fs::path& name, std::string_view bytes);

/// Returns a config for ZeRO stage `stage`. `rest` holds more top-level JSON members, and `zero`
/// holds more members of `zero_optimization`. Each member must end with a comma.
Config config_of(int stage, const std::string& rest = "", const std::string& zero = "");
inline const std::string kAdamW =
    R"("optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-6, "weight_decay": 0.1}},)";
/// For a test whose parameters are vectors, and must be gathered all the same.
inline const std::string kNothingPersistent = R"("stage3_param_persistence_threshold": 0,)";
inline const std::string kSgd =
    R"("optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}},)";

inline const std::string kOffload =
    R"("offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"},)";
/// The keys for no offload, for offloading the optimizer, and for offloading the parameters too.
inline const std::vector<std::string> kOffloads{"", R"("offload_optimizer": {"device": "cpu"},)",
                                                kOffload};

inline const std::string kTwoMicroBatches =
    R"("train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2,)";

inline std::string shards_over(int ranks) { return text(R"("mics_shard_size": )", ranks, ","); }

/// Seeds the generator, and then runs `make` inside a ZeroInit scope.
template <typename Make>
auto build(const Make& make, const Config& config = Config(), const InitOptions& options = {},
           uint64_t seed = 1) {
  torch::manual_seed(seed);
  const ZeroInit scope(config, options);
  return make();
}

/// Expects `make` to build the same weights on this job's ranks as on a single rank, and returns
/// those weights.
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

/// Measures how far a device's memory use has grown since the meter was constructed, in MiB. The
/// numbers are the process's resident memory on the CPU, and LibTorch's allocated bytes on a GPU.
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
