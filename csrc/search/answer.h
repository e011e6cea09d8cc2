#pragma once

#include "search/space.h"

namespace jaxknn {

// Where one query's results go.
template <class Real>
struct Answer {
  const Search& s;
  int entry;
  uint32_t query;

  JAXKNN_PORTABLE void write(int rank, const Candidate<Real>& neighbor) const {
    const int64_t at = int64_t{query} * s.width + rank;
    s.found.at<uint32_t>(entry)[at] = neighbor.index;
    s.distances.at<Real>(entry)[at] = neighbor.index == kNoIndex
                                          ? kEmptyDistance
                                          : Space<Real>(s, entry).distance(neighbor.squared);
  }

  // `within` counts the query itself, if it is one of the points and finds anything at all.
  JAXKNN_PORTABLE void write_count(int within) const {
    if (s.counts) s.counts.at<int>(entry)[query] = larger(within - s.exclude_self, 0);
  }

  JAXKNN_PORTABLE uint32_t excluded() const { return s.exclude_self ? query : kNoIndex; }
};

}  // namespace jaxknn
