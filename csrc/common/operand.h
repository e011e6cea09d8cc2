// Arrays with leading batch axes, any of which an array may share among the batch's entries.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace jaxknn {

// The batch axes longer than 1, innermost first. A batch has under 2^31 entries, so they fit.
struct Batch {
  int size = 1;
  int rank = 0;
  Divisor extents[30];
};

struct Operand {
  char* data = nullptr;     // null when the array is absent or has no elements
  int64_t entry_bytes = 0;  // from one batch entry to the next
  int token_bytes = 0;  // from one token to the next, in an array of features or of rows' numbers
  uint32_t shared_axes = 0;  // bit i is set where the array has length 1 on Batch::extents[i]

  JAXKNN_PORTABLE explicit operator bool() const { return data != nullptr; }

  // The part of an array that the batch entry `entry` reads.
  template <class T, bool kPlain = false>
  JAXKNN_PORTABLE T* at(const Batch& batch, int entry) const {
    return at<T>(kPlain || shared_axes == 0 ? entry : own_entry(batch, entry));
  }

  // The same for an array that is never shared: a result, or a result's cotangent.
  template <class T>
  JAXKNN_PORTABLE T* at(int entry) const {
    return reinterpret_cast<T*>(data + static_cast<uint32_t>(entry) * entry_bytes);
  }

  // Which of the entries in memory that is.
  JAXKNN_PORTABLE int stored_entry(const Batch& batch, int entry) const {
    return entry_bytes == 0 ? 0 : shared_axes == 0 ? entry : own_entry(batch, entry);
  }

 private:
  JAXKNN_PORTABLE int own_entry(const Batch& batch, int entry) const {
    int own = 0, stride = 1;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0; axis < batch.rank; ++axis) {
      const Divisor extent = batch.extents[axis];
      const int outer = extent.quotient(entry);
      if (!(shared_axes >> axis & 1)) {
        own += (entry - outer * extent.value()) * stride;
        stride *= extent.value();
      }
      entry = outer;
    }
    return own;
  }
};

// Scratch memory that XLA lends to one call.
struct Workspace {
  char* data = nullptr;
  int64_t bytes = 0;
};

// One number for each (query, slot, head). An axis of length 1 has stride 0.
struct PairOperand : Operand {
  int64_t query_stride = 0;
  int slot_stride = 0;
  int head_stride = 0;
  bool narrow = false;  // stored like 16-bit features, not as float32

  JAXKNN_PORTABLE int64_t offset(int query, int slot, int head) const {
    return query * query_stride + int64_t{slot} * slot_stride + head * head_stride;
  }
};

}  // namespace jaxknn
