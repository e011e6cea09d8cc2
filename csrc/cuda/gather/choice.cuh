// Chooses the layout for a problem's rows.
#pragma once

#include "cuda/choice.h"
#include "cuda/gather/layout.cuh"

namespace jaxknn::gpu {

// Which of them a kernel is built for.
enum class Layouts { kAnyLength, kForSteps, kForLists, kForMatches };

// Calls `body` with a value of the layout.
template <class T, Layouts kBuilt, class Body>
void with_layout(const Problem& p, Body body) {
  constexpr bool kAnyLength = kBuilt == Layouts::kAnyLength;
  const int bytes = larger(p.dim, p.value_dim) * sizeof(T);
  if constexpr (sizeof(T) <= 4) {
    if (p.alignment == 16) {
      if constexpr (!kAnyLength) {
        if (bytes <= 32) return body(Layout<T, 16, 1, 2, 2, 2>{});
        if (bytes <= 64) return body(Layout<T, 16, 1, 4, 4, 4>{});
        if constexpr (kBuilt != Layouts::kForSteps) {
          // With smaller chunks, a quad fits a row that would leave much of two quads idle.
          constexpr int kQuads = kBuilt == Layouts::kForMatches && sizeof(T) == 4 ? 2 : 1;
          if (bytes <= 96) return body(Layout<T, 8, 3, 4, 4, 4>{});
          if ((128 < bytes && bytes <= 160) || (256 < bytes && bytes <= 160 * kQuads))
            return body(Layout<T, 8, 5, 4, 4 * kQuads, 4>{});
        }
        if (bytes <= 128) return body(Layout<T, 16, 1, 8, 8, 4>{});
        // A third chunk halves the lanes, where two would leave a quarter or more of them idle.
        if (bytes <= 192 || (256 < bytes && bytes <= 384) || (512 < bytes && bytes <= 768))
          return body(Layout<T, 16, 3, 4, 16, 2>{});
        if constexpr (sizeof(T) == 4) {
          if (bytes <= 256) return body(Layout<T, 16, 2, 8, 8, 4>{});
        }
        if (bytes <= 1024) return body(Layout<T, 16, 2, (sizeof(T) == 4 ? 16 : 8), 32, 2>{});
      }
      return body(Layout<T, 16, 2, 32, 32, 2, true>{});
    }
  }
  if constexpr (sizeof(T) == 2 && !kAnyLength) {
    if (has_8_byte_chunks(p)) return body(Layout<T, 8, 2, 4, 4, 4>{});
  }
  body(Layout<T, sizeof(T), 4, 2, 32, 2, true>{});
}

template <class T>
using GeneralLayout = Layout<T, 16, 1, 4, 32, 4, true>;

// The same for the rarer kernels, which have just two builds.
template <class T, class Body>
void with_general_layout(const Problem& p, Body body) {
  if constexpr (sizeof(T) <= 4) {
    if (p.alignment == 16) return body(GeneralLayout<T>{});
  }
  body(Layout<T, sizeof(T), 4, 2, 32, 2, true>{});
}

// The same for fused attention with pair terms. The common ones have builds for whole rows.
template <class T, class Body>
void with_terms_layout(const Problem& p, Body body) {
  if constexpr (sizeof(T) <= 4) {
    using Whole = Layout<T, 16, 1, 4, 32, 4>;
    using Any = WithTerms<GeneralLayout<T>, TermKind::kAny>;
    if (p.alignment == 16 && larger(p.dim, p.value_dim) <= Whole::kMaxLanes * Whole::kSize) {
      if (p.has_columns()) return body(WithTerms<Layout<T, 16, 2, 4, 16, 4>, TermKind::kColumns>{});
      if (!p.vector) return body(WithTerms<Whole, TermKind::kRows, Any>{});
      if (!p.pair_key && !p.pair_value) return body(WithTerms<Whole, TermKind::kAdditive, Any>{});
    }
  }
  if (p.has_columns())
    throw std::invalid_argument("a Projected needs rows of a multiple of 16 bytes");
  with_general_layout<T>(p,
                         [&](auto layout) { body(WithTerms<decltype(layout), TermKind::kAny>{}); });
}

}  // namespace jaxknn::gpu
