#include "model/shard_model.h"

#include <map>
#include <set>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "dispatch/scope.h"
#include "parameter/materialize.h"

namespace zeroshard {
namespace {

Range byte_extent(const at::Tensor& tensor) {
  int64_t last = tensor.storage_offset();
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  return {tensor.storage_offset() * tensor.element_size(), (last + 1) * tensor.element_size()};
}

bool same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.storage_offset() == b.storage_offset() &&
         a.sizes() == b.sizes() && a.strides() == b.strides();
}

void check_shardable(const std::string& name, const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_meta() || !tensor.is_leaf()) {
    fail("the parameter ", name,
         " is sparse, on the meta device, or the result of an operation "
         "that autograd recorded. Register a dense leaf tensor; `detach()` makes one.");
  }
  if (!Region(tensor.storage_offset(), tensor.sizes(), tensor.strides()).regular()) {
    fail("elements of the parameter ", name, " share memory, as after `expand`. Register a clone.");
  }
}

std::set<std::string> owners_of_statistics(const torch::nn::Module& module) {
  constexpr std::string_view kSuffix = "running_mean";
  std::set<std::string> prefixes;
  for (const auto& buffer : module.named_buffers()) {
    const std::string& name = buffer.key();
    if (name.ends_with(kSuffix)) prefixes.insert(name.substr(0, name.size() - kSuffix.size()));
  }
  return prefixes;
}

}  // namespace

std::vector<Parameter> list_parameters(const torch::nn::Module& module) {
  Scope::sweep();
  const std::set<std::string> normalizations = owners_of_statistics(module);
  std::vector<Parameter> parameters;
  // For each storage: where each of its parameters starts, and which one it is.
  std::map<const void*, std::map<int64_t, size_t>> placed;
  for (const auto& item : module.named_parameters()) {
    const auto& [name, tensor] = item.pair();
    if (!tensor.is_floating_point()) continue;
    check_shardable(name, tensor);
    if (Page* page = Page::of(tensor)) notice(tensor, *page);

    const Range extent = byte_extent(tensor);
    auto& neighbours = placed[tensor.storage().unsafeGetStorageImpl()];
    const auto after = neighbours.lower_bound(std::max(extent.end, extent.begin + 1));
    size_t index = parameters.size();
    if (after != neighbours.begin()) {
      const Parameter& other = parameters[std::prev(after)->second];
      if (same_view(other.leaves.front(), tensor)) {
        index = std::prev(after)->second;
      } else if (!byte_extent(other.leaves.front()).intersect(extent).empty()) {
        fail("the parameters ", other.names.front(), " and ", name,
             " are different views of the "
             "same memory. Register one, and take the other view of it in forward().");
      }
    }
    if (index == parameters.size()) {
      neighbours[extent.begin] = index;
      Page* page = Page::sharded_of(tensor);
      parameters.emplace_back().page = page != nullptr ? page->share() : PagePtr();
    }
    Parameter& parameter = parameters[index];
    parameter.names.push_back(name);
    parameter.beside_statistics = normalizations.contains(name.substr(0, name.rfind('.') + 1));
    const auto is_this = [&](const at::Tensor& leaf) { return leaf.is_same(item.value()); };
    if (std::ranges::none_of(parameter.leaves, is_this)) parameter.leaves.push_back(tensor);
  }
  return parameters;
}

bool is_plain(const std::vector<Parameter>& parameters) {
  return std::ranges::none_of(parameters, [](const Parameter& parameter) {
    const Page* page = Page::of(parameter.leaves.front());
    return page != nullptr && (page->kind() != Page::Kind::kOrdinary || page->undecided);
  });
}

NamedTensors list_buffers(const torch::nn::Module& module) {
  NamedTensors buffers;
  for (const auto& item : module.named_parameters()) {
    if (!item.value().is_floating_point()) buffers.push_back(item.pair());
  }
  for (const auto& item : module.named_buffers()) buffers.push_back(item.pair());
  return buffers;
}

