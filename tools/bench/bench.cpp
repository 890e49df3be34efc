// zeroshard's side of tools/bench/compare.py. Each rank prints one line of JSON.
// Arguments: `init MODEL`, `load FOLDER`, `step MODEL BATCH LENGTH` or `consolidate CHECKPOINT
// OUT`.

#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <iostream>

#include <ATen/DeviceAccelerator.h>
#include <torch/cuda.h>
#include <torch/utils.h>

#include <zeroshard/models.h>
#include <zeroshard/zeroshard.h>

namespace {

namespace zs = zeroshard;
namespace models = zs::models;

double peak_mib(bool on_host) {
  if (!on_host) {
    const auto stats = at::accelerator::getDeviceStats(zs::device().index());
    return static_cast<double>(stats.allocated_bytes[0].peak) / (1 << 20);
  }
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  double kib = 0;
  status >> kib;
  return kib / 1024;
}

/// See `warm_memory` in warm.py, which the peers call at the same point.
void warm_memory() {
  const char* mib = std::getenv("ZEROSHARD_BENCH_WARM_MIB");
  const size_t bytes = mib != nullptr ? std::stoull(mib) << 20 : 0;
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return;
  ::madvise(memory, bytes, MADV_HUGEPAGE);
  std::memset(memory, 1, bytes);
  zs::Mesh().any(true);
  ::munmap(memory, bytes);
  std::ofstream("/proc/self/clear_refs") << "5";
}

double seconds_of(const std::function<void()>& work) {
  const auto settle = [] {
    if (zs::device().is_cuda()) torch::cuda::synchronize();
    return std::chrono::steady_clock::now();
  };
  zs::Mesh().any(true);
  const auto start = settle();
  work();
  return std::chrono::duration<double>(settle() - start).count();
}

double median_step(const std::string& name, int64_t batch, int64_t length,
                   const zs::Config& config) {
  const auto model = models::as<models::LanguageModel>(
      models::from_config(models::ModelConfig::from_file(name), {.config = config}));
  zs::Engine engine(model, config);
  const torch::Tensor tokens =
      torch::randint(model->vocabulary_size(), {batch, length + 1}).to(zs::device());
  std::vector<double> times(5);
  for (double& time : times) {
    time = seconds_of([&] {
      engine.backward(model->loss(tokens.slice(1, 0, -1), tokens.slice(1, 1)));
      engine.step();
    });
  }
  // The first two steps learn the order of use.
  std::sort(times.begin() + 2, times.end());
  return times[3];
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const std::string& work = words.at(0);
  const zs::Config config =
      zs::device().is_cpu()
          ? zs::Config()
          : zs::Config::from_json(
                R"({"zero_optimization": {"stage": 3}, "bf16": {"enabled": true}})");
  zs::shard(models::from_config(models::ModelConfig::preset("llama-tiny"), {.config = config}));
  const bool on_host = zs::device().is_cpu() || work == "consolidate";
  warm_memory();
  const double baseline = peak_mib(on_host);

  std::shared_ptr<models::Model> model;
  const double seconds =
      work == "step"
          ? median_step(words.at(1), std::stoll(words.at(2)), std::stoll(words.at(3)), config)
          : seconds_of([&] {
              if (work == "consolidate") return zs::consolidate(words.at(1), words.at(2));
              model = work == "load"
                          ? models::from_pretrained(words.at(1), {.build = {.config = config}})
                          : models::from_config(models::ModelConfig::from_file(words.at(1)),
                                                {.config = config});
              zs::shard(model);
            });
  std::cout << R"({"seconds": )" << seconds << R"(, "mib": )" << peak_mib(on_host) - baseline
            << "}\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << "zeroshard_bench: " << error.what() << '\n';
  return 1;
}
