// Times one of zeroshard's kernels, or a plain pass over memory, on the rank's device. Its argument
// is a task in JSON, whose `work` names the kernel. Each rank prints the times that moving `bytes`
// bytes would take.

#include <chrono>
#include <iostream>
#include <map>

#include <ATen/ATen.h>
#include <boost/json.hpp>

#include <zeroshard/mesh.h>

#include "device/memory.h"
#include "device/streams.h"
#include "kernels/convert.h"
#include "kernels/fill.h"
#include "kernels/llama.h"
#include "kernels/logits.h"
#include "kernels/squares.h"
#include "kernels/update.h"

namespace zeroshard {
namespace {

constexpr int64_t kWidth = 4096;

struct Kernel {
  int64_t bytes_per_element;  // Read and written.
  /// Allocates the tensors for so many elements, and returns the call.
  std::function<void()> (*prepare)(int64_t count);
};

at::Tensor filled(int64_t count, at::ScalarType dtype) {
  return allocate(count, dtype, device()).fill_(0.5);
}
at::Tensor matrix(int64_t count) { return filled(count, at::kBFloat16).view({-1, kWidth}); }

template <at::ScalarType kDtype>
std::function<void()> adam(int64_t count) {
  const Update update{
      .rule = {.step_size = 1e-3, .keep_first = 0.9, .keep_second = 0.99, .epsilon = 1e-8},
      .weight = filled(count, at::kFloat),
      .gradient = filled(count, kDtype),
      .first = filled(count, at::kFloat),
      .second = filled(count, at::kFloat),
      .rounded = kDtype == at::kFloat ? at::Tensor() : filled(count, kDtype)};
  return [=] { fused_update({&update, 1}); };
}

std::map<std::string, Kernel> kernels() {
  using Call = std::function<void()>;
  return {
      {"copy",
       {8,
        [](int64_t n) -> Call {
          return [to = filled(n, at::kFloat), from = filled(n, at::kFloat)] { to.copy_(from); };
        }}},
      {"multiply in place",
       {8, [](int64_t n) -> Call { return [x = filled(n, at::kFloat)] { x.mul_(1.01); }; }}},
      {"Adam in fp32", {28, adam<at::kFloat>}},
      {"Adam for bf16", {28, adam<at::kBFloat16>}},
      {"squares",
       {4, [](int64_t n) -> Call { return [x = filled(n, at::kFloat)] { sum_of_squares({x}); }; }}},
      {"convert",
       {6,
        [](int64_t n) -> Call {
          return [to = filled(n, at::kFloat), from = filled(n, at::kBFloat16)] {
            convert_all({{to, from}});
          };
        }}},
      {"random fill",
       {4,
        [](int64_t n) -> Call {
          return [x = filled(n, at::kFloat)] { fill_random({.normal = true}, 0, x); };
        }}},
      {"RoPE",
       {4,
        [](int64_t n) -> Call {
          return [x = matrix(n).view({-1, 16, kWidth}),
                  angles = filled(1024, at::kFloat).view({16, 64})] {
            rope_kernel(x, angles, angles, /*backwards=*/false);
          };
        }}},
      {"SwiGLU",
       {6,
        [](int64_t n) -> Call { return [x = matrix(n), y = matrix(n)] { swiglu_kernel(x, y); }; }}},
      {"SwiGLU backward",
       {10,
        [](int64_t n) -> Call {
          return [x = matrix(n), y = matrix(n), z = matrix(n)] { swiglu_gradient_kernel(x, y, z); };
        }}},
      {"log-sum-exp",
       {2, [](int64_t n) -> Call { return [x = matrix(n)] { row_log_sum_exp(x); }; }}},
      {"logit gradient", {4, [](int64_t n) -> Call {
                            const at::Tensor column = filled(n / kWidth, at::kFloat).unsqueeze(1);
                            return [x = matrix(n),
                                    terms = LogitTerms{column, column, column.to(at::kLong),
                                                       column}] { logit_gradient(x, terms); };
                          }}}};
}

boost::json::array measure(const std::string& name, int64_t bytes) {
  // Several calls in a row hide the time of the first launch.
  constexpr int kCalls = 4;
  const Kernel kernel = kernels().at(name);
  const int64_t count = round_up(bytes / kernel.bytes_per_element, 16 * kWidth);
  const std::function<void()> call = kernel.prepare(count);
  const auto settle = [] {
    Fence(device()).block_host();
    return std::chrono::steady_clock::now();
  };
  const double share =
      static_cast<double>(bytes) / static_cast<double>(kCalls * count * kernel.bytes_per_element);
  boost::json::array seconds;
  for (int round = 0; round < 5; ++round) {
    Mesh().any(true);
    const auto start = settle();
    for (int i = 0; i < kCalls; ++i) call();
    seconds.emplace_back(std::chrono::duration<double>(settle() - start).count() * share);
  }
  return seconds;
}

}  // namespace
}  // namespace zeroshard

int main(int argc, char** argv) try {
  namespace json = boost::json;
  const std::vector<std::string> words(argv + 1, argv + argc);
  const json::value task = json::parse(words.at(0));
  const json::array seconds =
      zeroshard::measure(std::string(task.at("work").as_string()), task.at("bytes").as_int64());
  std::cout << json::object{{"seconds", seconds}, {"mib", nullptr}, {"losses", json::array()}}
            << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "zeroshard_kernel_bench: " << error.what() << '\n';
  return 1;
}
