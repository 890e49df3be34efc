#include "simulator/overlap.h"

#include <vector>

#include "simulator/report.h"

namespace zeroshard::simulator {
namespace {

/// A transfer that no matrix product has followed yet.
struct Transfer {
  c10::Stream stream;
  int64_t number;
  std::atomic<int64_t>* overlapped;
};

void add_transfer(const Launch& launch, std::atomic<int64_t>& overlapped) {
  lasting<std::vector<Transfer>>().push_back({launch.stream, launch.number(), &overlapped});
}

}  // namespace

void note_collective(const Launch& launch) {
  add_transfer(launch, counts().overlapped_collectives);
}

void note_kernel(const Launch& launch) {
  const std::string& name = launch.name;
  if (name.starts_with("aten::copy_ to the"))
    return add_transfer(launch, counts().overlapped_copies);
  if (name != "aten::mm" && name != "aten::addmm" && name != "aten::bmm") return;
  for (const Transfer& transfer : std::exchange(lasting<std::vector<Transfer>>(), {})) {
    if (launch.clock.at(transfer.stream) < transfer.number) ++*transfer.overlapped;
  }
}

}  // namespace zeroshard::simulator
