// Dot products between a token's own row and the rows that it gathered.
#pragma once

#include "cuda/device/grid.h"
#include "cuda/gather/layout.cuh"

namespace jaxknn::gpu {

template <class L>
__device__ __forceinline__ typename L::Real lane_dot(const Fragment<L>& a, const Fragment<L>& b) {
  typename L::Real sum = 0;
#pragma unroll
  for (int i = 0; i < L::kSize; ++i) sum += a[i] * b[i];
  return sum;
}

// The dot product over each four adjacent lanes, with no unpacking. Quad g's `other` is row g of one
// matrix and its `own` is column g of another, so its result is element (g, g) of their product.
// The other elements are unused, and no quad's NaN reaches another's result.
template <class L>
__device__ __forceinline__ float quad_dot(const Fragment<L>& own, const Fragment<L>& other) {
  const int quad = threadIdx.x % kWarpSize / 4;
  // Rows 0 to 7 hold a chunk's even words, and rows 8 to 15 its odd ones.
  float even[4] = {}, odd[4] = {};
#pragma unroll
  for (int c = 0; c < L::kChunks; ++c) {
    const uint32_t* word = own.chunk[c].word;
    mma(typename L::Element{}, even, other.chunk[c].word, copy(word[0]), copy(word[2]));
    mma(typename L::Element{}, odd, other.chunk[c].word, copy(word[1]), copy(word[3]));
  }
  return shuffle(quad % 2 ? even[1] + odd[3] : even[0] + odd[2], 4 * quad + quad / 2);
}

// Every lane of the group gets every result. The bits do not depend on which of two rows is the
// own one, so the backward passes recompute exactly the forward pass's logits.
template <class L, int kCount>
__device__ __forceinline__ void dots(const OwnRow<L>& own, const Loaded<L, kCount>& others,
                                     const Lanes& lanes, typename L::Real (&result)[kCount]) {
#ifdef NO_MMA
  constexpr bool kTensorCores = false;
#else
  constexpr bool kTensorCores =
      L::kPacked && sizeof(typename L::Element) == 2 && L::kMinLanes >= 4 && !L::kSlabs;
#endif
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kTensorCores) {
      result[i] = quad_dot(own.fragment[0], others.fragment[i]);
    } else {
      result[i] = L::kSlabs && lanes.slabs > 1 ? 0 : lane_dot(own.fragment[0], others.fragment[i]);
    }
  }
  if (L::kSlabs && lanes.slabs > 1) {
    for (int slab = 0; slab < lanes.slabs; ++slab) {
      const int shift = (slab - lanes.slab) * lanes.count * L::kSize;
      const Fragment<L> part = own.rows.load(own.token[0], shift);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        result[i] += lane_dot(part, others.rows.load(others.token[i], shift));
      }
    }
  }
#pragma unroll
  for (int summed = kTensorCores ? 4 : 1; summed < kWarpSize; summed *= 2) {
    if (summed >= L::kMinLanes && summed >= lanes.count) break;
#pragma unroll
    for (int i = 0; i < kCount; ++i) result[i] += shuffle_xor(result[i], summed);
  }
}

}  // namespace jaxknn::gpu
