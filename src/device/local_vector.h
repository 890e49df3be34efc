#pragma once

#include <functional>
#include <memory>

#include <ATen/core/Tensor.h>

#include "base/ranges.h"

namespace zeroshard {

/// A read or a write that may still be under way. By default it has ended already. The vector must
/// outlive any wait.
struct Transfer {
  /// Blocks until the transfer has ended. Every call throws if the transfer has failed.
  void wait() const {
    if (block) block();
  }

  std::function<void()> block;
};

enum class Direction : uint8_t { kRead, kWrite, kReadWrite };

/// Values that one rank keeps, such as its shard of a weight, a gradient or a moment. Usually they
/// are an ordinary tensor. Otherwise a *backing* supplies them piece by piece: it may keep them on
/// disk, keep them in fewer bits, or compute them. Code that goes through this class works alike in
/// all those cases. Like a tensor, a LocalVector is a handle, and its copies share the values.
class LocalVector {
 public:
  class Backing {
   public:
    virtual ~Backing() = default;

    /// Starts filling `out`, a contiguous host vector, with the elements from `first` on.
    virtual Transfer read(const at::Tensor& out, int64_t first) = 0;
    /// Starts overwriting the elements from `first` on. The caller must not change `values`
    /// afterwards. Later reads see the write even if it is still under way.
    virtual Transfer write(const at::Tensor& values, int64_t first);
    /// Returns host memory that suits the two calls above.
    virtual at::Tensor staging(int64_t numel, at::ScalarType dtype) const;
    /// How many elements should be in memory at a time.
    virtual int64_t piece_elements() const { return int64_t{1} << 21; }
    /// A write must begin at a multiple of this number, and end at one or at the last value.
    virtual int64_t granule() const { return 1; }
    virtual bool is_on_disk() const { return false; }
  };
  using Read = std::function<void(const at::Tensor& out, int64_t first)>;
  using Visit = std::function<void(const at::Tensor& piece, Range range)>;

  LocalVector() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): a tensor is the usual kind of LocalVector.
  LocalVector(at::Tensor tensor) : tensor_(std::move(tensor)) {}
  LocalVector(std::shared_ptr<Backing> backing, int64_t numel, at::ScalarType dtype)
      : backing_(std::move(backing)), range_{0, numel}, dtype_(dtype) {}
  /// A vector that can only be read, and whose elements come from `read`.
  static LocalVector computed(int64_t numel, at::ScalarType dtype, Read read);

  bool defined() const { return backing_ || tensor_.defined(); }
  int64_t numel() const { return backing_ ? range_.size() : tensor_.numel(); }
  at::ScalarType dtype() const { return backing_ ? dtype_ : tensor_.scalar_type(); }
  /// Zero for an undefined vector.
  int64_t bytes() const {
    return defined() ? numel() * static_cast<int64_t>(at::elementSize(dtype())) : 0;
  }
  /// Null unless the vector has a backing.
  Backing* backing() const { return backing_.get(); }
  /// Undefined if the vector has a backing.
  const at::Tensor& tensor() const { return tensor_; }
  bool is_on_disk() const { return backing_ && backing_->is_on_disk(); }
  /// Whether the value is a tensor with no dimensions, as an optimizer's count of steps is.
  bool is_scalar() const { return tensor_.defined() && tensor_.dim() == 0; }

  /// The elements in `part`, which the result shares with this vector.
  LocalVector operator[](Range part) const;
  /// Returns the tensor itself, or else all the values in new host memory.
  at::Tensor load() const;
  /// Overwrites the values. `values` may have any dtype and device, or be these very values.
  void copy_from(const LocalVector& values) const;
  /// Calls `visit` for consecutive pieces. A tensor is one piece, and other pieces are on the host.
  void for_each_piece(Direction direction, const Visit& visit) const;
  void zero() const;

  // For a vector with a backing, these two transfer all of its values.
  Transfer start_read(const at::Tensor& out) const { return backing_->read(out, range_.begin); }
  Transfer start_write(const at::Tensor& values) const {
    return backing_->write(values, range_.begin);
  }

 private:
  at::Tensor tensor_;
  std::shared_ptr<Backing> backing_;
  Range range_;  // The backing's elements that this vector shows.
  at::ScalarType dtype_ = at::kFloat;
};

using NamedVectors = std::vector<std::pair<std::string, LocalVector>>;

}  // namespace zeroshard
