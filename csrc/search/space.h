// Distances and their order. The CPU and the GPU round every step here alike.
#pragma once

#include "search/search.h"

namespace jaxknn {

template <class Real>
inline constexpr Real kInfinity = static_cast<Real>(INFINITY);

inline constexpr uint32_t kNoSegment = ~0u;  // that of an invalid point, which sorts last
inline constexpr uint32_t kNoIndex = ~0u;

// Finite, so that a product with it is never NaN, and its square is finite too.
inline constexpr float kEmptyDistance = 0x1p60f;

// Turns a float's bits into an int of the same order, and back.
JAXKNN_PORTABLE int ordered(int bits) { return bits ^ (bits >> 31 & INT32_MAX); }

template <class Real>
struct alignas(2 * sizeof(Real)) Candidate {
  Real squared = kInfinity<Real>;
  uint32_t index = kNoIndex;

  // For a number that may be negative, as minus an inner product is. Only `value` gives it back.
  JAXKNN_PORTABLE static Candidate of(Real value, uint32_t index) {
    return {in_bit_order(value + 0), index};
  }
  JAXKNN_PORTABLE Real value() const { return in_bit_order(squared); }

  // Nothing comes before it.
  JAXKNN_PORTABLE static Candidate least() { return of(-kInfinity<Real>, 0); }

  JAXKNN_PORTABLE bool operator<(const Candidate& other) const {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Real) == 4) return packed() < other.packed();
#endif
    return (squared < other.squared) | ((squared == other.squared) & (index < other.index));
  }

 private:
  JAXKNN_PORTABLE static Real in_bit_order(Real x) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Real) == 4) return bit_cast<float>(ordered(bit_cast<int>(x)));
#endif
    return x;
  }

  // As signed integers, the bits of distances and of -1 are in the order of their values.
  JAXKNN_PORTABLE int64_t packed() const {
    return uint64_t{bit_cast<uint32_t>(squared)} << 32 | index;
  }
};

// For sampling. A point that is taken or invalid has a negative distance.
template <class Real>
struct alignas(16) Farthest {
  Real squared = -1;
  uint32_t index = kNoIndex;
  int position = 0;  // in its Cloud

  JAXKNN_PORTABLE bool beats(const Farthest& other) const {
    return (squared > other.squared) | ((squared == other.squared) & (index < other.index));
  }
};

// The shorter of a way along an axis and the way round it. `period` may be infinite.
template <class Real>
JAXKNN_PORTABLE Real shorter_way(Real direct, Real round) {
#ifdef __CUDA_ARCH__
  return fmin(direct, round);
#else
  return round < direct ? round : direct;
#endif
}

// One instruction on either side. Neither argument is NaN.
template <class Real>
JAXKNN_PORTABLE Real greatest(Real a, Real b) {
#ifdef __CUDA_ARCH__
  return fmax(a, b);
#else
  return larger(a, b);
#endif
}

template <class Real>
JAXKNN_PORTABLE Real add_square(Real sum, Real side) {
  return std::fma(side, side, sum);
}

// The way along one axis, up to its sign. In a periodic space, both ends lie in [0, period].
template <bool kPeriodic, class Real>
JAXKNN_PORTABLE Real side_between(Real a, Real b, Real period) {
  if (!kPeriodic) return a - b;
  const Real direct = std::fabs(a - b);
  return shorter_way(direct, period - direct);
}

// How brute force sums what it ranks by.
enum class Ruler { kOpen, kPeriodic, kDot };

template <Ruler kRuler, class Real>
JAXKNN_PORTABLE Real add_axis(Real sum, Real a, Real b, Real period) {
  if (kRuler == Ruler::kDot) return std::fma(-a, b, sum);
  return add_square(sum, side_between<kRuler == Ruler::kPeriodic>(a, b, period));
}

// Where squared distances can be trusted.
template <class Real>
struct SquareRange {
  static constexpr bool kDouble = sizeof(Real) == 8;
  // A shorter distance has a subnormal square.
  static constexpr Real kShortest = kDouble ? 0x1p-510 : 0x1p-62;
  // Two numbers that differ by less than kShortest are both smaller than this.
  static constexpr Real kTiny = kDouble ? 0x1p-455 : 0x1p-36;
  // With coordinates up to this, not even 2^22 axes overflow.
  static constexpr Real kHuge = kDouble ? 0x1p499 : 0x1p51;
  // Brings any length beyond the last two between them.
  static constexpr Real kShift = kDouble ? 0x1p600 : 0x1p90;
};

