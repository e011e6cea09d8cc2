// Prepared points in the workspace, a leaf's worth of each axis together, for a warp or a vector to
// read at once.
#pragma once

#include "common/arena.h"
#include "search/morton.h"

namespace jaxknn {

// The points of a leaf, and the children of a node.
inline constexpr int kFanBits = 5, kFan = 1 << kFanBits;

// Where a query belongs among the sorted points.
struct alignas(16) Home {
  int begin, end;  // its segment's positions
  int leaf;        // the one that it lies in, or would

  // How many of its segment's points an item of a level covers. Points are level -1.
  JAXKNN_PORTABLE int share_of(int level, int item) const {
    const int size = 1 << kFanBits * (level + 1), first = item * size;
    return larger(smaller(first + size, end) - larger(first, begin), 0);
  }

  JAXKNN_PORTABLE bool overlaps(int level, int item) const {
    const int bits = kFanBits * (level + 1);
    return (begin >> bits <= item) & (item <= (end - 1) >> bits);
  }
};

template <class Real>
struct Cloud {
  int count = 0;
  int pitch = 0;  // the count, padded with invalid points to whole leaves
  int axes = 0;
  Real* coordinates = nullptr;   // [clouds, pitch / kFan, axes, kFan]
  uint32_t* segments = nullptr;  // [clouds, pitch]
  uint32_t* indices = nullptr;   // the same, if the points are sorted

  Cloud() = default;
  Cloud(Arena& arena, int clouds, int count, int axes, bool sorted)
      : count(count), pitch(ceil_div(count, kFan) * kFan), axes(axes) {
    coordinates = arena.take<Real>(int64_t{clouds} * axes * pitch);
    segments = arena.take<uint32_t>(int64_t{clouds} * pitch);
    if (sorted) indices = arena.take<uint32_t>(int64_t{clouds} * pitch);
  }

  // One of the batch's clouds.
  JAXKNN_PORTABLE Cloud operator[](int cloud) const {
    Cloud one = *this;
    const int64_t before = int64_t{cloud} * pitch;
    one.coordinates += before * axes, one.segments += before;
    if (indices) one.indices += before;
    return one;
  }

  // Its coordinates lie kFan apart. kAxes is `axes`, where that is a constant.
  template <int kAxes = 0>
  JAXKNN_PORTABLE Real* point(uint32_t position) const {
    return coordinates + int64_t{position / kFan} * ((kAxes ? kAxes : axes) * kFan) +
           position % kFan;
  }
  JAXKNN_PORTABLE uint32_t index(int position) const {
    return indices ? indices[position] : position;
  }

  // Each of these two fills one position of one cloud, padding included.
  JAXKNN_PORTABLE void copy(const Search& s, bool of_queries, int entry, int position,
                            int index) const {
    for (int a = position < count ? s.dim : 0; a < axes; ++a) point(position)[a * kFan] = 0;
    segments[position] = kNoSegment;
    if (indices) indices[position] = index;
    if (position >= count) return;
    segments[position] = Space<Real>(s, entry).prepare(
        s, of_queries, entry, index, [&](int a, Real x) { point(position)[a * kFan] = x; });
  }

  template <int kDim>
  JAXKNN_PORTABLE void spread(const Record<Real, kDim>* sorted, int position) const {
    const auto record =
        position < count ? sorted[position] : Record<Real, kDim>{{}, 0, kNoSegment, -1};
    JAXKNN_UNROLL
    for (int a = 0; a < kDim; ++a) point(position)[a * kFan] = record.coordinates[a];
    segments[position] = record.segment, indices[position] = record.index;
  }

  template <bool kRescaled>
  JAXKNN_PORTABLE Real squared_between(int first, int second) const {
    const Real *from = point(first), *to = point(second);
    return measure<kRescaled>([&](int a) { return from[a * kFan] - to[a * kFan]; }, axes);
  }

  // For sorted points: the first position whose segment is not below `segment`.
  JAXKNN_PORTABLE int first_from(uint32_t segment) const {
    // Most clouds are one segment.
    if (count == 0 || segments[0] >= segment) return 0;
    if (segments[count - 1] < segment) return count;
    return first_where(0, count, [&](int at) { return segments[at] >= segment; });
  }

  // The positions among which the points of some segments lie, up to some index.
  JAXKNN_PORTABLE Home positions_of(uint32_t first, uint32_t last,
                                    int last_index = INT32_MAX) const {
    if (!indices) return {0, clamp(last_index, -1, count - 1) + 1, 0};
    return {first_from(first), first_from(smaller(last, kNoSegment - 1) + 1), 0};
  }
};

// Calls `body` with a value of the coordinates' type and a constant: the axes of a tree's points.
// Only the order of points is asked for in more, and goes by their first eight.
template <class Body>
void with_point_type(const Search& s, Body body) {
  const auto with_real = [&](auto real) {
    if (s.dim <= 3) return body(real, std::integral_constant<int, 3>());
    body(real, std::integral_constant<int, 8>());
  };
  if (s.dtype == DType::kFloat64) return with_real(double{});
  with_real(float{});
}

}  // namespace jaxknn