ShardingSpec present_home(const Parameter& parameter, ProcessGroups& fallback) {
  const Page* page = Page::of(parameter.leaves.front());
  const ShardingSpec* scope = Scope::enclosing();
  ShardingSpec home{.groups = &fallback};
  if (page != nullptr && (page->sharded() || page->undecided)) {
    home = page->home;
  } else if (scope != nullptr && &scope->groups->data == &fallback.data) {
    home = *scope;
  }
  if (parameter.beside_statistics && home.dtype && at::isReducedFloatingType(*home.dtype)) {
    home.dtype = at::kFloat;
  }
  return home;
}

ProcessGroups& present_topology(const std::vector<Parameter>& parameters) {
  for (const Parameter& parameter : parameters) {
    const Page* page = Page::of(parameter.leaves.front());
    if (page != nullptr) return page->home.groups->mesh.groups(page->home.groups->device());
  }
  const ShardingSpec* scope = Scope::enclosing();
  return scope != nullptr ? *scope->groups : Mesh().impl().groups(device());
}

void adopt_parameters(std::vector<Parameter>& parameters, const NamedTensors& buffers, Group& group,
                      const std::function<ShardingSpec(const Parameter&)>& place) {
  std::vector<std::string> lines;
  for (const Parameter& parameter : parameters) {
    const Split split = parameter.split();
    lines.push_back(text(parameter.requires_grad() ? "the parameter " : "the frozen parameter ",
                         listing(parameter.names), " ", parameter.leaves.front().scalar_type(), " ",
                         at::IntArrayRef(split.shape),
                         split.ranks > 1 ? text(" split among ", split.ranks, " ranks") : ""));
  }
  for (const auto& [name, buffer] : buffers) {
    lines.push_back(text("the buffer ", name, " ", buffer.scalar_type(), " ", buffer.sizes()));
  }
  group.agree(lines, "compare models", "Build the same model on every rank.");

  for (Parameter& parameter : parameters) {
    if (parameter.page && parameter.page->owner != nullptr) continue;
    const ShardingSpec home = place(parameter);
    const at::Tensor& first = parameter.leaves.front();
    if (parameter.page) parameter.page->name = parameter.names.front();
    parameter.page = adopt(first, home);
    parameter.page->name = parameter.names.front();
    rehome(*parameter.page, home);
    parameter.page->refresh(first);
    const PlainTensors plain;
    for (const at::Tensor& leaf : std::span(parameter.leaves).subspan(1)) leaf.set_data(first);
  }
}

void place_buffers(const NamedTensors& buffers, at::Device device,
                   std::optional<at::ScalarType> dtype) {
  const PlainTensors plain;
  for (const auto& [name, buffer] : buffers) {
    if (Page* page = Page::of(buffer)) {
      if (page->sharded()) {
        fail("the buffer ", name,
             " is a sharded parameter. Register it as one, or register a "
             "detached clone.");
      }
      if (page->kind() == Page::Kind::kDeferred) page->make_ordinary();
      page->undecided = false;
    }
    const bool casts = dtype && buffer.is_floating_point();
    const at::Tensor placed = buffer.to(device, casts ? *dtype : buffer.scalar_type()).contiguous();
    if (!placed.is_same(buffer)) buffer.set_data(placed);
  }
}

std::vector<Parameter> shard_module(const torch::nn::Module& module) {
  std::vector<Parameter> parameters = list_parameters(module);
  const NamedTensors buffers = list_buffers(module);
  ProcessGroups& groups = present_topology(parameters);
  adopt_parameters(parameters, buffers, groups.all,
                   [&](const Parameter& parameter) { return present_home(parameter, groups); });
  settle(pages_of(parameters));
  place_buffers(buffers, groups.device(), std::nullopt);
  return parameters;
}

std::vector<PagePtr> pages_of(const std::vector<Parameter>& parameters) {
  std::vector<PagePtr> pages;
  pages.reserve(parameters.size());
  for (const Parameter& parameter : parameters) pages.push_back(parameter.page);
  return pages;
}

}  // namespace zeroshard
