#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include <ATen/core/Tensor.h>

namespace torch::autograd {
struct Edge;
struct Node;
}  // namespace torch::autograd

namespace zeroshard {

/// The autograd graph behind some tensors. Autograd numbers its nodes as it creates them, and
/// backward runs the nodes from the highest sequence number to the lowest.
class Graph {
 public:
  struct Leaf {
    at::Tensor tensor;
    uint64_t last_use;  // The sequence number of the node after which its gradient is complete.
    torch::autograd::Node* sink;  // It accumulates the gradient. Null if the leaf is a root.
  };

  /// Walks the graph from `roots`, and stops at nodes whose sequence number is below `oldest`.
  explicit Graph(const std::vector<at::Tensor>& roots, uint64_t oldest = 0);
  explicit Graph(const std::vector<torch::autograd::Edge>& roots);

  /// The tensors that receive gradients, in an order that depends only on the graph's structure.
  const std::vector<Leaf>& leaves() const { return leaves_; }
  const Leaf* find(const at::Tensor& leaf) const;
  /// The name of a node at which the walk stopped. Empty if the walk met no older node.
  const std::string& older_node() const { return older_node_; }
  /// Whether a node runs a backward pass of its own, as PyTorch's reentrant checkpointing does.
  bool hides_nested_pass() const;
  bool has_node_in(uint64_t begin, uint64_t end) const;
  /// Calls `action` just before backward runs its first node below `sequence`, if there is one.
  void before_passing(uint64_t sequence, std::function<void()> action) const;

 private:
  void walk(const std::vector<torch::autograd::Node*>& roots, uint64_t oldest);
  void add_leaf(const at::Tensor& tensor, uint64_t used_by, torch::autograd::Node* sink);

  std::vector<torch::autograd::Node*> nodes_;
  std::vector<Leaf> leaves_;
  std::unordered_map<const void*, size_t> leaf_index_;
  std::string older_node_;
};

}  // namespace zeroshard
