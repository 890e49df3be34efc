// Times one of zeroshard's kernels, or a plain pass over memory, on the rank's device. Its argument
// is a task in JSON, whose `work` names the kernel. Each rank prints the times that moving `bytes`
// bytes would take. The work `all` prints the bandwidth of every kernel in turn.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <map>

#include <ATen/ATen.h>
#include <boost/json.hpp>

#include <zeroshard/mesh.h>

#include "device/memory.h"
#include "device/streams.h"
#include "kernels/convert.h"
#include "kernels/encoding.h"
#include "kernels/fill.h"
#include "kernels/llama.h"
#include "kernels/logits.h"
#include "kernels/squares.h"
#include "kernels/update.h"

namespace zeroshard {
namespace {

constexpr int64_t kWidth = 4096;
// Every number of elements is a multiple of this.
constexpr int64_t kPiece = 16 * kWidth;
constexpr Encoding kNf4{Encoding::Kind::kNf4, kNf4Block};
constexpr Encoding kFirstMoment{Encoding::Kind::kFirstMoment, kMomentBlock};
constexpr Encoding kSecondMoment{Encoding::Kind::kSecondMoment, kMomentBlock};

struct Kernel {
  double bytes_per_element;  // Read and written.
  /// Allocates the tensors for so many elements, and returns the call.
  std::function<void()> (*prepare)(int64_t count);
};

at::Tensor filled(int64_t count, at::ScalarType dtype) {
  return allocate(count, dtype, device()).fill_(0.5);
}
at::Tensor matrix(int64_t count) { return filled(count, at::kBFloat16).view({-1, kWidth}); }

/// The values are random, because equal codes would make a table lookup seem faster than it is.
at::Tensor encoded(int64_t count, const Encoding& encoding) {
  const at::Tensor values = at::randn({kPiece});
  const at::Tensor bytes = at::empty({encoding.bytes_for(kPiece)}, at::kByte);
  encode(encoding, encoding == kSecondMoment ? values.square() : values, bytes);
  return bytes.to(device()).repeat({count / kPiece});
}
double encoded_size(const Encoding& encoding) {
  return static_cast<double>(encoding.unit_bytes()) / static_cast<double>(encoding.unit());
}

template <at::ScalarType kDtype, UpdateRule::Kind kKind = UpdateRule::Kind::kAdam>
std::function<void()> adam(int64_t count) {
  const auto moment = [=](const Encoding& encoding) {
    return kKind == UpdateRule::Kind::kAdam ? filled(count, at::kFloat) : encoded(count, encoding);
  };
  const Update update{.rule = {.kind = kKind,
                               .step_size = 1e-3,
                               .keep_first = 0.9,
                               .keep_second = 0.99,
                               .epsilon = 1e-8},
                      .weight = filled(count, at::kFloat),
                      .gradient = filled(count, kDtype),
                      .first = moment(kFirstMoment),
                      .second = moment(kSecondMoment),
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
      {"8-bit Adam",
       {12 + 4 * encoded_size(kFirstMoment), adam<at::kBFloat16, UpdateRule::Kind::kAdam8bit>}},
      {"NF4 decode",
       {2 + encoded_size(kNf4),
        [](int64_t n) -> Call {
          return
              [to = filled(n, at::kBFloat16), from = encoded(n, kNf4)] { decode(kNf4, from, to); };
        }}},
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

std::vector<double> measure(const std::string& name, double bytes) {
  // Several calls in a row hide the time of the first launch.
  constexpr int kCalls = 4;
  const Kernel kernel = kernels().at(name);
  const int64_t count = round_up(static_cast<int64_t>(bytes / kernel.bytes_per_element), kPiece);
  const std::function<void()> call = kernel.prepare(count);
  const auto settle = [] {
    Fence(device()).block_host();
    return std::chrono::steady_clock::now();
  };
  const double share = bytes / (static_cast<double>(kCalls * count) * kernel.bytes_per_element);
  std::vector<double> seconds;
  for (int round = 0; round < 5; ++round) {
    Mesh().any(true);
    const auto start = settle();
    for (int i = 0; i < kCalls; ++i) call();
    seconds.emplace_back(std::chrono::duration<double>(settle() - start).count() * share);
  }
  return seconds;
}

void print_bandwidths(double bytes) {
  const auto bandwidth = [=](const std::string& name) {
    std::vector<double> seconds = measure(name, bytes);
    std::ranges::sort(seconds);
    return bytes / seconds[seconds.size() / 2];
  };
  const double copy = bandwidth("copy");
  for (const auto& [name, kernel] : kernels()) {
    const double own = name == "copy" ? copy : bandwidth(name);
    std::cout << std::setprecision(4) << name << ": " << own / 1e9 << " GB/s, "
              << std::lround(100 * own / copy) << "% of a copy's\n"
              << std::flush;
  }
}

}  // namespace
}  // namespace zeroshard

int main(int argc, char** argv) try {
  namespace json = boost::json;
  const std::vector<std::string> words(argv + 1, argv + argc);
  const json::value task = json::parse(words.at(0));
  const std::string work(task.at("work").as_string());
  const auto bytes = task.at("bytes").to_number<double>();
  if (work == "all") {
    zeroshard::print_bandwidths(bytes);
    return 0;
  }
  const json::value seconds = json::value_from(zeroshard::measure(work, bytes));
  std::cout << json::object{{"seconds", seconds}, {"mib", nullptr}, {"losses", json::array()}}
            << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "zeroshard_kernel_bench: " << error.what() << '\n';
  return 1;
}
