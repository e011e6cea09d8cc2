// Neighbors on the CPU, from the tree or by brute force. Loops over a leaf or a node's children
// have no branches, so that the compiler turns them into vectors.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "search/steps.h"

namespace jaxknn::cpu {

// The best k candidates of one query, in order.
template <class Real>
class Selection {
 public:
  Candidate<Real> worst;  // only what comes before it can enter
  int within = 0;

  Selection(const Search& s, int entry) : s_(s), entry_(entry), limit_(squared_limit<Real>(s, entry)), list_(s.width) {}

  void start(uint32_t query, uint32_t segment) {
    query_ = query, segment_ = segment, within = filled_ = 0;
    worst = list_.empty() ? Candidate<Real>{-1, 0} : Candidate<Real>{};
  }

  Real limit() const { return limit_; }

  // Takes the points of one leaf.
  void offer(const Cloud<Real>& cloud, int first, const Real (&squared)[kFan]) {
    const Real limit = limit_, bound = smaller(limit, worst.squared);
    const uint32_t* segments = cloud.segments + first;
    uint32_t close = 0;
    int found = 0;
    for (int i = 0; i < kFan; ++i) {
      const bool matches = segments[i] == segment_;
      found += matches & (squared[i] <= limit);
      close |= static_cast<uint32_t>(matches & (squared[i] <= bound)) << i;
    }
    within += found;
    for (; close != 0; close &= close - 1) {
      const int i = __builtin_ctz(close);
      const Candidate<Real> point = {squared[i], cloud.index(first + i)};
      if (point < worst && !answer().excludes(point.index)) insert(point);
    }
  }

  void write() const {
    for (int rank = 0; rank < s_.width; ++rank) answer().write(rank, rank < filled_ ? list_[rank] : Candidate<Real>{});
    answer().write_count(within);
  }

 private:
  Answer<Real> answer() const { return {s_, entry_, query_}; }

  void insert(const Candidate<Real>& point) {
    constexpr int kShort = 64;
    Candidate<Real>* const first = list_.data();
    filled_ = smaller(filled_ + 1, s_.width);
    Candidate<Real>* place = first + filled_ - 1;
    if (filled_ > kShort) {
      Candidate<Real>* const last = std::exchange(place, std::lower_bound(first, place, point));
      std::copy_backward(place, last, last + 1);
    }
    for (; place != first && point < place[-1]; --place) *place = place[-1];
    *place = point;
    if (filled_ == s_.width) worst = list_.back();
  }

  const Search& s_;
  int entry_;
  Real limit_;
  std::vector<Candidate<Real>> list_;
  uint32_t query_ = 0, segment_ = 0;
  int filled_ = 0;
};

// Goes through the children, on `kLevel`, of one parent: the most promising first.
template <int kLevel, bool kCounts, class Real, int kDim>
void descend(const Tree<Real, kDim>& tree, int parent, const Query<Real, kDim>& query, Selection<Real>& selection) {
  const int first = parent * kFan;
  if constexpr (kLevel < 0) {
    Real squared[kFan];
    for (int i = 0; i < kFan; ++i) squared[i] = query.squared_to(tree.cloud, first + i);
    selection.offer(tree.cloud, first, squared);
  } else {
    Real near[kFan];
    uint32_t lowest[kFan], turn[kFan];
    int must_visit[kFan], within[kFan];
    const bool exists = kLevel < tree.levels;  // a level above the tree has one node
    const int start = tree.starts[kLevel] + first;
    const Real limit = selection.limit();
    for (int i = 0; i < (exists ? kFan : 0); ++i) {
      const auto child = Prospect<Real>::of(tree, start + i, query, limit, kCounts);
      near[i] = child.best.squared, lowest[i] = child.best.index, turn[i] = child.turn(i);
      must_visit[i] = child.must_visit, within[i] = child.within;
    }
    do {
      uint32_t next = exists ? ~0u : 0;
      const Candidate<Real> worst = selection.worst;
      for (int i = 0; i < (exists ? kFan : 0); ++i) {
        const uint32_t wanted = must_visit[i] | (Candidate<Real>{near[i], lowest[i]} < worst);
        next = smaller(next, turn[i] | (wanted - 1));
      }
      if (next == ~0u) break;
      turn[next % kFan] = ~0u, within[next % kFan] = 0;
      descend<kLevel - 1, kCounts>(tree, first + next % kFan, query, selection);
    } while (exists);
    for (int i = 0; kCounts && exists && i < kFan; ++i) selection.within += within[i];
  }
}

// Each of these two answers the queries [begin, end) of one batch entry.
template <class Real, int kDim>
void find_neighbors(const Search& s, int entry, const Tree<Real, kDim>& tree, const Cloud<Real>& queries, int begin, int end) {
  constexpr int kTop = Tree<Real, kDim>::kMaxLevels - 1;
  Selection<Real> selection(s, entry);
  for (int position = begin; position < end; ++position) {
    const Query<Real, kDim> query(queries, position, Space<Real>(s, entry));
    selection.start(queries.index(position), query.segment);
    if (query.segment != kNoSegment && s.counts) descend<kTop, true>(tree, 0, query, selection);
    if (query.segment != kNoSegment && !s.counts) descend<kTop, false>(tree, 0, query, selection);
    selection.write();
  }
}

template <class Real>
void find_neighbors(const Search& s, int entry, const Cloud<Real>& cloud, const Cloud<Real>& queries, int begin, int end) {
  const Space<Real> space(s, entry);
  std::vector<Selection<Real>> selections(end - begin, Selection<Real>(s, entry));
  for (int q = begin; q < end; ++q) selections[q - begin].start(q, queries.segments[q]);
  // The points of a leaf stay in the cache for all the queries.
  std::vector<Real> leaf(int64_t{kFan} * cloud.axes);
  for (int first = 0; first < cloud.pitch; first += kFan) {
    uint32_t low = kNoSegment, high = 0;
    for (int i = first; i < first + kFan; ++i) low = smaller(low, cloud.segments[i]), high = larger(high, cloud.segments[i]);
    bool copied = false;
    for (int q = begin; q < end; ++q) {
      if (queries.segments[q] < low || queries.segments[q] > high || queries.segments[q] == kNoSegment) continue;
      for (int a = 0; !copied && a < cloud.axes; ++a) std::copy_n(cloud.axis(a) + first, kFan, &leaf[a * kFan]);
      copied = true;
      Real squared[kFan] = {};
      const auto add_axes = [&](auto periodic) {
        for (int a = 0; a < cloud.axes; ++a) {
          const Real own = queries.axis(a)[q], period = space.period(a), *others = &leaf[a * kFan];
          for (int i = 0; i < kFan; ++i) squared[i] = add_axis<periodic()>(squared[i], own, others[i], period);
        }
      };
      space.box ? add_axes(std::true_type()) : add_axes(std::false_type());
      selections[q - begin].offer(cloud, first, squared);
    }
  }
  for (const Selection<Real>& selection : selections) selection.write();
}

}  // namespace jaxknn::cpu
