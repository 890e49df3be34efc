#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include <ATen/core/Tensor.h>

namespace torch::autograd {
struct Node;
}

namespace zeroshard {

/// The autograd graph behind some tensors. Autograd numbers its nodes as it creates them, and
/// backward runs the nodes from the highest sequence number to the lowest.
class Graph {
 public:
  struct Leaf {
    at::Tensor tensor;
    uint64_t last_use;  // The sequence number of the node after which its gradient is complete.
  };

  /// Walks the graph from `roots`, and stops at nodes whose sequence number is below `oldest`.
  explicit Graph(const std::vector<at::Tensor>& roots, uint64_t oldest = 0);

  /// The tensors that receive gradients, in an order that depends only on the graph's structure.
  const std::vector<Leaf>& leaves() const { return leaves_; }
  const Leaf* find(const at::Tensor& leaf) const;
  /// The name of a node at which the walk stopped. Empty if the walk met no older node.
  const std::string& older_node() const { return older_node_; }
  bool has_node_in(uint64_t begin, uint64_t end) const;
  /// Calls `action` just before backward runs its first node below `sequence`, if there is one.
  void before_passing(uint64_t sequence, std::function<void()> action) const;

 private:
  void add_leaf(const at::Tensor& tensor, uint64_t used_by);

  std::vector<torch::autograd::Node*> nodes_;
  std::vector<Leaf> leaves_;
  std::unordered_map<const void*, size_t> leaf_index_;
  std::string older_node_;
};

}  // namespace zeroshard
