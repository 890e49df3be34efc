#include "formats/pickle.h"

#include <cstring>
#include <unordered_map>
#include <utility>

#include "base/fail.h"

namespace zeroshard {

using Node = Pickle::Node;
using Kind = Node::Kind;

const Node* Node::find(std::string_view key) const {
  if (kind != Kind::kDict) return nullptr;
  for (size_t i = 0; i + 1 < items.size(); i += 2) {
    if (items[i]->kind == Kind::kText && items[i]->text == key) return items[i + 1];
  }
  return nullptr;
}

/// The stack machine that interprets a pickle's opcodes. Python's `pickletools` module documents
/// them.
class Pickle::Machine {
 public:
  Machine(Pickle& out, std::string_view bytes, const std::string& origin)
      : out_(out), bytes_(bytes.substr(0, kMostBytes)), origin_(origin) {}

  void run() {
    for (char opcode = take(1)[0]; opcode != '.'; opcode = take(1)[0]) {
      if (!push_constant(opcode) && !build_container(opcode) && !build_object(opcode) &&
          !manage_stack(opcode)) {
        refuse(text("it has the opcode ", static_cast<int>(static_cast<uint8_t>(opcode)),
                    ", which torch.save does not write"));
      }
      if (stack_.size() + marks_.size() + memo_.size() > 2 * kMostNodes) refuse_size();
    }
    out_.root_ = pop();
    out_.bytes_used_ = position_;
  }

 private:
  [[noreturn]] void refuse(const std::string& why) const {
    fail(origin_, " is not a readable PyTorch file: at byte ", position_, " of its pickle, ", why,
         ". Copy it again, or save it as safetensors.");
  }
  [[noreturn]] void refuse_size() const {
    refuse(text("it passes the limit of ", kMostNodes, " objects"));
  }

  std::string_view take(uint64_t count) {
    if (count > bytes_.size() - position_) refuse("it is truncated, or longer than 256 MiB");
    return bytes_.substr(std::exchange(position_, position_ + count), count);
  }
  template <typename Integer>
  Integer read() {
    Integer value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }
  std::string_view line() {
    const std::string_view taken =
        take(std::min(bytes_.find('\n', position_), bytes_.size()) - position_ + 1);
    return taken.substr(0, taken.size() - 1);
  }

