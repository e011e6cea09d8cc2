// The Morton order of floating-point coordinates themselves, as if they were written out in fixed
// point. It needs no bounding box, so no outlier or cluster can coarsen it.
#pragma once

#include "search/space.h"

namespace jaxknn {

// The place of the highest binary digit in which two finite numbers differ; -1 if they are equal.
template <class Real>
JAXKNN_PORTABLE int highest_difference(Real a, Real b) {
  using Bits = std::conditional_t<sizeof(Real) == 8, uint64_t, uint32_t>;
  constexpr int kBits = 8 * sizeof(Real), kMantissa = sizeof(Real) == 8 ? 52 : 23;
  const Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
#ifdef __CUDA_ARCH__
  const int top = sizeof(Real) == 8 ? 63 - __clzll(x ^ y) : 31 - __clz(x ^ y);
#else
  const int top = 63 - __builtin_clzll((x ^ y) | 1);
#endif
  const int exponent = static_cast<int>(larger<Bits>(x << 1, y << 1) >> (kMantissa + 1));
  const int place = larger(exponent, 1) + smaller(top, kMantissa);
  // Neighbors in a sort take these ways at random, so there is no branch.
  return top == kBits - 1 ? INT32_MAX : place | -(x == y);
}

// A point while it is being sorted. Axes past its own are 0.
template <class Real, int kDim>
struct alignas(8) Record {
  Real coordinates[kDim];
  int cloud;
  uint32_t segment;
  int index;

  // Brute force leaves the coordinates 0, which keeps a segment's points in their order.
  JAXKNN_PORTABLE static Record of(const Search& s, bool is_query, int cloud, int index) {
    Record record = {{}, cloud, 0, index};
    const int axes = s.method.family == Family::kBruteForce ? 0 : kDim;
    record.segment =
        Space<Real>(s, cloud).prepare(s, is_query, cloud, index, [&](int axis, Real x) {
          if (axis < axes) record.coordinates[axis] = x;
        });
    return record;
  }

  JAXKNN_PORTABLE bool operator<(const Record& other) const {
    int highest = -1;
    bool less = index < other.index;
    JAXKNN_UNROLL
    for (int axis = 0; axis < kDim; ++axis) {
      const int place = highest_difference(coordinates[axis], other.coordinates[axis]);
      const bool decides = place > highest;
      less = (decides & (coordinates[axis] < other.coordinates[axis])) | (!decides & less);
      highest = larger(highest, place);
    }
    return (group() < other.group()) | ((group() == other.group()) & less);
  }

  JAXKNN_PORTABLE uint64_t group() const { return static_cast<uint64_t>(cloud) << 32 | segment; }
};

}  // namespace jaxknn
