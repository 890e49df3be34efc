#include "comm/group.h"

#include <bit>
#include <cstring>

#include <ATen/ATen.h>
#include <boost/algorithm/string.hpp>
#include <boost/container_hash/hash.hpp>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "comm/host_backend.h"
#include "comm/schedule.h"
#include "comm/watchdog.h"
#include "device/memory.h"
#include "device/streams.h"
#include "device/upload.h"
#include "kernels/cuda.h"

namespace zeroshard {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kFingerprints = uint64_t{1} << 18;

// Wraps an intrusive_ptr in a shared_ptr, so that group.h can hold c10d's objects without including
// c10d's headers.
template <typename T>
std::shared_ptr<T> as_shared(const c10::intrusive_ptr<T>& pointer) {
  return std::shared_ptr<T>(pointer.get(), [held = pointer](T*) mutable { held.reset(); });
}

/// Removes the pairs whose tensors are empty, and returns the bytes of the remaining chunks.
int64_t drop_empty(std::vector<at::Tensor>& wholes, std::vector<at::Tensor>& chunks) {
  const auto is_empty = [](const at::Tensor& tensor) { return tensor.numel() == 0; };
  std::erase_if(wholes, is_empty);
  std::erase_if(chunks, is_empty);
  int64_t bytes = 0;
  for (const at::Tensor& chunk : chunks) bytes += static_cast<int64_t>(chunk.nbytes());
  return bytes;
}

}  // namespace

void Pending::wait() {
  if (!work_) return;
  const PlainTensors plain;
  group_->guarded(label_, [work = std::exchange(work_, nullptr)] { work->wait(); });
  if (group_->watchdog_ != nullptr && group_->device_.is_cuda()) {
    group_->is_settled_ = false;
    group_->log_->queue_wait(label_, [end = Fence(group_->device_)] { return end.is_over(); });
  }
}

Group::Group(at::Device device) : device_(device) {}

Group::Group(at::Device device, const BackendPtr& backend, std::shared_ptr<CollectiveLog> log,
             Watchdog* watchdog)
    : device_(device),
      rank_(backend->getRank()),
      size_(backend->getSize()),
      backend_(as_shared(backend)),
      host_backend_(dynamic_cast<HostBackend*>(backend.get())),
      log_(std::move(log)),
      watchdog_(watchdog) {
  if (watchdog_ == nullptr) return;
  if (host_backend_ == nullptr && device.is_cuda())
    coalesces_ = cuda::library().nccl_coalesces(*backend);
  watchdog_->watch(log_, [backend, device] {
    const c10::DeviceGuard guard(device);
    backend->abort();
  });
}

std::string Group::backend_name() const { return backend_ ? backend_->getBackendName() : "none"; }

int64_t Group::collectives() const { return log_ ? log_->count() : 0; }

void Group::guarded(const std::string& label, const std::function<void()>& blocking) {
  watchdog_ != nullptr ? watchdog_->guard(*log_, label, blocking) : blocking();
}

void Group::add_subgroup(const Group& subgroup) {
  if (subgroup.watchdog_ != nullptr) subgroups_.insert(&subgroup);
}

// Returns this rank's term of a checksum over all subgroups. For each subgroup, the rank adds a
// hash of its signature and its own index, and subtracts a hash of its signature and the next
// member's index. Summed over all ranks, these terms cancel only if the members of each subgroup
// have equal signatures. One number from each rank therefore checks any number of subgroups.
uint64_t Group::subgroup_balance() const {
  uint64_t balance = 0;
  for (const Group* subgroup : subgroups_) {
    const auto term = [&](int place) {
      return hash_bytes(subgroup->log_->name(), subgroup->signature_ + place);
    };
    balance += term(subgroup->rank_) - term((subgroup->rank_ + 1) % subgroup->size_);
  }
  return balance;
}

void Group::fail_as_diverged(const std::string& who, const std::string& label) {
  // Give the watchdogs 3 seconds before reporting this general message. They usually find the first
  // call that differs in that time, and their more precise message is thrown instead.
  watchdog_->fail_job(text(who, " made different collective calls up to \"", label,
                           "\". Make the same calls in the same order on all ranks."),
                      3s);
}

Pending Group::begin(const std::string& label, at::TensorList payload, int64_t sent,
                     const Start& start) {
  const Together together(*this, label);
  return launch(label, label, payload, sent, start);
}