  void push(Node node) {
    // Limit the total number of items as well as of nodes. Each call node copies its argument list,
    // so a small file that reuses one long list could otherwise exhaust memory.
    items_ += node.items.size();
    if (out_.nodes_.size() >= kMostNodes || items_ > 4 * kMostNodes) refuse_size();
    stack_.push_back(&out_.nodes_.emplace_back(std::move(node)));
  }
  void push_integer(int64_t value) { push({.kind = Kind::kInteger, .integer = value}); }
  void push_text(uint64_t length) { push({.kind = Kind::kText, .text = take(length)}); }
  void push_global(std::string_view module, std::string_view name) {
    constexpr size_t kLongest = 128;
    push({.kind = Kind::kGlobal,
          .text = out_.names_.emplace_back(
              text(module.substr(0, kLongest), ".", name.substr(0, kLongest)))});
  }
  Node* top() const {
    if (stack_.empty()) refuse("its stack is empty");
    return stack_.back();
  }
  Node* pop() {
    Node* node = top();
    stack_.pop_back();
    return node;
  }
  std::vector<const Node*> pop(size_t count) {
    if (count > stack_.size()) refuse("its stack is too short");
    std::vector<const Node*> items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }
  std::vector<const Node*> pop_to_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) refuse("a mark is missing");
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }
  void extend(const std::vector<const Node*>& items) {
    Node* target = top();
    if (target->kind == Kind::kList || target->kind == Kind::kDict) {
      target->items.insert(target->items.end(), items.begin(), items.end());
    }
    items_ += items.size();
    if (items_ > 4 * kMostNodes) refuse_size();
  }

  void push_long(uint64_t length) {
    const std::string_view digits = take(length);
    if (length > sizeof(int64_t)) return push({.kind = Kind::kReal});
    int64_t value = !digits.empty() && static_cast<int8_t>(digits.back()) < 0 ? -1 : 0;
    std::memcpy(&value, digits.data(), digits.size());
    push_integer(value);
  }

  // clang-format off
  bool push_constant(char opcode) {
    switch (opcode) {
      case 'N': push({}); break;
      case '\x88': case '\x89': push({.kind = Kind::kInteger, .integer = opcode == '\x88' ? 1 : 0, .is_bool = true}); break;
      case 'K': push_integer(read<uint8_t>()); break;
      case 'M': push_integer(read<uint16_t>()); break;
      case 'J': push_integer(read<int32_t>()); break;
      case '\x8a': push_long(read<uint8_t>()); break;
      case '\x8b': push_long(read<uint32_t>()); break;
      case 'G': push({.kind = Kind::kReal, .text = take(sizeof(double))}); break;
      case 'U': case 'C': case '\x8c': push_text(read<uint8_t>()); break;
      case 'T': case 'B': case 'X': push_text(read<uint32_t>()); break;
      case '\x8d': case '\x8e': case '\x96': push_text(read<uint64_t>()); break;
      default: return false;
    }
    return true;
  }

  bool build_container(char opcode) {
    switch (opcode) {
      case ')': case ']': case '\x8f': push({.kind = Kind::kList}); break;
      case '\x85': push({.kind = Kind::kList, .items = pop(1)}); break;
      case '\x86': push({.kind = Kind::kList, .items = pop(2)}); break;
      case '\x87': push({.kind = Kind::kList, .items = pop(3)}); break;
      case 't': case 'l': case '\x91': push({.kind = Kind::kList, .items = pop_to_mark()}); break;
      case '}': push({.kind = Kind::kDict}); break;
      case 'a': extend(pop(1)); break;
      case 's': extend(pop(2)); break;
      case 'e': case 'u': case '\x90': extend(pop_to_mark()); break;
      default: return false;
    }
    return true;
  }

  bool build_object(char opcode) {
    switch (opcode) {
      case 'c': { const auto module = line(); push_global(module, line()); break; }
      case '\x93': { const auto parts = pop(2); push_global(parts[0]->text, parts[1]->text); break; }
      case '\x92': pop(); call(); break;  // Drop the keyword arguments, which hold no weights.
      case 'b': pop(); break;             // Drop the object's state, which holds no weights.
      case 'R': case '\x81': call(); break;
      case 'Q': push({.kind = Kind::kPersistent, .items = pop()->items}); break;
      default: return false;
    }
    return true;
  }

  bool manage_stack(char opcode) {
    switch (opcode) {
      case '\x80': take(1); break;  // Skip the protocol version.
      case '\x95': take(8); break;  // Skip the frame's length.
      case '(': marks_.push_back(stack_.size()); break;
      case '0': pop(); break;
      case '1': pop_to_mark(); break;
      case '2': stack_.push_back(top()); break;
      case 'q': memo_[read<uint8_t>()] = top(); break;
      case 'r': memo_[read<uint32_t>()] = top(); break;
      case '\x94': memo_.emplace(memo_.size(), top()); break;
      case 'h': recall(read<uint8_t>()); break;
      case 'j': recall(read<uint32_t>()); break;
      default: return false;
    }
    return true;
  }
  // clang-format on

  void recall(uint32_t index) {
    const auto found = memo_.find(index);
    if (found == memo_.end()) refuse("it refers to an object that it never stored");
    stack_.push_back(found->second);
  }

  void call() {
    const auto parts = pop(2);
    // Lightning keeps hyperparameters in its AttributeDict.
    const std::string_view callable = parts[0]->text;
    if ((callable == "collections.OrderedDict" || callable.ends_with(".AttributeDict")) &&
        parts[1]->items.empty()) {
      return push({.kind = Kind::kDict});
    }
    push({.kind = Kind::kCall, .text = parts[0]->text, .items = parts[1]->items});
  }

  Pickle& out_;
  std::string_view bytes_;
  const std::string& origin_;
  size_t position_ = 0;
  size_t items_ = 0;
  std::vector<Node*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint32_t, Node*> memo_;
};

Pickle::Pickle(std::string_view bytes, const std::string& origin) {
  Machine(*this, bytes, origin).run();
}

}  // namespace zeroshard
