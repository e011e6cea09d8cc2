// The farthest of the points that a warp's lanes hold.
#pragma once

#include "cuda/search/selection.cuh"

namespace jaxknn::gpu {

// As signed integers, the bits of distances and of -1 are in the order of their values.
JAXKNN_DEVICE float warp_greatest(float own) {
  return bit_cast<float>(warp_max(bit_cast<int>(own)));
}

JAXKNN_DEVICE double warp_greatest(double own) {
  const uint64_t bits = bit_cast<uint64_t>(own);
  const uint32_t high = warp_max(static_cast<int>(bits >> 32));
  const uint32_t low = ~warp_min(high == bits >> 32 ? ~static_cast<uint32_t>(bits) : ~0u);
  return bit_cast<double>(uint64_t{high} << 32 | low);
}

// Unless kSorted, a point's position is its index.
template <bool kSorted = true, class Real>
JAXKNN_DEVICE Farthest<Real> warp_farthest(const Farthest<Real>& own) {
  const Real squared = warp_greatest(own.squared);
  const uint32_t index = warp_min(own.squared == squared ? own.index : kNoIndex);
  if (!kSorted) return {squared, index, larger<int>(index, 0)};
  return {squared, index, warp_max(own.index == index ? own.position : 0)};
}

}  // namespace jaxknn::gpu
