#include "parameter/parallel_read.h"

#include <omp.h>

#include <future>
#include <iomanip>
#include <set>

#include <ATen/Parallel.h>
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

#include "base/notice.h"

namespace zeroshard {
namespace {

int64_t whole_bytes(const ShardedParameter* parameter) {
  return parameter->numel() * static_cast<int64_t>(at::elementSize(parameter->dtype()));
}

/// The largest come first, so that no thread ends with a long read while the others are idle.
std::vector<ShardedParameter*> read_from_files(Parameters parameters) {
  std::vector<ShardedParameter*> found;
  std::set<const ShardedParameter*> seen;
  for (const ParameterPtr& parameter : parameters) {
    // A swap file has its own threads.
    if (parameter->residency() == ShardedParameter::Residency::kUnmaterialized &&
        parameter->recipe().reads_files() && !parameter->spec().swap &&
        seen.insert(parameter.get()).second)
      found.push_back(parameter.get());
  }
  std::ranges::stable_sort(found, std::greater(), whole_bytes);
  return found;
}

}  // namespace

ReadProgress print_progress(std::chrono::milliseconds interval) {
  using Clock = std::chrono::steady_clock;
  return [interval, next = Clock::now() + interval](int64_t done, int64_t total) mutable {
    if (rank() != 0 || Clock::now() < next || done >= total) return;
    next = Clock::now() + interval;
    print_notice("loading the weights: ", 100 * done / total, "% of ", std::setprecision(3),
                 static_cast<double>(total) / (1 << 30), " GiB");
  };
}

void read_in_parallel(Parameters parameters, const ReadProgress& progress) {
  const std::vector<ShardedParameter*> wanted = read_from_files(parameters);
  if (wanted.size() < 2) return;
  // Even on one core, several requests in flight hide the latency of a disk or a network.
  boost::asio::thread_pool readers(std::clamp(at::get_num_threads(), 4, 16));
  std::vector<std::future<void>> reads;
  int64_t total = 0;
  for (ShardedParameter* parameter : wanted) {
    total += whole_bytes(parameter);
    std::packaged_task<void()> read([parameter, stream = HomeStream(parameter->device())] {
      // ATen sets a thread's count at its first use. A team of threads for each reader is too many.
      at::internal::lazy_init_num_threads();
      omp_set_num_threads(1);
      const auto home = stream.enter();
      parameter->materialize();
    });
    reads.push_back(read.get_future());
    boost::asio::post(readers, [read = std::move(read)]() mutable { read(); });
  }
  // If a read throws, the pool drops those that have not begun, and waits for the others.
  int64_t done = 0;
  for (size_t i = 0; i < reads.size(); ++i) {
    reads[i].get();
    progress(done += whole_bytes(wanted[i]), total);
  }
}

}  // namespace zeroshard