Pending Group::launch(std::string label, std::string_view identity, at::TensorList payload,
                      int64_t sent, const Start& start) {
  throw_if_failed();
  const PlainTensors plain;
  const std::scoped_lock lock(*starting_);
  size_t sizes = 0;
  for (const at::Tensor& tensor : payload)
    boost::hash_combine(sizes, tensor.nbytes() * 64 + static_cast<size_t>(tensor.scalar_type()));
  signature_ = log_->record(label, identity, static_cast<int64_t>(sizes));
  if (host_backend_ != nullptr) host_backend_->sign(signature_);
  bytes_sent_ += sent;
  Pending pending;
  pending.group_ = this;
  // Start the collective under the watchdog, because NCCL may block in its first call while it
  // connects.
  guarded(label, [&] { pending.work_ = as_shared(start()); });
  pending.label_ = std::move(label);
  return pending;
}

Pending Group::all_gather(at::Tensor output, at::Tensor input, const std::string& label) {
  return all_gather_coalesced({std::move(output)}, {std::move(input)}, label);
}

Pending Group::reduce_scatter(at::Tensor output, at::Tensor input, const std::string& label) {
  return reduce_scatter_coalesced({std::move(output)}, {std::move(input)}, label);
}

Pending Group::all_gather_coalesced(std::vector<at::Tensor> outputs, std::vector<at::Tensor> inputs,
                                    const std::string& label) {
  const int64_t bytes = drop_empty(outputs, inputs);
  for (size_t i = 0; i < inputs.size() && !backend_; ++i) {
    if (outputs[i].data_ptr() != inputs[i].data_ptr()) outputs[i].copy_(inputs[i]);
  }
  if (!backend_ || bytes == 0) return {};
  return begin(label, outputs, bytes * (size_ - 1), [&] {
    return inputs.size() == 1 ? backend_->_allgather_base(outputs[0], inputs[0], {})
                              : backend_->allgather_into_tensor_coalesced(outputs, inputs, {});
  });
}

Pending Group::reduce_scatter_coalesced(std::vector<at::Tensor> outputs,
                                        std::vector<at::Tensor> inputs, const std::string& label) {
  const int64_t bytes = drop_empty(inputs, outputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t missing = outputs[i].numel() * size_ - inputs[i].numel();
    if (missing > 0 && host_backend_ == nullptr)
      inputs[i] = at::constant_pad_nd(inputs[i], {0, missing});
    if (!backend_) outputs[i].copy_(inputs[i]);
  }
  if (!backend_ || bytes == 0) return {};
  return begin(label, inputs, bytes * (size_ - 1), [&] {
    return inputs.size() == 1 ? backend_->_reduce_scatter_base(outputs[0], inputs[0], {})
                              : backend_->reduce_scatter_tensor_coalesced(outputs, inputs, {});
  });
}

Pending Group::all_reduce(const at::Tensor& tensor, const std::string& label) {
  if (!backend_ || tensor.numel() == 0) return {};
  std::vector<at::Tensor> tensors{tensor};
  return begin(label, tensor, 2 * static_cast<int64_t>(tensor.nbytes()) * (size_ - 1) / size_,
               [&] { return backend_->allreduce(tensors, {}); });
}

Pending Group::broadcast(const at::Tensor& tensor, int root, const std::string& label) {
  if (!backend_ || tensor.numel() == 0) return {};
  std::vector<at::Tensor> tensors{tensor};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  return begin(label, tensor, static_cast<int64_t>(tensor.nbytes()),
               [&] { return backend_->broadcast(tensors, options); });
}

Pending Group::all_to_all(at::Tensor output, at::Tensor input, std::vector<int64_t> received,
                          std::vector<int64_t> sent, const std::string& label) {
  if (!backend_) {
    output.copy_(input);
    return {};
  }
  // The sizes differ between the ranks, and so are no part of the signature.
  return begin(label, {}, (input.numel() - sent[rank_]) * input.element_size(),
               [&] { return backend_->alltoall_base(output, input, received, sent, {}); });
}

void Group::all_max(std::span<int64_t> numbers, const std::string& label,
                    std::optional<std::chrono::milliseconds> patience) {
  if (!backend_ || numbers.empty()) return;
  const PlainTensors plain;
  // If the collective is aborted, the backend may still use its tensor after this call has ended.
  std::vector tensors{at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kLong).clone()};
  c10d::AllreduceOptions options;
  options.reduceOp = c10d::ReduceOp::MAX;
  log_->set_patience(patience);
  const auto messages = static_cast<int64_t>(std::bit_width(static_cast<unsigned>(size_ - 1)));
  launch(label, "", tensors, messages * static_cast<int64_t>(numbers.size_bytes()), [&] {
    return backend_->allreduce(tensors, options);
  }).wait();
  std::copy_n(tensors[0].const_data_ptr<int64_t>(), numbers.size(), numbers.begin());
}

