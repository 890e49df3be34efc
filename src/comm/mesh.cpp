#include <numeric>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/json.h"
#include "base/plain_tensors.h"
#include "comm/job.h"
#include "comm/process_groups.h"
#include "comm/schedule.h"

namespace zeroshard {
namespace {

// A mesh is never freed, because parameters refer to their mesh and may outlive every handle.
Mesh lasting_mesh(int first, int count, int tensor_size) {
  static auto* const kMeshes = new std::map<std::array<int, 3>, Mesh::Impl>;
  static auto* const kMutex = new std::mutex;
  const std::scoped_lock lock(*kMutex);
  Mesh::Impl& mesh = (*kMeshes)[{first, count, tensor_size}];
  if (mesh.members.empty()) {
    mesh.members.resize(count);
    std::iota(mesh.members.begin(), mesh.members.end(), first);
    mesh.tensor_size = tensor_size;
  }
  return mesh.handle();
}

int dividing_the_job(int tensor_size) {
  if (tensor_size >= 1 && world_size() % tensor_size == 0) return tensor_size;
  fail("the tensor-parallel degree is ", tensor_size, ", which does not divide the job's ",
       world_size(), " ranks. Change one of them.");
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

Group& Mesh::Impl::subgroup(Group& all, int stride, int count) {
  if (count == all.size()) return all;
  if (count == 1) return solitary_groups.emplace_back(all.device());
  const int first = all.rank() - all.rank() / stride % count * stride;
  std::vector<int> ranks(count);
  for (int i = 0; i < count; ++i) ranks[i] = members[first + i * stride];
  Group& group = Job::get().group(ranks, all.device());
  all.add_subgroup(group);
  return group;
}

const ExpertGroups& ProcessGroups::experts(int degree) {
  const std::scoped_lock lock(mesh.mutex);
  if (const auto found = expert_groups.find(degree); found != expert_groups.end())
    return found->second;
  const int holders = shard.size() / degree;
  const ExpertGroups made{mesh.subgroup(all, tensor.size() * holders, degree),
                          mesh.subgroup(all, tensor.size(), holders)};
  return expert_groups.emplace(degree, made).first->second;
}

Group& ProcessGroups::sequence(int degree) {
  const std::scoped_lock lock(mesh.mutex);
  Group*& group = sequence_groups[degree];
  if (group == nullptr) group = &mesh.subgroup(all, tensor.size(), degree);
  return *group;
}

ProcessGroups& Mesh::Impl::groups(at::Device device, std::optional<int> shard_size) {
  const std::scoped_lock lock(mutex);
  const int data_size = handle().data_size();
  const int shards = shard_size.value_or(data_size);
  const std::pair key(device.str(), shards);
  if (const auto found = connected.find(key); found != connected.end()) return found->second;
  if (data_size % shards != 0) {
    fail("\"zero_optimization.mics_shard_size\" is ", shards, ", which does not divide the ",
         data_size, " data-parallel ranks. Change one of them.");
  }
  Group& all = connection != nullptr ? *connection : Job::get().group(members, device);
  all.agree(
      {text("a tensor-parallel degree of ", tensor_size), text("shards over ", shards, " ranks")},
      "form a mesh", "Give every rank the same mesh, ZeRO stage and mics_shard_size.");
  const auto along = [&](int stride, int count) -> Group& { return subgroup(all, stride, count); };
  return connected
      .try_emplace(key, ProcessGroups{*this, all, along(1, tensor_size),
                                      along(tensor_size, data_size), along(tensor_size, shards),
                                      along(tensor_size * shards, data_size / shards)})
      .first->second;
}

Mesh::Mesh() : Mesh(MeshOptions{}) {}

Mesh::Mesh(const MeshOptions& options)
    : Mesh(lasting_mesh(0, world_size(), dividing_the_job(options.tensor_size))) {
  if (options.sequence_size < 1 || data_size() % options.sequence_size != 0) {
    fail("the sequence-parallel degree is ", options.sequence_size, ", which does not divide the ",
         data_size(), " data-parallel ranks. Change one of them.");
  }
  sequence_size_ = options.sequence_size;
}

Mesh Mesh::solo() { return lasting_mesh(rank(), 1, 1); }

int Mesh::data_rank() const {
  return (rank() - impl_->members.front()) / tensor_size() / sequence_size_;
}
int Mesh::data_size() const {
  return static_cast<int>(impl_->members.size()) / tensor_size() / sequence_size_;
}
int Mesh::sequence_rank() const {
  return (rank() - impl_->members.front()) / tensor_size() % sequence_size_;
}
int Mesh::tensor_rank() const { return (rank() - impl_->members.front()) % tensor_size(); }
int Mesh::tensor_size() const { return impl_->tensor_size; }

at::Tensor Mesh::mean(const at::Tensor& value) const {
  const at::ScalarType dtype = value.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  Group& group = impl_->groups(device()).all;
  at::Tensor sum;
  {
    const PlainTensors plain;
    sum = at::empty(value.sizes(), at::TensorOptions(dtype).device(group.device()));
  }
  sum.copy_(value.detach());
  group.all_reduce(sum, "mesh.mean").wait();
  sum.div_(group.size());
  return value.is_cpu() ? group.to_host(sum, "mesh.mean") : sum.to(value.device());
}

std::vector<at::Tensor> Mesh::all_gather(const at::Tensor& value) const {
  constexpr const char* kLabel = "mesh.all_gather";
  const Together together(impl_->groups(device()).all, kLabel);
  Group& group = impl_->groups(device()).data;
  const bool dense = value.defined() && value.layout() == at::kStrided && !value.is_meta();
  const json::array own{dense ? c10::toString(value.scalar_type()) : "",
                        json::value_from(dense ? value.sizes().vec() : Shape())};
  std::vector<Shape> shapes;
  std::vector<std::string> dtypes;
  int64_t longest = 0;
  for (const std::string& message : group.all_gather_object(json::serialize(own), kLabel)) {
    const json::value theirs = json::parse(message);
    dtypes.emplace_back(theirs.at(0).as_string());
    longest =
        std::max(longest, element_count(shapes.emplace_back(json::value_to<Shape>(theirs.at(1)))));
    if (dtypes.back().empty())
      fail(kLabel, " was given an undefined, sparse or meta tensor on data-parallel rank ",
           dtypes.size() - 1, ". Give a dense tensor, which may be empty.");
    if (dtypes.back() != dtypes.front())
      fail(kLabel, " was given ", dtypes.front(), " on data-parallel rank 0, but ", dtypes.back(),
           " on rank ", dtypes.size() - 1,
           ". Give the same dtype on every rank, also for an empty tensor.");
  }
  at::Tensor rows;
  {
    const PlainTensors plain;
    rows = at::zeros({group.size(), longest}, value.options().device(group.device()));
  }
  // This copy goes through the fallback, because `value` may be a sharded parameter.
  rows[group.rank()].narrow(0, 0, value.numel()).view(value.sizes()).copy_(value.detach());
  const PlainTensors plain;
  // Bytes travel on every backend, which some dtypes do not.
  if (longest > 0)
    group.all_gather(rows.view(-1).view(at::kByte), rows[group.rank()].view(at::kByte), kLabel)
        .wait();
  rows = value.is_cpu() ? group.to_host(rows, kLabel) : rows.to(value.device());
  std::vector<at::Tensor> values;
  values.reserve(shapes.size());
  for (int source = 0; source < group.size(); source += sequence_size_)
    values.push_back(rows[source].narrow(0, 0, element_count(shapes[source])).view(shapes[source]));
  return values;
}

bool Mesh::any(bool value) const {
  const auto votes = impl_->groups(device()).all.all_gather_object(value ? "1" : "", "mesh.any");
  return std::ranges::find(votes, "1") != votes.end();
}

}  // namespace zeroshard
