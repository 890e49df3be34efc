#include "engine/graph.h"

#include <unordered_set>

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

namespace zeroshard {
namespace {

using torch::autograd::Node;

struct Action final : torch::autograd::FunctionPreHook {
  explicit Action(std::function<void()> action) : action(std::move(action)) {}
  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& gradients) override {
    action();
    return gradients;
  }
  std::function<void()> action;
};

}  // namespace

Graph::Graph(const std::vector<at::Tensor>& roots, uint64_t oldest) {
  std::vector<Node*> nodes;
  for (const at::Tensor& root : roots) {
    if (!root.defined() || !root.requires_grad()) continue;
    if (root.is_leaf()) add_leaf(root, UINT64_MAX, nullptr);
    nodes.push_back(root.grad_fn().get());
  }
  walk(nodes, oldest);
}

Graph::Graph(const std::vector<torch::autograd::Edge>& roots) {
  std::vector<Node*> nodes;
  nodes.reserve(roots.size());
  for (const torch::autograd::Edge& root : roots) nodes.push_back(root.function.get());
  walk(nodes, 0);
}

void Graph::walk(const std::vector<Node*>& roots, uint64_t oldest) {
  std::unordered_set<Node*> seen;
  const auto reach = [&](Node* node, uint64_t from) {
    if (node == nullptr) return;
    if (node->sequence_nr() == UINT64_MAX) {
      if (const auto* sink = dynamic_cast<torch::autograd::AccumulateGrad*>(node)) {
        return add_leaf(sink->variable, from, node);
      }
    }
    if (node->sequence_nr() < oldest) {
      older_node_ = node->name();
    } else if (seen.insert(node).second) {
      nodes_.push_back(node);
    }
  };
  for (Node* root : roots) reach(root, UINT64_MAX);
  // NOLINTNEXTLINE(modernize-loop-convert): the loop appends to the vector.
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const Node* node = nodes_[i];
    for (const auto& edge : node->next_edges()) reach(edge.function.get(), node->sequence_nr());
  }
  std::ranges::sort(nodes_, {}, [](const Node* node) { return node->sequence_nr(); });
}

void Graph::add_leaf(const at::Tensor& tensor, uint64_t used_by, Node* sink) {
  const auto [entry, added] = leaf_index_.try_emplace(tensor.unsafeGetTensorImpl(), leaves_.size());
  if (added) leaves_.push_back({tensor, used_by, sink});
  uint64_t& last_use = leaves_[entry->second].last_use;
  last_use = std::min(last_use, used_by);
}

const Graph::Leaf* Graph::find(const at::Tensor& leaf) const {
  const auto found = leaf_index_.find(leaf.unsafeGetTensorImpl());
  return found == leaf_index_.end() ? nullptr : &leaves_[found->second];
}

bool Graph::hides_nested_pass() const {
  return std::ranges::any_of(nodes_, [](const Node* node) {
    return node->name().find("Checkpoint") != std::string::npos;
  });
}

bool Graph::has_node_in(uint64_t begin, uint64_t end) const {
  const auto first = std::ranges::lower_bound(nodes_, begin, {},
                                              [](const Node* node) { return node->sequence_nr(); });
  return first != nodes_.end() && (*first)->sequence_nr() < end;
}

void Graph::before_passing(uint64_t sequence, std::function<void()> action) const {
  const auto above = std::ranges::lower_bound(nodes_, sequence, {},
                                              [](const Node* node) { return node->sequence_nr(); });
  if (above != nodes_.begin())
    (*std::prev(above))->add_pre_hook(std::make_unique<Action>(std::move(action)));
}

}  // namespace zeroshard
