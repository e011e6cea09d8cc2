// Reads a Call's buffers as operands, checking each one's dtype and shape.
#pragma once

#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/operand.h"
#include "ffi/call.h"

namespace jaxknn {

inline void require(bool condition, const std::string& subject, const char* fault) {
  if (!condition) throw std::invalid_argument(subject + " " + fault);
}

inline int to_int(int64_t count, const std::string& subject) {
  require(count <= std::numeric_limits<int>::max(), subject, "is too large for 32-bit indices");
  return static_cast<int>(count);
}

class Reader {
 public:
  using Shape = std::vector<int64_t>;
  enum Sharing { kMayShare, kWhole };

  explicit Reader(const Call& call) : call_(call), rank_(call.batch_rank), extents_(rank_, 1) {
    for (const auto& [name, buffer] : call.buffers) {
      if (name == "workspace") continue;
      require(buffer.shape.size() >= rank_, name, "lacks batch axes");
      for (size_t axis = 0; axis < rank_; ++axis) {
        if (buffer.shape[axis] != 1) extents_[axis] = buffer.shape[axis];
      }
    }
    for (int64_t extent : extents_) {
      if (extent == 0) batch_.size = 0;
    }
    for (size_t axis = rank_; axis-- > 0 && batch_.size > 0;) {
      if (extents_[axis] == 1) continue;
      batch_.size = to_int(batch_.size * extents_[axis], "the batch");
      batch_.extents[batch_.rank++] = Divisor(static_cast<int>(extents_[axis]));
    }
  }

  const Batch& batch() const { return batch_; }
  bool has(const std::string& name) const { return call_.buffers.count(name) != 0; }

  const Buffer& buffer(const std::string& name) const {
    require(has(name), name, "is missing");
    return call_.buffers.at(name);
  }

  // Whether the whole batch has one such array, or none.
  bool is_shared(const std::string& name) const {
    return !has(name) ||
           Shape(buffer(name).shape.begin(), buffer(name).shape.begin() + rank_) == Shape(rank_, 1);
  }

  // The axes after the batch.
  Shape core_shape(const std::string& name) const {
    return {buffer(name).shape.begin() + rank_, buffer(name).shape.end()};
  }

  // The length of an axis, counted from the first one after the batch.
  int extent(const std::string& name, size_t axis) const {
    const Shape& shape = buffer(name).shape;
    require(rank_ + axis < shape.size(), name, "has too few axes");
    return to_int(shape[rank_ + axis], name);
  }

  Operand operand(const std::string& name, DType dtype, const Shape& core, Sharing sharing) const {
    const Buffer& found = buffer(name);
    require(found.dtype == dtype, name, "has the wrong dtype");
    require(core_shape(name) == core, name, "has the wrong shape");
    Operand result;
    result.entry_bytes = size_of(dtype);
    for (int64_t extent : core) result.entry_bytes *= extent;
    if (!core.empty() && core[0] > 0)
      result.token_bytes = static_cast<int>(result.entry_bytes / core[0]);
    if (result.entry_bytes == 0 || batch_.size == 0) return result;
    result.data = static_cast<char*>(found.data);
    int bit = 0;
    for (size_t axis = rank_; axis-- > 0;) {
      if (extents_[axis] == 1) continue;
      if (found.shape[axis] != extents_[axis]) {
        require(sharing == kMayShare && found.shape[axis] == 1, name, "has the wrong batch shape");
        result.shared_axes |= 1u << bit;
      }
      ++bit;
    }
    // Shared by the whole batch is the usual case, and needs no division.
    if (bit > 0 && result.shared_axes + 1 == 1u << bit) result.shared_axes = result.entry_bytes = 0;
    return result;
  }

  Operand optional(const std::string& name, DType dtype, const Shape& core, Sharing sharing) const {
    return has(name) ? operand(name, dtype, core, sharing) : Operand{};
  }

  // An array of [queries, slots, heads]. One that may be shared may also have length 1 on those.
  PairOperand pairs(const std::string& name, DType dtype, Shape core, Sharing sharing) const {
    for (size_t axis = 0; axis < core.size(); ++axis) {
      if (sharing == kMayShare && extent(name, axis) == 1) core[axis] = 1;
    }
    PairOperand result{operand(name, dtype, core, sharing)};
    result.query_stride = core[0] == 1 ? 0 : core[1] * core[2];
    result.slot_stride = core[1] == 1 ? 0 : static_cast<int>(core[2]);
    result.head_stride = core[2] == 1 ? 0 : 1;
    result.narrow = size_of(dtype) == 2;
    return result;
  }

  Workspace workspace() const {
    if (!has("workspace")) return {};
    const Buffer& found = buffer("workspace");
    Workspace result{static_cast<char*>(found.data), size_of(found.dtype)};
    for (int64_t extent : found.shape) result.bytes *= extent;
    return result;
  }

 private:
  const Call& call_;
  size_t rank_;
  Shape extents_;
  Batch batch_;
};

}  // namespace jaxknn
