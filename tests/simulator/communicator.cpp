#include "simulator/communicator.h"

#include <cstring>
#include <thread>

#include <ATen/ops/from_blob.h>

#include "device/memory.h"
#include "simulator/call_order.h"
#include "simulator/devices.h"
#include "simulator/report.h"
#include "simulator/shadows.h"
#include "simulator/uninitialized.h"

namespace zeroshard::simulator {

Communicator::Communicator(c10d::Store& store, int rank, int size, c10::Device device)
    : rank_(rank), size_(size) {
  use_context(device, "connecting NCCL");
  ++counts().host_syncs;
  const std::string gpu = text(variable("NCCL_HOSTID").value_or(""), "/", physical_index(device));
  store.set(text("nccl/gpu/", rank), gpu);
  store.set(text("nccl/log/", rank), call_log_address());
  if (rank == 0) store.set("nccl/wire", SharedFile::create(Wire::shared_bytes(size)).path);
  const std::string path = store.get_to_str("nccl/wire");
  id_ = std::hash<std::string>()(path);
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    TORCH_CHECK(store.get_to_str(text("nccl/gpu/", peer)) != gpu,
                "NCCL error: Duplicate GPU detected: ranks ", rank, " and ", peer);
    add_peer(id_, store.get_to_str(text("nccl/log/", peer)));
  }
  wire_.emplace(SharedFile::open(path, Wire::shared_bytes(size)), rank, size);
  wire_->exchange({});
  std::thread([this] { serve(); }).detach();
}

std::string Communicator::describe(const Collective& collective) const {
  if (collective.kind == Collective::Kind::kAllToAll)
    return text("all-to-all of ", collective.input.scalar_type(), " among ", size_, " ranks");
  constexpr std::array kNames{"all-gather", "reduce-scatter", "all-reduce", "broadcast"};
  const bool has_root = collective.kind == Collective::Kind::kBroadcast;
  return text(kNames.at(static_cast<size_t>(collective.kind)), " of ",
              simulator::describe(collective.input.scalar_type(), collective.input.numel()),
              has_root ? text(" from member ", collective.root) : "", " among ", size_, " ranks");
}

Launch Communicator::launch(std::vector<Collective> group, c10::Stream stream) {
  const std::scoped_lock lock(mutex_);
  const Clock after = clock_of(stream);
  Launch launch = begin_collective(
      text(describe(group.front()), group.size() > 1 ? " and others" : ""), stream);
  for (Collective& collective : group) {
    log_call(id_, describe(collective));
    collective.input = shadow_of(launch, collective.input, Use::kRead);
    collective.output = shadow_of(launch, collective.output, Use::kWrite);
  }
  queue_.push_back({after, launch, std::move(group)});
  queued_.notify_one();
  return launch;
}

void Communicator::serve() {
  const CpuKernelScope scope;
  while (true) {
    std::unique_lock lock(mutex_);
    queued_.wait(lock, [&] { return !queue_.empty(); });
    Kernel kernel = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    await_collectives(kernel.after);
    for (const Collective& collective : std::exchange(kernel.shadows, {})) {
      if (!run(kernel.launch, collective)) std::ranges::fill(bytes_of(collective.output), '\xFF');
    }
    end_collective(kernel.launch);
  }
}

/// Adds as NCCL's ring does: from the member after `last_member` onwards, and rounding to the
/// tensor's dtype at every hop.
void Communicator::sum(const at::Tensor& out, int64_t offset, int last_member) const {
  for (int hop = 1; hop <= size_; ++hop) {
    const at::Tensor term = at::from_blob(wire_->piece_of((last_member + hop) % size_) + offset,
                                          out.sizes(), out.options());
    hop == 1 ? out.copy_(term) : out.add_(term);
  }
}

/// In step k, each member sends to the member k places on.
bool Communicator::run_all_to_all(const Collective& collective) {
  const auto inputs = collective.input.split_with_sizes(collective.sent);
  const auto outputs = collective.output.split_with_sizes(collective.received);
  for (int step = 0; step < size_; ++step) {
    const int from = (rank_ - step + size_) % size_;
    const std::span<char> in = bytes_of(inputs[(rank_ + step) % size_]);
    const std::span<char> out = bytes_of(outputs[from]);
    const size_t length = in.size();
    if (!wire_->exchange({reinterpret_cast<const char*>(&length), sizeof length})) return false;
    std::vector<size_t> lengths(size_);
    for (int member = 0; member < size_; ++member)
      std::memcpy(&lengths[member], wire_->piece_of(member), sizeof length);
    if (lengths[from] != out.size()) return false;
    const auto piece = [](std::span<char> all, size_t done) {
      all = all.subspan(std::min(done, all.size()));
      return all.first(std::min<size_t>(all.size(), Wire::kPieceBytes));
    };
    for (size_t done = 0; done < std::ranges::max(lengths); done += Wire::kPieceBytes) {
      if (!wire_->exchange(piece(in, done))) return false;
      std::copy_n(wire_->piece_of(from), piece(out, done).size(), piece(out, done).begin());
    }
  }
  return true;
}

bool Communicator::run(const Launch& launch, const Collective& collective) {
  using Kind = Collective::Kind;
  const auto& [kind, output, input, root, received, sent] = collective;
  if (kind == Kind::kAllToAll) return run_all_to_all(collective);
  const std::span<char> in = bytes_of(input);
  const std::span<char> out = bytes_of(output);
  const bool reduces = kind == Kind::kReduceScatter || kind == Kind::kAllReduce;
  if (reduces) require_initialized(launch, input);
  for (int64_t done = 0; done < std::ssize(in); done += Wire::kPieceBytes) {
    const Range piece{done, std::min<int64_t>(std::ssize(in), done + Wire::kPieceBytes)};
    if (!wire_->exchange(in.subspan(done, piece.size()))) return false;
    if (kind == Kind::kAllGather) {
      for (int member = 0; member < size_; ++member)
        std::memcpy(&out[member * in.size() + done], wire_->piece_of(member), piece.size());
    } else if (kind == Kind::kBroadcast) {
      std::memcpy(&out[done], wire_->piece_of(static_cast<int>(root)), piece.size());
    } else {
      const int owner = kind == Kind::kReduceScatter ? rank_ : 0;
      const int64_t first = owner * std::ssize(out);
      const Range own = piece.intersect({first, first + std::ssize(out)});
      if (own.empty()) continue;
      sum(at::from_blob(&out[own.begin - first], {own.size() / output.element_size()},
                        output.options()),
          own.begin - done, owner);
    }
  }
  return true;
}

}  // namespace zeroshard::simulator
