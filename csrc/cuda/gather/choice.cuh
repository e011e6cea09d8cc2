// Chooses the layout for a problem's rows.
#pragma once

#include "common/problem.h"
#include "cuda/gather/layout.cuh"

namespace jaxknn::gpu {

// Calls `body` with a value of the layout. kAnyLength builds only those for rows of any length.
template <class T, bool kAnyLength = false, class Body>
void with_layout(const Problem& p, Body body) {
  if constexpr (sizeof(T) <= 4) {
    if (rows_are_aligned(p)) {
      if constexpr (!kAnyLength) {
        const int bytes = larger(p.dim, p.value_dim) * sizeof(T);
        if (bytes <= 32) return body(Layout<T, true, 1, 2, 2, 2>{});
        if (bytes <= 64) return body(Layout<T, true, 1, 4, 4, 4>{});
        if (bytes <= 128) return body(Layout<T, true, 1, 8, 8, 4>{});
        if (bytes <= 256) return body(Layout<T, true, 2, 8, 8, (sizeof(T) == 4 ? 4 : 2)>{});
        if (bytes <= 1024) return body(Layout<T, true, 2, 16, 32, 2>{});
      }
      return body(Layout<T, true, 2, 32, 32, 2, true>{});
    }
  }
  body(Layout<T, false, 4, 2, 32, 2, true>{});
}

}  // namespace jaxknn::gpu
