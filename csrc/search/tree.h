// An implicit tree of boxes over sorted points. Node i of a level covers children 32i to 32i + 31
// of the level below, and level 0's children are points.
#pragma once

#include "search/cloud.h"

namespace jaxknn {

template <class Real, int kDim>
struct Query {
  Real at[kDim], period[kDim];
  uint32_t segment;

  JAXKNN_PORTABLE Query(const Cloud<Real>& cloud, int position, const Space<Real>& space)
      : segment(cloud.segments[position]) {
    JAXKNN_UNROLL
    for (int a = 0; a < kDim; ++a) at[a] = cloud.axis(a)[position], period[a] = space.period(a);
  }

  template <bool kPeriodic = true>
  JAXKNN_PORTABLE Real squared_to(const Cloud<Real>& cloud, int position) const {
    Real sum = 0;
    JAXKNN_UNROLL
    for (int a = 0; a < kDim; ++a) sum = add_axis<kPeriodic>(sum, at[a], cloud.axis(a)[position], period[a]);
    return sum;
  }
};

// On the squared distances to a node's points. Rounding is monotonic, so they hold as computed.
template <class Real>
struct Bounds {
  Real near, far;

  // Of the boxes that hold a query, the smallest is the most likely to hold its neighbors.
  JAXKNN_PORTABLE float priority() const { return static_cast<float>(near + far / 4096); }
};

template <class Real, int kDim>
struct Tree {
  static constexpr int kMaxLevels = 6;
  enum Field { kFirstSegment, kLastSegment, kLowestIndex, kValidPoints, kFields };

  Cloud<Real> cloud;
  int levels = 0;               // the last has one parent's worth of nodes
  int starts[kMaxLevels + 1] = {};  // each level is padded with empty nodes to whole parents
  int nodes = 0;
  Real* corners = nullptr;     // [clouds, low or high, kDim, nodes]
  uint32_t* fields = nullptr;  // [clouds, kFields, nodes]

  Tree(Arena& arena, int clouds, int count) : cloud(arena, clouds, count, kDim, true) {
    for (int below = count; levels < 2 || below > kFan; ++levels) {
      below = ceil_div(larger(below, 1), kFan);
      nodes = starts[levels + 1] = starts[levels] + ceil_div(below, kFan) * kFan;
    }
    corners = arena.take<Real>(int64_t{clouds} * 2 * kDim * nodes);
    fields = arena.take<uint32_t>(int64_t{clouds} * kFields * nodes);
  }

  JAXKNN_PORTABLE Tree operator[](int index) const {
    Tree one = *this;
    one.cloud = cloud[index];
    one.corners += int64_t{index} * 2 * kDim * nodes, one.fields += int64_t{index} * kFields * nodes;
    return one;
  }

  JAXKNN_PORTABLE Real& corner(bool high, int a, int node) const { return corners[(high * kDim + a) * nodes + node]; }
  JAXKNN_PORTABLE uint32_t& field(Field which, int node) const { return fields[which * nodes + node]; }

  JAXKNN_PORTABLE bool may_hold(int node, uint32_t segment) const {
    return (field(kFirstSegment, node) <= segment) & (segment <= field(kLastSegment, node));
  }

  JAXKNN_PORTABLE Bounds<Real> bounds(int node, const Query<Real, kDim>& query) const {
    Bounds<Real> result = {0, 0};
    JAXKNN_UNROLL
    for (int a = 0; a < kDim; ++a) {
      const Real below = corner(false, a, node) - query.at[a], above = query.at[a] - corner(true, a, node);
      const Real gap = larger(larger(below, above), Real{0}), span = -smaller(below, above);
      result.near = add_square(result.near, shorter_way(gap, query.period[a] - span));
      result.far = add_square(result.far, shorter_way(span, query.period[a] - gap));
    }
    return result;
  }

  // Fills node `i` of a level from its children, which start at `below` among the nodes.
  JAXKNN_PORTABLE void build(bool is_leaf, int below, int start, int i) const {
    Real low[kDim], high[kDim];
    for (int a = 0; a < kDim; ++a) low[a] = kInfinity<Real>, high[a] = -kInfinity<Real>;
    uint32_t first = kNoSegment, last = 0, lowest = kNoIndex, valid = 0;
    const int children = is_leaf ? cloud.pitch : start - below;
    for (int child = i * kFan; child < smaller((i + 1) * kFan, children); ++child) {
      const int node = below + child;
      const uint32_t segment = is_leaf ? cloud.segments[child] : field(kFirstSegment, node);
      if (segment == kNoSegment) break;
      JAXKNN_UNROLL
      for (int a = 0; a < kDim; ++a) {
        low[a] = smaller(low[a], is_leaf ? cloud.axis(a)[child] : corner(false, a, node));
        high[a] = larger(high[a], is_leaf ? cloud.axis(a)[child] : corner(true, a, node));
      }
      first = smaller(first, segment), last = is_leaf ? segment : field(kLastSegment, node);
      lowest = smaller(lowest, is_leaf ? cloud.indices[child] : field(kLowestIndex, node));
      valid += is_leaf ? 1 : field(kValidPoints, node);
    }
    const int node = start + i;
    for (int a = 0; a < kDim; ++a) corner(false, a, node) = low[a], corner(true, a, node) = high[a];
    field(kFirstSegment, node) = first, field(kLastSegment, node) = last;
    field(kLowestIndex, node) = lowest, field(kValidPoints, node) = valid;
  }
};

// What a query makes of one node.
template <class Real>
struct Prospect {
  Candidate<Real> best;  // no point in the node comes before this
  float priority;
  bool must_visit;  // to count its points within the radius
  int within;       // how many of those there are, if that is known without a visit

  // The priority with the child's number in its last bits, so that one minimum finds the next.
  JAXKNN_PORTABLE uint32_t turn(int child) const { return (bit_cast<uint32_t>(priority) & 0x7fffffe0) | child; }

  template <int kDim>
  JAXKNN_PORTABLE static Prospect of(const Tree<Real, kDim>& tree, int node,
                                     const Query<Real, kDim>& query, Real limit, bool counts) {
    using T = Tree<Real, kDim>;
    const Bounds<Real> bounds = tree.bounds(node, query);
    const bool in_reach = tree.may_hold(node, query.segment) & (bounds.near <= limit);
    const uint32_t lowest = tree.field(T::kLowestIndex, node);
    Prospect result = {{in_reach ? bounds.near : kInfinity<Real>, in_reach ? lowest : kNoIndex}, bounds.priority(), false, 0};
    if (counts) {
      const bool inside = (bounds.far <= limit) & (tree.field(T::kFirstSegment, node) == tree.field(T::kLastSegment, node));
      result.must_visit = in_reach & !inside, result.within = (in_reach & inside) * tree.field(T::kValidPoints, node);
    }
    return result;
  }
};

}  // namespace jaxknn