void Group::broadcast_coalesced(const std::vector<at::Tensor>& tensors, const std::string& label) {
  // A group of several ranks has no watchdog only in a rehearsal. There the first rank is assumed
  // to hold the same values as this rank, so nothing needs to be copied.
  if (size_ == 1 || watchdog_ == nullptr) return;
  constexpr int64_t kPieceBytes = int64_t{4} << 20;
  const PlainTensors plain;
  std::vector<at::Tensor> pieces;
  int64_t bytes = 0;
  const auto flush = [&] {
    const at::Tensor packed = allocate(std::exchange(bytes, 0), at::kByte, device_);
    const auto each = [&](const auto& copy) {
      int64_t offset = 0;
      for (const at::Tensor& piece : pieces) {
        copy(packed.narrow(0, offset, piece.numel()), piece);
        offset += piece.numel();
      }
    };
    if (rank_ == 0) each([](const auto& slot, const auto& piece) { slot.copy_(piece); });
    broadcast(packed, 0, label).wait();
    if (rank_ != 0) each([](const auto& slot, const auto& piece) { piece.copy_(slot); });
    // Check for failure again. With NCCL, the host first waits for the broadcast in the copies
    // above, and the watchdog may have aborted the broadcast during that wait.
    watchdog_->throw_if_failed();
    pieces.clear();
  };
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    for (const at::Tensor& piece : tensor.view(-1).view(at::kByte).split(kPieceBytes)) {
      pieces.push_back(piece);
      bytes += piece.numel();
      if (bytes >= kPieceBytes) flush();
    }
  }
  flush();
}

at::Tensor Group::to_host(const at::Tensor& tensor, const std::string& label) {
  if (tensor.is_cpu()) return tensor;
  at::Tensor copy;
  guarded(label, [&] { copy = tensor.cpu(); });
  return copy;
}

at::Tensor Group::gather_bytes(std::string record, const at::Tensor& patch, int64_t offset,
                               const std::string& label) {
  const int64_t width = std::ssize(record);
  const at::Tensor given = at::from_blob(record.data(), {width}, at::kByte);
  // If the collective is aborted, a host backend may still read its input after this call has
  // ended.
  const at::Tensor own = device_.is_cpu() ? given.clone() : upload(given, device_);
  if (patch.defined())
    own.narrow(0, offset, static_cast<int64_t>(patch.nbytes())).copy_(patch.view(at::kByte));
  const at::Tensor all = at::empty({size_ * width}, own.options());
  all_gather(all, own, label).wait();
  return to_host(all, label);
}

std::vector<std::string> Group::all_gather_object(std::string_view message,
                                                  const std::string& label, int64_t usual_bytes,
                                                  const at::Tensor& opening) {
  const PlainTensors plain;
  if (!backend_) {
    std::string own(message);
    if (opening.defined()) std::ranges::copy(bytes_of(to_host(opening, label)), own.begin());
    return {own};
  }
  // Serving other ranks changes the signatures, so they are read after the meeting.
  const Together together(*this, label);
  struct Header {
    uint64_t signature;
    uint64_t subgroup_balance;
    size_t length;
  };
  const Header own{hash_bytes(label, signature_), subgroup_balance(), message.size()};
  size_t width = sizeof own + round_up(usual_bytes, 8);
  while (true) {
    std::string record(reinterpret_cast<const char*>(&own), sizeof own);
    record.append(message).resize(width);
    const at::Tensor all = gather_bytes(std::move(record), opening, sizeof own, label);
    std::vector<std::string> messages;
    size_t needed = 0;
    uint64_t balance = 0;
    for (int rank = 0; rank < size_; ++rank) {
      const char* start = bytes_of(all).data() + rank * width;
      Header header{};
      std::memcpy(&header, start, sizeof header);
      if (header.signature != own.signature) {
        fail_as_diverged(text("rank ", log_->members()[rank], " and rank ", log_->members()[rank_]),
                         label);
      }
      balance += header.subgroup_balance;
      needed = std::max(needed, sizeof header + header.length);
      messages.emplace_back(start + sizeof header, std::min(header.length, width - sizeof header));
    }
    if (balance != 0) fail_as_diverged("some ranks that share shards or slices", label);
    is_settled_ = true;
    if (needed <= width) return messages;
    width = needed;
  }
}

