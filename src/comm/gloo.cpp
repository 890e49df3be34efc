#include <ATen/ATen.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "base/fail.h"
#include "comm/backends.h"
#include "device/memory.h"

namespace zeroshard {
namespace {

/// Implements the collectives with Gloo's point-to-point sends and receives. Gloo's own collectives
/// are avoided because its all-gather makes an extra copy of the output, its reduce-scatter
/// performs a full all-reduce, and both abort the process when the ranks' sizes differ.
class GlooTransport final : public HostTransport {
 public:
  explicit GlooTransport(const Rendezvous& rendezvous)
      : members_(rendezvous.members), rank_(rendezvous.rank), size_(rendezvous.size()) {
    using c10d::ProcessGroupGloo;
    // Give Gloo twice the timeout, so that the watchdog, whose message is more useful, times out
    // first.
    const auto options = ProcessGroupGloo::Options::create(2 * rendezvous.environment.timeout);
    options->threads = 1;
    if (const auto interfaces = variable("GLOO_SOCKET_IFNAME")) {
      options->devices.push_back(
          ProcessGroupGloo::createDeviceForInterface(interfaces->substr(0, interfaces->find(','))));
    } else if (is_loopback(rendezvous.environment.master_address)) {
      options->devices.push_back(ProcessGroupGloo::createDeviceForHostname("127.0.0.1"));
    } else if (const auto address = address_facing(rendezvous.environment.master_address)) {
      options->devices.push_back(ProcessGroupGloo::createDeviceForHostname(*address));
    } else {
      options->devices.push_back(ProcessGroupGloo::createDefaultDevice());
    }
    gloo_ = c10::make_intrusive<ProcessGroupGloo>(rendezvous.store, rank_, size_, options);
  }

  void all_gather(uint64_t signature, const at::Tensor& whole, const at::Tensor& own,
                  int64_t chunk) override {
    const Partition parts{whole.numel(), chunk, size_};
    Messages messages;
    for (const int peer : peers()) {
      post(messages, Way::kReceive, slice(whole, parts.range(peer)), peer, signature);
      post(messages, Way::kSend, own, peer, signature);
    }
    const at::Tensor place = slice(whole, parts.range(rank_));
    if (place.data_ptr() != own.data_ptr()) place.copy_(own);
    finish(messages);
  }

  void reduce_scatter(uint64_t signature, const at::Tensor& own, const at::Tensor& whole,
                      int64_t chunk) override {
    const Partition parts{whole.numel(), chunk, size_};
    const int64_t stride = std::max<int64_t>(1, kScratchBytes / size_ / whole.element_size());
    const at::Tensor scratch = scratch_.view(whole.scalar_type());
    for (int64_t done = 0; done < chunk; done += stride) {
      const auto piece = [&](int rank) {
        const Range range = parts.range(rank);
        const int64_t begin = std::min(range.end, range.begin + done);
        return slice(whole, {begin, std::min(range.end, begin + stride)});
      };
      std::vector<at::Tensor> terms(size_, piece(rank_));
      const int64_t count = terms.front().numel();
      Messages messages;
      for (const int peer : peers()) {
        terms[peer] = scratch.narrow(0, peer * stride, count);
        post(messages, Way::kReceive, terms[peer], peer, signature + done);
        post(messages, Way::kSend, piece(peer), peer, signature + done);
      }
      finish(messages);
      if (count > 0) sum(own.narrow(0, done, count), terms);
    }
  }

  void broadcast(uint64_t signature, const at::Tensor& data, int root) override {
    // Forward the data along a binomial tree, so that the root sends only log2(size) copies.
    const int distance = (rank_ - root + size_) % size_;
    for (int reach = 1; reach < size_; reach *= 2) {
      Messages messages;
      if (distance < reach && distance + reach < size_) {
        post(messages, Way::kSend, data, (rank_ + reach) % size_, signature);
      } else if (distance >= reach && distance < 2 * reach) {
        post(messages, Way::kReceive, data, (rank_ - reach + size_) % size_, signature);
      }
      finish(messages);
    }
  }

  void all_to_all(uint64_t signature, const std::vector<at::Tensor>& received,
                  const std::vector<at::Tensor>& sent) override {
    Messages messages;
    for (const int peer : peers()) {
      post(messages, Way::kReceive, received[peer], peer, signature);
      post(messages, Way::kSend, sent[peer], peer, signature);
    }
    finish(messages);
  }

  // After each round, a rank has heard from twice as many ranks. Hearing from one twice is
  // harmless.
  void all_max(uint64_t signature, const at::Tensor& numbers) override {
    const at::Tensor theirs = at::empty_like(numbers);
    for (int reach = 1; reach < size_; reach *= 2) {
      Messages messages;
      post(messages, Way::kReceive, theirs, (rank_ - reach + size_) % size_, signature);
      post(messages, Way::kSend, numbers, (rank_ + reach) % size_, signature);
      finish(messages);
      numbers.clamp_min_(theirs);
    }
  }

 private:
  static constexpr int64_t kScratchBytes = int64_t{8} << 20;
  enum class Way : uint8_t { kSend, kReceive };
  using Messages = std::vector<std::pair<int, WorkPtr>>;

  // Returns the other ranks, starting with the next one, so that the ranks do not all contact the
  // same peer first.
  std::vector<int> peers() const {
    std::vector<int> all;
    for (int step = 1; step < size_; ++step) all.push_back((rank_ + step) % size_);
    return all;
  }

  template <typename Call>
  auto with_peer(int peer, const Call& call) const {
    try {
      return call();
    } catch (const std::exception& error) {
      fail("the connection to rank ", members_[peer], " broke (", error.what(), ")");
    }
  }

  void post(Messages& messages, Way way, const at::Tensor& data, int peer, uint64_t signature) {
    if (data.numel() == 0) return;
    std::vector<at::Tensor> tensors{data};
    const auto tag = static_cast<int>(signature & INT32_MAX);
    messages.emplace_back(peer, with_peer(peer, [&] {
                            return way == Way::kSend ? gloo_->send(tensors, peer, tag)
                                                     : gloo_->recv(tensors, peer, tag);
                          }));
  }

  void finish(const Messages& messages) const {
    for (const auto& message : messages) {
      with_peer(message.first, [&] { return message.second->wait(); });
    }
  }

  std::vector<int> members_;
  int rank_;
  int size_;
  BackendPtr gloo_;
  at::Tensor scratch_ = allocate(kScratchBytes, at::kByte, at::kCPU);
};

}  // namespace

BackendPtr connect_gloo(const Rendezvous& rendezvous) {
  return c10::make_intrusive<HostBackend>(std::make_shared<GlooTransport>(rendezvous), "Gloo",
                                          rendezvous.rank, rendezvous.size());
}

}  // namespace zeroshard
