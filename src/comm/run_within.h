#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <thread>
#include <vector>

namespace zeroshard {

/// Runs tasks side by side, and abandons those that fail or outlast `limit`. It is for ending
/// backends: NCCL's abort and shutdown can wait for a peer, or for one another.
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
