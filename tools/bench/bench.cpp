// zeroshard's side of the benchmarks. Its argument is a task in JSON, which runner.py describes.
// Each rank prints one line of JSON.

#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <iostream>

#include <ATen/DeviceAccelerator.h>
#include <boost/json.hpp>
#include <torch/cuda.h>
#include <torch/utils.h>

#include <zeroshard/models.h>
#include <zeroshard/zeroshard.h>

namespace {

namespace json = boost::json;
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

void reset_peak() { std::ofstream("/proc/self/clear_refs") << "5"; }

/// See `warm_memory` in measure.py, which the peers call at the same points.
void warm_memory(size_t mib) {
  void* memory =
      ::mmap(nullptr, mib << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return;
  ::madvise(memory, mib << 20, MADV_HUGEPAGE);
  std::memset(memory, 1, mib << 20);
  zs::Mesh().any(true);
  ::munmap(memory, mib << 20);
  reset_peak();
}

class Side {
 public:
  explicit Side(json::object task)
      : task_(std::move(task)),
        config_(zs::Config::from_json(json::serialize(task_.at("config")))) {}

  json::object run() {
    const std::string work = word("work");
    zs::shard(models::from_config(models::ModelConfig::preset("llama-tiny"), {.config = config_}));
    const bool on_host = zs::device().is_cpu() || work == "consolidate";
    warm_memory(number("warm_mib"));
    const double baseline = peak_mib(on_host);
    if (work == "consolidate") {
      time([&] { zs::consolidate(word("model"), word("folder")); });
    } else if (work == "init" || work == "load") {
      time([&] { zs::shard(model_ = build(zs::Mesh())); });
    } else if (work == "alternate") {
      alternate();
    } else {
      train(work);
    }
    return {{"seconds", seconds_},
            {"mib", peak_mib(on_host) - baseline},
            {"losses", losses_},
            {"parts", parts_}};
  }

 private:
  std::string word(const char* key) const { return std::string(task_.at(key).as_string()); }
  int64_t number(const char* key) const { return task_.at(key).as_int64(); }

  void time(const std::function<void()>& work) {
    const auto settle = [] {
      if (zs::device().is_cuda()) torch::cuda::synchronize();
      return std::chrono::steady_clock::now();
    };
    zs::Mesh().any(true);
    const auto start = settle();
    work();
    seconds_.emplace_back(std::chrono::duration<double>(settle() - start).count());
  }

  std::shared_ptr<models::Model> build(const zs::Mesh& mesh) const {
    const std::string source = word("model");
    const models::BuildOptions options{.config = config_, .init = {.mesh = mesh}};
    return std::filesystem::is_directory(source)
               ? models::from_pretrained(source, {.build = options})
               : models::from_config(models::ModelConfig::from_file(source), options);
  }

  struct Trainer {
    Trainer(const std::shared_ptr<models::Model>& built, const zs::Config& config)
        : model(models::as<models::LanguageModel>(built)), engine(model, config) {}

    std::shared_ptr<models::LanguageModel> model;
    zs::Engine engine;
  };

  /// Times one update with all its micro-batches.
  void time_step(Trainer& trainer, int64_t step) {
    const int64_t micro_batches = trainer.engine.accumulation_steps();
    const int64_t count = micro_batches * number("batch") * (number("length") + 1);
    const int64_t first = (step * zs::world_size() + zs::rank()) * count;
    const torch::Tensor batches = (torch::arange(first, first + count, zs::device()).square() %
                                   trainer.model->vocabulary_size())
                                      .view({micro_batches, number("batch"), -1});
    torch::Tensor loss;
    zs::StepResult result;
    time([&] {
      for (const torch::Tensor& tokens : batches.unbind()) {
        loss = trainer.model->loss(tokens.slice(1, 0, -1), tokens.slice(1, 1));
        trainer.engine.backward(loss);
        result = trainer.engine.step();
      }
    });
    losses_.emplace_back(loss.item<double>());
    if (const auto& times = result.times)
      parts_ = {times->compute, times->gather, times->reduce, times->update};
  }

  /// The sharded model and the floor take turns, so that a change in the machine's speed slows
  /// both.
  void alternate() {
    Trainer sharded(build(zs::Mesh()), config_);
    Trainer floor(build(zs::Mesh::solo()),
                  zs::Config::from_json(json::serialize(task_.at("floor_config"))));
    for (int64_t step = 0; step < number("steps"); ++step) {
      time_step(sharded, step);
      time_step(floor, step);
    }
  }

  void train(const std::string& work) {
    Trainer trainer(build(task_.at("side") == "floor" ? zs::Mesh::solo() : zs::Mesh()), config_);
    zs::Engine& engine = trainer.engine;
    for (int64_t step = 0; step < number("steps"); ++step) time_step(trainer, step);
    if (work == "step") return;
    seconds_.clear();
    warm_memory(number("warm_mib"));
    time([&] {
      if (work == "save") engine.save_checkpoint(word("folder"));
      if (work == "resume") engine.load_checkpoint(word("folder"));
    });
  }

  json::object task_;
  zs::Config config_;
  std::shared_ptr<models::Model> model_;
  json::array seconds_;
  json::array losses_;
  json::array parts_;
};

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  std::cout << Side(json::parse(words.at(0)).as_object()).run() << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "zeroshard_bench: " << error.what() << '\n';
  return 1;
}