// What a vector with the components `side(axis)` is ranked by. That is its squared length, or if
// kRescaled the length itself, summed at a scale where no square overflows or underflows.
template <bool kRescaled, int kAxes = 0, class Side>
JAXKNN_PORTABLE auto measure(Side side, int axes = kAxes) {
  using Real = decltype(side(0));
  using Range = SquareRange<Real>;
  Real factor = 1, sum = 0;
  if constexpr (kRescaled) {
    Real largest = 0;
    JAXKNN_UNROLL
    for (int a = 0; a < (kAxes ? kAxes : axes); ++a) largest = larger(largest, std::fabs(side(a)));
    if (largest < Range::kTiny) factor = Range::kShift;
    if (largest > Range::kHuge) factor = 1 / Range::kShift;
  }
  JAXKNN_UNROLL
  for (int a = 0; a < (kAxes ? kAxes : axes); ++a) sum = add_square(sum, side(a) * factor);
  return kRescaled ? std::sqrt(sum) / factor : sum;
}

// The space of one batch entry.
template <class Real>
struct Space {
  const Real* box = nullptr;
  int dim = 0;
  bool cosine = false, dot = false;

  Space() = default;
  JAXKNN_PORTABLE Space(const Search& s, int entry)
      : box(s.box ? s.box.at<const Real>(s.batch, entry) : nullptr),
        dim(s.dim),
        cosine(s.cosine),
        dot(s.dot) {}

  // Calls `body` with a constant whose `value` is the Ruler.
  template <class Body>
  JAXKNN_PORTABLE void with_ruler(Body body) const {
    if (dot) return body(std::integral_constant<Ruler, Ruler::kDot>{});
    if (box) return body(std::integral_constant<Ruler, Ruler::kPeriodic>{});
    body(std::integral_constant<Ruler, Ruler::kOpen>{});
  }

  JAXKNN_PORTABLE Real period(int axis) const {
    return box && axis < dim ? box[axis] : kInfinity<Real>;
  }

  // Half the squared distance between unit vectors is one minus their cosine.
  JAXKNN_PORTABLE Real distance(const Candidate<Real>& found) const {
    return dot ? found.value() : cosine ? found.squared / 2 : std::sqrt(found.squared);
  }

  // Gives `write(axis, coordinate)` a point as the kernels hold it: wrapped into the box, or of
  // unit length, or zeros if it is invalid. Returns its segment.
  template <class Write>
  JAXKNN_PORTABLE uint32_t prepare(const Search& s, bool is_query, int entry, int index,
                                   Write write) const {
    const Operand &points = is_query ? s.queries : s.points,
                  &ids = is_query ? s.query_segment_ids : s.segment_ids;
    const Real* const point = points.at<const Real>(s.batch, entry) + int64_t{index} * dim;
    const int segment = ids ? ids.at<const int>(s.batch, entry)[index] : 0;
    bool valid = segment >= 0;
    Real largest = 0, squared = 0;
    for (int axis = 0; axis < dim; ++axis) {
      valid &= std::fabs(point[axis]) < kInfinity<Real> && period(axis) > 0;
      largest = larger(largest, std::fabs(point[axis]));
    }
    valid &= !cosine || largest > 0;
    for (int axis = 0; cosine && valid && axis < dim; ++axis)
      squared = add_square(squared, point[axis] / largest);
    const Real length = std::sqrt(squared);
    for (int axis = 0; axis < dim; ++axis) {
      Real x = valid ? point[axis] : 0;
      if (valid && cosine) x = x / largest / length;
      if (valid && period(axis) < kInfinity<Real>) {
        x = std::fmod(x, period(axis));
        if (x < 0) x += period(axis);
      }
      write(axis, x == 0 ? 0 : x);
    }
    return valid ? segment : kNoSegment;
  }
};

// The largest squared distance whose rounded root is within an entry's radius; negative if none is.
template <class Real>
JAXKNN_PORTABLE Real squared_limit(const Search& s, int entry) {
  if (!s.radius) return kInfinity<Real>;
  using Bits = std::conditional_t<sizeof(Real) == 8, uint64_t, uint32_t>;
  const Real radius = *s.radius.at<const Real>(s.batch, entry);
  if (!(radius >= 0)) return -1;
  Bits bits = bit_cast<Bits>(radius * radius);
  while (std::sqrt(bit_cast<Real>(bits)) > radius) --bits;
  while (bit_cast<Real>(bits) < kInfinity<Real> && std::sqrt(bit_cast<Real>(bits + 1)) <= radius)
    ++bits;
  return bit_cast<Real>(bits);
}

}  // namespace jaxknn