// Each rank adds a fingerprint of its calls, and the square of that. Both sums are as a rank
// expects only if all fingerprints are equal. The numbers are small enough for the sums to be
// exact.
Group::CheckedSum Group::start_checked_sum(const at::Tensor& terms, const std::string& label) {
  const Together together(*this, label);
  const PlainTensors plain;
  const auto own = static_cast<double>(hash_bytes(label, signature_) % kFingerprints);
  const auto balance = static_cast<double>(subgroup_balance() % kFingerprints);
  const at::Tensor checks = at::tensor({own, own * own, balance}, at::kDouble);
  CheckedSum sum{at::cat({terms, upload(checks, device_)}), own, label};
  all_reduce(sum.values, label).wait();
  return sum;
}

std::vector<double> Group::read(const CheckedSum& sum, const at::Tensor& more) {
  const PlainTensors plain;
  const at::Tensor all = to_host(at::cat({sum.values, more}), sum.label);
  std::vector<double> values(all.const_data_ptr<double>(),
                             all.const_data_ptr<double>() + all.numel());
  const auto checks = values.begin() + sum.values.numel() - 3;
  const double own = sum.fingerprint;
  if (watchdog_ != nullptr && (checks[0] != own * size_ || checks[1] != own * own * size_ ||
                               std::fmod(checks[2], kFingerprints) != 0))
    fail_as_diverged("some ranks", sum.label);
  values.erase(checks, checks + 3);
  return values;
}

void Group::confirm(const std::string& label) {
  if (watchdog_ != nullptr && host_backend_ == nullptr) all_gather_object("", label);
}

void Group::settle(const std::string& label) {
  if (watchdog_ == nullptr || host_backend_ != nullptr || is_settled_) return;
  guarded(label, [&] { Fence(device_).block_host(); });
  is_settled_ = true;
}

void Group::throw_if_failed() const {
  if (watchdog_ != nullptr) watchdog_->throw_if_failed();
}

void Group::fail_job(const std::string& message) const {
  if (watchdog_ != nullptr) watchdog_->fail_job(message, {});
  fail(message);
}

void Group::agree(const std::vector<std::string>& lines, const std::string& label,
                  std::string_view remedy) {
  if (size_ == 1 || watchdog_ == nullptr) return;
  const std::string joined = boost::join(lines, std::string(1, '\0'));
  const auto hashes = all_gather_object(text(hash_bytes(joined)), label);
  const auto other = std::ranges::find_if(hashes, [&](const auto& h) { return h != hashes[0]; });
  if (other == hashes.end()) return;

  const auto peer = static_cast<int>(other - hashes.begin());
  const auto texts = all_gather_object(rank_ == 0 || rank_ == peer ? joined : "", label);
  const auto lines_of = [&](int rank) {
    std::vector<std::string> split;
    if (!texts[rank].empty()) boost::split(split, texts[rank], [](char c) { return c == '\0'; });
    split.emplace_back("nothing more");
    return split;
  };
  const auto first = lines_of(0);
  const auto second = lines_of(peer);
  const auto [in_first, in_second] = std::ranges::mismatch(first, second);
  fail("the ranks differ in \"", label, "\": rank ", log_->members()[0], " has ", *in_first,
       ", but rank ", log_->members()[peer], " has ", *in_second, ". ", remedy);
}

void Group::run_or_fail_all(const std::string& label, const std::function<void()>& work) {
  if (size_ == 1) return work();
  const auto failure = failure_of(work);
  const auto complaints = all_gather_object(failure ? ": " + *failure : "", label);
  for (int rank = 0; rank < size_; ++rank) {
    if (!complaints[rank].empty()) fail("on rank ", log_->members()[rank], complaints[rank]);
  }
}

void Group::meet(const std::string& label, std::string_view remedy) {
  if (watchdog_ == nullptr) return;
  constexpr auto kPatience = 20s;
  const std::string complaint = text("rank ", log_->members()[0], " waited ", kPatience.count(),
                                     " s for the other ranks in \"", label, "\". ", remedy);
  if (rank_ == 0) watchdog_->complain_after(kPatience, complaint);
  all_gather_object("", label);
  watchdog_->withdraw(complaint);
}

}  // namespace zeroshard
