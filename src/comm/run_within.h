#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <thread>
#include <vector>

namespace zeroshard {

/// Runs each task on its own thread and waits for at most `limit`. Exceptions are ignored, and
/// tasks that take longer are left running. This is used to stop backends, because NCCL's abort and
/// shutdown can block on a peer or on each other.
inline void run_within(std::chrono::seconds limit, std::vector<std::function<void()>> tasks) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  std::vector<std::future<void>> results;
  for (auto& work : tasks) {
    std::packaged_task<void()> task(std::move(work));
    results.push_back(task.get_future());
    std::thread(std::move(task)).detach();
  }
  for (const auto& result : results) result.wait_until(deadline);
}

}  // namespace zeroshard
