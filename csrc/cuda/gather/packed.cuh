// Sums over rows of 16-bit numbers that never unpack them: the tensor cores add in float32.
//
// A quad's four lanes are one row of a matrix, and two links share each instruction.
#pragma once

#include "cuda/device/grid.h"
#include "cuda/gather/links.cuh"

namespace jaxknn::gpu {

template <class L>
inline constexpr bool kStaysPacked =
    sizeof(typename L::Element) == 2 && L::kPacked && L::kMinLanes >= 4;

// A row in head-dim splits takes the general way.
template <class L>
JAXKNN_DEVICE bool is_whole(const Lanes& lanes) {
  return !L::kDimSplits || lanes.dim_splits == 1;
}

// Each lane gets the sum for its own link. `quad_sums(first, sums)` fills in those of two links.
template <class L, class QuadSums>
JAXKNN_DEVICE float own_sum(const Lanes& lanes, QuadSums quad_sums) {
  float own = 0;
#pragma unroll
  for (int first = 0; first < L::kInFlight; first += 2) {
    float sums[2];
    quad_sums(first, sums);
    if (own_link<L>() >= first) own = threadIdx.x % 2 ? sums[1] : sums[0];
  }
  return sum_over_lanes<L, 4>(own, lanes);
}

// Of the products of every quad's rows with every quad's, those on the diagonal count.
template <class L>
JAXKNN_DEVICE float packed_dot(const Fragment<L>& own, const Fragment<L> (&others)[L::kInFlight],
                               const Lanes& lanes) {
  return own_sum<L>(lanes, [&](int first, float (&sums)[2]) {
    const Fragment<L>&a = others[first], &b = others[first + 1];
    float c[4] = {};
#pragma unroll
    for (int i = 0; i < L::kSize / 2; i += 2) {
      mma(typename L::Element{}, c, {a.word(i), b.word(i), a.word(i + 1), b.word(i + 1)},
          own.word(i), own.word(i + 1));
    }
    const int quad = threadIdx.x % kWarpSize / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      sums[i] = shuffle(quad % 2 ? c[2 * i + 1] : c[2 * i], 4 * quad + quad / 2);
  });
}

}  // namespace jaxknn::gpu
