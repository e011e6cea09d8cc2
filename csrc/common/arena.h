// Hands out parts of a call's workspace.
#pragma once

#include <stdexcept>

#include "common/operand.h"

namespace jaxknn {

// What a copy hands out is free again in the original.
class Arena {
 public:
  // `peak`, if given, follows the most bytes in use.
  explicit Arena(const Workspace& workspace, int64_t* peak = nullptr)
      : all_(workspace), peak_(peak) {}

  Workspace bytes(int64_t count) {
    const int64_t first = used_;
    used_ += ceil_div<int64_t>(count, 256) * 256;
    if (used_ > all_.bytes) throw std::invalid_argument("the workspace is too small");
    if (peak_) *peak_ = larger(*peak_, used_);
    return {all_.data + first, count};
  }

  // For memory that only makes a call faster. An export with symbolic shapes has none to spare.
  Workspace bytes_if_free(int64_t count) {
    return ceil_div<int64_t>(count, 256) * 256 <= all_.bytes - used_ ? bytes(count) : Workspace{};
  }

  template <class T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(bytes(count * sizeof(T)).data);
  }

  // An array for each batch entry.
  Operand array(const Batch& batch, int64_t tokens, int token_bytes) {
    return {bytes(batch.size * tokens * token_bytes).data, tokens * token_bytes, token_bytes};
  }
  Operand array_if_free(const Batch& batch, int64_t tokens, int token_bytes) {
    const int64_t each = tokens * token_bytes;
    return {bytes_if_free(batch.size * each).data, each, token_bytes};
  }

 private:
  Workspace all_;
  int64_t used_ = 0;
  int64_t* peak_;
};

}  // namespace jaxknn
