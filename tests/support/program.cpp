#include "support/program.h"

#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <thread>

#include <boost/algorithm/string.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/process/v2/process.hpp>
#include <boost/process/v2/start_dir.hpp>
#include <boost/process/v2/stdio.hpp>

#include "base/json.h"

namespace zeroshard::test {

namespace process = boost::process::v2;

struct Running::Impl {
  explicit Impl(const Words& words)
      : out(std::fopen((scratch() / "stdout").c_str(), "w"), &std::fclose),
        err(std::fopen((scratch() / "stderr").c_str(), "w"), &std::fclose),
        child(context, (fs::read_symlink("/proc/self/exe").parent_path() / "zeroshard").string(),
              words, process::process_stdio{nullptr, out.get(), err.get()},
              process::process_start_dir(scratch().string())) {}

  boost::asio::io_context context;
  std::unique_ptr<FILE, int (*)(FILE*)> out, err;
  process::process child;
};

Running::Running(const Words& words) : impl_(std::make_unique<Impl>(words)) {}
Running::~Running() = default;

void Running::signal(int number) { ::kill(impl_->child.id(), number); }

Ended Running::wait() {
  EXPECT_TRUE(eventually([&] { return !impl_->child.running(); }));
  return {impl_->child.exit_code(),
          read_file(scratch() / "stderr", 1 << 30) + read_file(scratch() / "stdout", 1 << 30)};
}

bool eventually(const std::function<bool()>& holds) {
  for (int i = 0; i < 12000 && !holds(); ++i)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return holds();
}

Words split(const std::string& line) {
  Words words;
  return boost::split(words, line, boost::is_space());
}

std::string succeeds(const std::string& line) {
  const Ended ended = Running(split(line)).wait();
  EXPECT_EQ(ended.code, 0) << line << "\n" << ended.output;
  return ended.output;
}

std::string stdout_of(const std::string& line) {
  succeeds(line);
  return read_file(scratch() / "stdout", 1 << 30);
}

int64_t peak_mib_after(const std::string& line) {
  succeeds(line);
  rusage usage{};
  ::getrusage(RUSAGE_CHILDREN, &usage);
  return usage.ru_maxrss / 1024;
}

void expect_failure(const std::string& line, int code, const Words& parts) {
  const Ended ended = Running(split(line)).wait();
  EXPECT_EQ(ended.code, code) << line;
  EXPECT_TRUE(has_all(ended.output, parts));
}

std::vector<double> losses(const std::string& folder) {
  std::vector<double> all;
  std::ifstream in(scratch() / folder / "metrics.jsonl");
  for (std::string line; std::getline(in, line) && !in.eof();) {
    const json::value entry = json::parse(line);
    all.push_back(entry.at("loss").as_double());
    EXPECT_EQ(entry.at("step"), all.size());
  }
  return all;
}

std::string training(const std::string& data) {
  write(
      "model.json",
      R"({"model_type": "gpt2", "n_layer": 1, "n_embd": 24, "n_head": 3, "n_positions": 32, "vocab_size": 256,
      "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0})");
  std::string lines;
  for (int i = 0; i < 400; ++i) lines += text("line ", i % 7, " of the text\n");
  write("text.txt", lines);
  return "train --model model.json --lr 0.01 --batch-size 6 --data " + data;
}

}  // namespace zeroshard::test
