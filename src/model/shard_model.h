#pragma once

#include <functional>

#include <torch/nn/module.h>

#include "parameter/managed_storage.h"

namespace zeroshard {

/// One parameter of a model. Tied weights have several names, and perhaps several leaves.
struct Parameter {
  PagePtr page;
  std::vector<std::string> names;
  std::vector<at::Tensor> leaves;
  /// It belongs to a normalization with running statistics, whose dtype it has to share.
  bool beside_statistics = false;

  bool requires_grad() const { return std::ranges::any_of(leaves, &at::Tensor::requires_grad); }
  Split split() const {
    return page && page->home.split ? *page->home.split : Split{leaves.front().sizes().vec()};
  }
};

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// The module's floating-point parameters, with ties merged. Those that are not sharded yet have no
/// page. Throws if parameters overlap.
std::vector<Parameter> list_parameters(const torch::nn::Module& module);

/// Whether none of them is sharded, or may yet be.
bool is_plain(const std::vector<Parameter>& parameters);

/// The tensors that are never sharded: buffers, and parameters that are not floating point.
NamedTensors list_buffers(const torch::nn::Module& module);

/// The home of the parameter's page, or else the one that it would get now.
ShardingSpec present_home(const Parameter& parameter, ProcessGroups& fallback);

/// The groups of the first parameter that has one, or else that of the scope or of the job.
ProcessGroups& present_topology(const std::vector<Parameter>& parameters);

/// Collective. Checks that all ranks have the same model, and gives each parameter a page in the
/// home that `place` chooses. Allocates only what it must.
void adopt_parameters(std::vector<Parameter>& parameters, const NamedTensors& buffers, Group& group,
                      const std::function<ShardingSpec(const Parameter&)>& place);

/// Makes buffers ordinary, contiguous tensors on `device`.
void place_buffers(const NamedTensors& buffers, at::Device device,
                   std::optional<at::ScalarType> dtype);

/// Collective. What `zs::shard` does.
std::vector<Parameter> shard_module(const torch::nn::Module& module);

std::vector<PagePtr> pages_of(const std::vector<Parameter>& parameters);

}  // namespace zeroshard
