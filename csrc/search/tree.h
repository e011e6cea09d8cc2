// An implicit tree of boxes over sorted points. Node i of a level covers children 32i to 32i + 31
// of the level below, and level 0's children are points.
#pragma once

#include "search/cloud.h"

namespace jaxknn {

// If kRescaled, what it calls squared is the distance itself, as `measure` gives it.
template <class Real, int kDim, bool kPeriodic, bool kRescaled = false>
struct Query {
  Real at[kDim], period[kDim];

  JAXKNN_PORTABLE Query(const Cloud<Real>& cloud, int position, const Space<Real>& space = {}) {
    const Real* point = cloud.template point<kDim>(position);
    JAXKNN_UNROLL
    for (int a = 0; a < kDim; ++a) at[a] = point[a * kFan], period[a] = space.period(a);
  }

  template <int kApart = kFan>
  JAXKNN_PORTABLE Real squared_to(const Real* point) const {
    return measure<kRescaled, kDim>(
        [&](int a) { return side_between<kPeriodic>(at[a], point[a * kApart], period[a]); });
  }

  // A bound on the squared distances to a box's points: from below, or if kFar from above. Rounding
  // is monotonic, so it holds as computed.
  template <bool kFar = false, int kApart = kFan>
  JAXKNN_PORTABLE Real bound(const Real* box) const {
    return measure<kRescaled, kDim>([&](int a) {
      const Real below = box[a * kApart] - at[a], above = at[a] - box[(kDim + a) * kApart];
      const Real gap = greatest(greatest(below, above), Real{0}), span = greatest(-below, -above);
      const Real direct = kFar ? span : gap;
      return kPeriodic ? shorter_way(direct, period[a] - (kFar ? gap : span)) : direct;
    });
  }
};

template <class Real, int kDim>
struct Tree {
  static constexpr int kMaxLevels = 5;

  Cloud<Real> cloud;
  int levels = 0;                   // the last has one parent's worth of nodes
  int starts[kMaxLevels + 1] = {};  // each level is padded with empty nodes to whole parents
  int nodes = 0;
  Real* boxes = nullptr;       // [clouds, nodes / kFan, low or high, kDim, kFan]
  uint32_t* lowest = nullptr;  // [clouds, nodes]: the lowest index in each, which settles ties

  Tree(Arena& arena, int clouds, int count) : cloud(arena, clouds, count, kDim, true) {
    for (int below = count; levels < 2 || below > kFan; ++levels) {
      below = ceil_div(larger(below, 1), kFan);
      nodes = starts[levels + 1] = starts[levels] + ceil_div(below, kFan) * kFan;
    }
    boxes = arena.take<Real>(int64_t{clouds} * 2 * kDim * nodes);
    lowest = arena.take<uint32_t>(int64_t{clouds} * nodes);
  }

  JAXKNN_PORTABLE Tree operator[](int index) const {
    Tree one = *this;
    one.cloud = cloud[index];
    one.boxes += int64_t{index} * 2 * kDim * nodes, one.lowest += int64_t{index} * nodes;
    return one;
  }

  JAXKNN_PORTABLE int size(int level) const { return starts[level + 1] - starts[level]; }

  // Its numbers lie kFan apart.
  JAXKNN_PORTABLE Real* box(uint32_t node) const {
    return boxes + (node / kFan * (2 * kDim * kFan) + node % kFan);
  }

  struct Bounds {
    Real low[kDim], high[kDim];
    uint32_t lowest = kNoIndex;

    JAXKNN_PORTABLE Bounds() {
      for (int a = 0; a < kDim; ++a) low[a] = kInfinity<Real>, high[a] = -kInfinity<Real>;
    }

    JAXKNN_PORTABLE void join(const Bounds& other) {
      for (int a = 0; a < kDim; ++a)
        low[a] = smaller(low[a], other.low[a]), high[a] = larger(high[a], other.high[a]);
      lowest = smaller(lowest, other.lowest);
    }
  };

  // Those of an item of the level below `level`. It may be past that level's end.
  JAXKNN_PORTABLE Bounds child_bounds(int level, int child) const {
    Bounds found;
    const bool is_point = level == 0;
    const int node = is_point ? 0 : starts[level - 1] + child;
    if (is_point ? child >= cloud.pitch || cloud.segments[child] == kNoSegment
                 : node >= starts[level])
      return found;
    const Real* lows = is_point ? cloud.template point<kDim>(child) : box(node);
    const Real* highs = is_point ? lows : lows + kDim * kFan;
    for (int a = 0; a < kDim; ++a) found.low[a] = lows[a * kFan], found.high[a] = highs[a * kFan];
    found.lowest = is_point ? cloud.indices[child] : lowest[node];
    return found;
  }

  JAXKNN_PORTABLE void set_bounds(int level, int item, const Bounds& bounds) const {
    const int node = starts[level] + item;
    for (int a = 0; a < kDim; ++a)
      box(node)[a * kFan] = bounds.low[a], box(node)[(kDim + a) * kFan] = bounds.high[a];
    lowest[node] = bounds.lowest;
  }

  // For a query at `position` of its own cloud, which `is_own` says is this one.
  JAXKNN_PORTABLE Home home(const Cloud<Real>& queries, int position, bool is_own) const {
    const uint32_t segment = queries.segments[position];
    if (segment == kNoSegment) return {};
    Home found = {cloud.first_from(segment), cloud.first_from(segment + 1), position / kFan};
    if (is_own) return found;
    const auto record = [](const Cloud<Real>& of, int at) {
      Record<Real, kDim> result = {};
      for (int a = 0; a < kDim; ++a) result.coordinates[a] = of.template point<kDim>(at)[a * kFan];
      return result;
    };
    const auto own = record(queries, position);
    found.leaf = first_where(found.begin, found.end - 1,
                             [&](int at) { return !(record(cloud, at) < own); }) /
                 kFan;
    return found;
  }
};

// What a query makes of one node, or of one point.
template <class Real>
struct Prospect {
  Candidate<Real> best;  // no point in the node comes before this
  int must_visit = 0;    // to count its points within the radius; a bool would not vectorize
  int within = 0;        // how many of those there are, if that is known without a visit

  // The distance with the child's number in its last bits, so that one minimum finds the next.
  JAXKNN_PORTABLE uint32_t turn(int child) const {
    return (bit_cast<uint32_t>(static_cast<float>(best.squared)) & 0x7fffffe0) | child;
  }

  template <class Query>
  JAXKNN_PORTABLE static Prospect of_node(const Query& query, const Home& home, int level, int item,
                                          const Real* box, uint32_t lowest, Real limit, bool counts,
                                          int last) {
    const bool overlaps = home.overlaps(level, item);
    const Real near = query.bound(box);
    // The home leaf has been offered already.
    const bool is_new =
        overlaps & (level > 0 || item != home.leaf) & (static_cast<int>(lowest) <= last);
    Prospect result = {{is_new ? near : kInfinity<Real>, is_new ? lowest : kNoIndex}};
    if (counts) {
      const bool in_reach = overlaps & (near <= limit),
                 inside = query.template bound<true>(box) <= limit;
      result.must_visit = in_reach & !inside;
      result.within = (in_reach & inside) ? home.share_of(level, item) : 0;
    }
    return result;
  }
};

}  // namespace jaxknn
