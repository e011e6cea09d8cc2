// Neighbors on the CPU, from the tree or by brute force. Loops over a leaf or a node's children
// have no branches, so that the compiler turns them into vectors.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/best.h"
#include "search/steps.h"

namespace jaxknn::cpu {

template <class Real>
class Selection {
 public:
  int within = 0;
  Sight sight = {};

  Selection(const Search& s, int entry)
      : s_(s), entry_(entry), limit_(squared_limit<Real>(s, entry)), best_(s.width) {}

  // It looks no farther than the squared distance `guess`.
  void start(uint32_t query, Real guess = kInfinity<Real>) {
    query_ = query, within = 0, sight = answer().sight();
    best_.start({smaller(guess, limit_), kNoIndex});
  }

  bool is_full() const { return best_.is_full(); }
  const Candidate<Real>& worst() const { return best_.worst; }
  Real limit() const { return limit_; }
  bool counts() const { return static_cast<bool>(s_.counts); }

  // These two take the points of one leaf for which `wanted(i)` holds.
  template <class Wanted>
  void count(const Real (&squared)[kFan], Wanted wanted) {
    int found = 0;
    for (int i = 0; i < kFan; ++i) found += wanted(i) & (squared[i] <= limit_);
    within += found;
  }

  template <class Wanted>
  void offer(const Cloud<Real>& cloud, int first, const Real (&squared)[kFan], Wanted wanted) {
    const Real bound = best_.worst.squared;
    uint32_t close = 0;
    for (int i = 0; i < kFan; ++i)
      close |= static_cast<uint32_t>(wanted(i) & (squared[i] <= bound)) << i;
    for (; close != 0; close &= close - 1) {
      const int i = __builtin_ctz(close);
      const auto point = Candidate<Real>::of(squared[i], cloud.index(first + i));
      if (sight.sees(point.index)) best_.offer(point);
    }
  }

  void write() {
    best_.write(answer());
    answer().write_count(within);
  }

 private:
  Answer<Real> answer() const { return {s_, entry_, query_}; }

  const Search& s_;
  int entry_;
  Real limit_;
  Best<Candidate<Real>> best_;
  uint32_t query_ = 0;
};

// If kPlain, space is open, nothing is counted, and the search is not causal.
template <class Real, int kDim, bool kPlain>
struct Descent {
  const Tree<Real, kDim>& tree;
  const Query<Real, kDim, !kPlain> query;
  const Home home;
  Selection<Real>& selection;

  void run() {
    if (home.begin >= home.end) return;
    visit_leaf(home.leaf, true);
    visit<Tree<Real, kDim>::kMaxLevels - 1>(0);
  }

  void visit_leaf(int leaf, bool is_first) {
    const Real* points = tree.cloud.template point<kDim>(leaf * kFan);
    Real squared[kFan];
    for (int i = 0; i < kFan; ++i) squared[i] = query.squared_to(points + i);
    const auto wanted = [&](int i) { return home.overlaps(-1, leaf * kFan + i); };
    if (!kPlain && !is_first) selection.count(squared, wanted);
    if (is_first || leaf != home.leaf) selection.offer(tree.cloud, leaf * kFan, squared, wanted);
  }

