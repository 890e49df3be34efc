#include <numeric>

#include <ATen/ATen.h>

#include "base/dispatch.h"
#include "base/fail.h"
#include "comm/job.h"
#include "comm/topology.h"

namespace zeroshard {
namespace {

// Never freed: parameters refer to their mesh and may outlive every handle to it.
std::shared_ptr<Mesh::Impl> lasting_mesh(int first, int count) {
  auto* mesh = new Mesh::Impl;
  mesh->members.resize(count);
  std::iota(mesh->members.begin(), mesh->members.end(), first);
  return {std::shared_ptr<void>(), mesh};
}

}  // namespace

int rank() { return Job::get().environment().rank; }
int world_size() { return Job::get().environment().size; }
at::Device device() { return Job::get().default_device(); }

at::Device resolve_device(std::optional<at::Device> wanted) {
  if (!wanted) return device();
  if (wanted->is_cpu()) return at::kCPU;
  if (!wanted->is_cuda()) fail("zeroshard runs on the CPU or on CUDA, not on ", *wanted, ".");
  if (!device().is_cuda()) {
    fail("rank ", rank(), " was asked to use ", *wanted,
         " but has no GPU. Use a CUDA build, and check CUDA_VISIBLE_DEVICES and ZEROSHARD_DEVICE.");
  }
  return wanted->has_index() ? *wanted : device();
}

Topology& Mesh::Impl::topology(at::Device device, bool replicated) {
  const std::scoped_lock lock(mutex);
  const std::pair key(device.str(), replicated && members.size() > 1);
  if (const auto found = topologies.find(key); found != topologies.end()) return found->second;
  Job& job = Job::get();
  Group& all = connection != nullptr ? *connection : job.group(members, device);
  Group& alone = solitary_groups.emplace_back(device);
  return topologies.try_emplace(key, all, key.second ? alone : all, key.second ? all : alone, *this)
      .first->second;
}

Mesh::Mesh() {
  static const auto kWorld = lasting_mesh(0, world_size());
  impl_ = kWorld;
}

Mesh Mesh::solo() {
  static const auto kSolo = lasting_mesh(rank(), 1);
  return world_size() == 1 ? Mesh() : Mesh(kSolo);
}

int Mesh::data_rank() const {
  return static_cast<int>(std::ranges::find(impl_->members, rank()) - impl_->members.begin());
}

int Mesh::data_size() const { return static_cast<int>(impl_->members.size()); }

at::Tensor Mesh::mean(const at::Tensor& value) const {
  const at::ScalarType dtype = value.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  Group& group = impl_->topology(device()).all;
  at::Tensor sum;
  {
    const PlainTensors plain;
    sum = at::empty(value.sizes(), at::TensorOptions(dtype).device(group.device()));
  }
  sum.copy_(value.detach());
  group.all_reduce(sum, "Mesh::mean").wait();
  return sum.div_(group.size()).to(value.device());
}

bool Mesh::any(bool value) const {
  const auto votes = impl_->topology(device()).all.exchange(value ? "1" : "", "Mesh::any");
  return std::ranges::find(votes, "1") != votes.end();
}

}  // namespace zeroshard
