// Dot products between a token's own row and the rows that it gathered.
//
// The bits do not depend on which of two rows is the own one, nor on the link's place among those
// in flight, so the backward passes recompute exactly the forward pass's logits.
#pragma once

#include "cuda/device/grid.h"
#include "cuda/gather/links.cuh"

namespace jaxknn::gpu {

template <class L>
struct OwnRow {
  const Rows<L> rows;
  const int token;
  const Fragment<L> fragment;

  __device__ __forceinline__ OwnRow(const Rows<L>& rows, int token)
      : rows(rows), token(token), fragment(rows.load(token)) {}
};

template <class L>
__device__ __forceinline__ typename L::Real lane_dot(const Fragment<L>& a, const Fragment<L>& b) {
  typename L::Real sum = 0;
#pragma unroll
  for (int i = 0; i < L::kSize; ++i) sum = fma(a[i], b[i], sum);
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

// This lane's share of a dot product, or with tensor cores its quad's.
template <class L>
__device__ __forceinline__ typename L::Real partial_dot(const OwnRow<L>& own, const Rows<L>& rows,
                                                        int token, const Fragment<L>& other,
                                                        const Lanes& lanes) {
  if constexpr (L::kTensorCores) {
    return quad_dot(own.fragment, other);
  } else {
    if (!L::kSlabs || lanes.slabs == 1) return lane_dot(own.fragment, other);
    typename L::Real sum = 0;
    for (int slab = 0; slab < lanes.slabs; ++slab) {
      const int shift = (slab - lanes.slab) * lanes.count * L::kSize;
      sum += lane_dot(own.rows.load(own.token, shift), rows.load(token, shift));
    }
    return sum;
  }
}

// Completes a sum that already covers each kSummed adjacent lanes.
template <class L, int kSummed, class Real>
__device__ __forceinline__ Real sum_over_lanes(Real value, const Lanes& lanes) {
#pragma unroll
  for (int mask = kSummed; mask < L::kMaxLanes; mask *= 2) {
    if (mask >= L::kMinLanes && mask >= lanes.count) break;
    value += shuffle_xor(value, mask);
  }
  return value;
}

template <class L>
__device__ __forceinline__ typename L::Real dot(const OwnRow<L>& a, const OwnRow<L>& b,
                                                const Lanes& lanes) {
  const auto part = partial_dot(a, b.rows, b.token, b.fragment, lanes);
  return sum_over_lanes<L, L::kTensorCores ? 4 : 1>(part, lanes);
}

// Each lane gets the product for its own link.
template <class L>
__device__ __forceinline__ typename L::Real dot(const OwnRow<L>& own, const Gathered<L>& others,
                                                const Lanes& lanes) {
  typename L::Real part[L::kInFlight];
#pragma unroll
  for (int i = 0; i < L::kInFlight; ++i) {
    part[i] = partial_dot(own, others.rows, others.token[i], others.fragment[i], lanes);
  }
  // Each step halves the products that a lane holds, and doubles the lanes that each one covers.
#pragma unroll
  for (int mask = 1; mask < L::kInFlight; mask *= 2) {
    const bool upper = threadIdx.x & mask;
#pragma unroll
    for (int i = 0; i < L::kInFlight; i += 2 * mask) {
      const auto given = upper ? part[i] : part[i + mask];
      part[i] = upper ? part[i + mask] : part[i];
      if constexpr (!L::kTensorCores) part[i] += shuffle_xor(given, mask);
    }
  }
  return sum_over_lanes<L, L::kTensorCores ? 4 : L::kInFlight>(part[0], lanes);
}

}  // namespace jaxknn::gpu