  // Goes through the children, on `kLevel`, of one parent: the nearest first.
  template <int kLevel>
  void visit(int parent) {
    Real near[kFan];
    uint32_t lowest[kFan], turn[kFan];
    int must_visit[kFan], within[kFan];
    const bool exists = kLevel < 2 || kLevel < tree.levels;  // a level above the tree has one node
    const int first = parent * kFan, start = exists ? tree.starts[kLevel] + first : 0;
    const Real *boxes = tree.box(start), limit = selection.limit();
    const int last = kPlain ? INT32_MAX : selection.sight.last;
    const int counts = selection.counts();  // a mask, since a branch would not vectorize
    for (int i = 0; i < (exists ? kFan : 0); ++i) {
      const auto child = Prospect<Real>::of_node(query, home, kLevel, first + i, boxes + i,
                                                 tree.lowest[start + i], limit, !kPlain, last);
      near[i] = child.best.squared, lowest[i] = child.best.index, turn[i] = child.turn(i);
      must_visit[i] = counts & child.must_visit, within[i] = child.within;
    }
    do {
      uint32_t next = exists ? ~0u : 0;
      const Candidate<Real> worst = selection.worst();
      for (int i = 0; i < (exists ? kFan : 0); ++i) {
        const uint32_t wanted = must_visit[i] | (Candidate<Real>{near[i], lowest[i]} < worst);
        next = smaller(next, turn[i] | (wanted - 1));
      }
      if (next == ~0u) break;
      turn[next % kFan] = ~0u, within[next % kFan] = 0;
      if constexpr (kLevel == 0) {
        visit_leaf(first + next % kFan, false);
      } else {
        visit<kLevel - 1>(first + next % kFan);
      }
    } while (exists);
    for (int i = 0; !kPlain && exists && i < kFan; ++i) selection.within += within[i];
  }
};

// From two queries to a leaf's points. One has too few sums to keep the multipliers busy.
template <Ruler kRuler, class Real>
void measure_leaf(const Space<Real>& space, const Cloud<Real>& cloud, int first, const Real* one,
                  const Real* two, Real (&squared)[2][kFan]) {
  const Real* others = cloud.point(first);
  Real of_one[kFan] = {}, of_two[kFan] = {};
  for (int a = 0; a < cloud.axes; ++a, one += kFan, two += kFan, others += kFan) {
    const Real period = space.period(a);
    // Unrolled, so that the sums stay in registers.
    JAXKNN_UNROLL
    for (int i = 0; i < kFan; ++i) {
      of_one[i] = add_axis<kRuler>(of_one[i], *one, others[i], period);
      of_two[i] = add_axis<kRuler>(of_two[i], *two, others[i], period);
    }
  }
  JAXKNN_UNROLL
  for (int i = 0; i < kFan; ++i) squared[0][i] = of_one[i], squared[1][i] = of_two[i];
}

// Each of these two answers the queries [begin, end) of one batch entry.
template <class Real, int kDim>
void find_neighbors(const Search& s, int entry, const Located<Real, kDim>& located,
                    const Cloud<Real>& queries, int begin, int end) {
  const Tree<Real, kDim> tree = located.trees[s.cloud_of(entry)];
  Selection<Real> selection(s, entry);
  // Sorted queries lie close together, so the last one's reach is a good guess at the next one's.
  // That keeps most points out of the selection. A guess that finds too few is dropped.
  const Real slack = s.has_queries ? kInfinity<Real> : 1 + 2 / std::sqrt(Real(s.width));
  Real guess = kInfinity<Real>;
  for (int position = begin; position < end;) {
    const Home& home = located.home(s, entry, position);
    selection.start(queries.index(position), guess);
    if (s.box || s.counts || s.last_points) {
      Descent<Real, kDim, false>{tree, {queries, position, Space<Real>(s, entry)}, home, selection}
          .run();
    } else {
      Descent<Real, kDim, true>{tree, {queries, position}, home, selection}.run();
    }
    if (selection.is_full() || guess >= selection.limit()) selection.write(), ++position;
    const Real reach = selection.worst().squared;
    guess = selection.is_full() && reach > 0 ? slack * reach : kInfinity<Real>;
  }
}

template <class Real>
void find_neighbors(const Search& s, int entry, const Scanned<Real>& scanned,
                    const Cloud<Real>& queries, int begin, int end) {
  const Cloud<Real> cloud = scanned.clouds[s.cloud_of(entry)];
  const Space<Real> space(s, entry);
  std::vector<Selection<Real>> selections(end - begin, Selection<Real>(s, entry));
  int last = -1;
  for (int q = begin; q < end; ++q)
    selections[q - begin].start(queries.index(q)),
        last = larger(last, selections[q - begin].sight.last);
  const Home home = cloud.positions_of(queries.segments[begin], queries.segments[end - 1], last);
  // The points of a leaf stay in the cache for all the queries.
  for (int first = home.begin / kFan * kFan; first < home.end; first += kFan) {
    const uint32_t* segments = cloud.segments + first;
    const auto [low, high] = std::minmax_element(segments, segments + kFan);
    const auto may_see = [&, low = *low, high = *high](int q) {
      const uint32_t segment = queries.segments[q];
      return segment >= low && segment <= high && segment != kNoSegment;
    };
    for (int q = begin; q < end; q += 2) {
      const int both[2] = {q, smaller(q + 1, end - 1)};
      if (!may_see(both[0]) && !may_see(both[1])) continue;
      Real squared[2][kFan];
      space.with_ruler([&](auto ruler) {
        measure_leaf<ruler.value>(space, cloud, first, queries.point(both[0]),
                                  queries.point(both[1]), squared);
      });
      for (int own = q; own <= both[1]; ++own) {
        if (!may_see(own)) continue;
        const auto wanted = [&, segment = queries.segments[own]](int i) {
          return segments[i] == segment;
        };
        selections[own - begin].count(squared[own - q], wanted);
        selections[own - begin].offer(cloud, first, squared[own - q], wanted);
      }
    }
  }
  for (Selection<Real>& selection : selections) selection.write();
}

// The loops of an ImageQuery.
struct ImageLanes {
  Best<Image> best;
  int64_t count = 0;

  template <class Holds>
  static uint32_t ballot(Holds holds) {
    uint32_t bits = 0;
    for (int i = 0; i < kFan; ++i) bits |= static_cast<uint32_t>(holds(i)) << i;
    return bits;
  }
  static int lowest(uint32_t bits) { return __builtin_ctz(bits); }

  template <class Make>
  void offer(uint32_t bits, Make make) {
    for (; bits != 0; bits &= bits - 1) {
      const Image image = make(lowest(bits));
      if (image.index != kNoIndex) ++count, best.offer(image);
    }
  }
};

inline void find_images(const Crystals& crystals, const Tree<double, 3>& trees, int entry,
                        int begin, int end) {
  ImageLanes lanes = {Best<Image>(crystals.s.width)};
  for (int position = begin; position < end; ++position) {
    ImageQuery query(crystals, trees, entry, position);
    lanes.count = 0, lanes.best.start({});
    query.find(lanes);
    lanes.best.write(query), query.write_count(lanes.count);
  }
}

}  // namespace jaxknn::cpu
