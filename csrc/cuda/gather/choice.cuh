// Chooses the layout for a problem's rows.
#pragma once

#include "common/problem.h"
#include "cuda/gather/layout.cuh"

namespace jaxknn::gpu {

// Calls `body` with a value of the layout. `any_length` asks for one that takes rows of any length.
template <class T, class Body>
void with_layout(const Problem& p, bool any_length, Body body) {
  if constexpr (sizeof(T) <= 4) {
    const int chunks = larger(p.dim, p.value_dim) * sizeof(T) / 16;
    if (rows_are_aligned(p)) {
      if (chunks > 16 || any_length) return body(Layout<T, true, 2, 16, 32, 2, true>{});
      if (chunks <= 2) return body(Layout<T, true, 1, 2, 2, 2>{});
      if (chunks <= 4) return body(Layout<T, true, 1, 4, 4, 4>{});
      if (chunks <= 8) return body(Layout<T, true, 1, 8, 8, 4>{});
      return body(Layout<T, true, 2, 8, 8, (sizeof(T) == 4 ? 4 : 2)>{});
    }
  }
  body(Layout<T, false, 4, 2, 32, 2, true>{});
}

}  // namespace jaxknn::gpu
