#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace zeroshard {

/// Parses a Python pickle of protocol 2 to 5 into a graph of nodes. Nothing is imported or
/// executed: a call in the pickle becomes a node that records the callable's name and its
/// arguments.
class Pickle {
 public:
  static constexpr int64_t kMostBytes = int64_t{256} << 20;
  static constexpr size_t kMostNodes = size_t{1} << 22;

  struct Node {
    enum class Kind : uint8_t {
      kNone,
      kInteger,  // Also a bool.
      kReal,     // `text` holds the bytes, highest first, or nothing for a huge integer.
      kText,     // Also bytes.
      kList,     // Also a tuple or a set.
      kDict,     // `items` holds keys and values in turn.
      kGlobal,   // `text` is "module.name".
      kCall,     // `text` names the callable, and `items` are its arguments.
      /// A persistent ID, by which `torch.save` refers to a storage. `items` holds the ID's
      /// elements.
      kPersistent,
    };

    /// Returns the value under a string key of this dict, or null if the key is absent or this node
    /// is not a dict.
    const Node* find(std::string_view key) const;

    Kind kind = Kind::kNone;
    int64_t integer = 0;
    bool is_bool = false;
    std::string_view text;
    std::vector<const Node*> items;
  };

  /// Parses one pickle from the start of `bytes`, which must outlive this object. `origin` names
  /// the file in error messages.
  Pickle(std::string_view bytes, const std::string& origin);

  const Node& root() const { return *root_; }
  const std::deque<Node>& nodes() const { return nodes_; }
  size_t bytes_used() const { return bytes_used_; }

 private:
  class Machine;

  std::deque<Node> nodes_;
  std::deque<std::string> names_;
  const Node* root_ = nullptr;
  size_t bytes_used_ = 0;
};

}  // namespace zeroshard
