#pragma once

#include "search/space.h"

namespace jaxknn {

// Which of its segment's points a query sees.
struct Sight {
  uint32_t excluded;
  int last;

  JAXKNN_PORTABLE bool sees(uint32_t index) const {
    return (index != excluded) & (static_cast<int>(index) <= last);
  }
};

// Where one query's results go.
template <class Real>
struct Answer {
  const Search& s;
  int entry;
  uint32_t query;

  JAXKNN_PORTABLE void write(int rank, const Candidate<Real>& neighbor) const {
    const int64_t at = int64_t{query} * s.width + rank;
    s.found.at<uint32_t>(entry)[at] = neighbor.index;
    s.distances.at<Real>(entry)[at] =
        neighbor.index == kNoIndex ? kEmptyDistance : Space<Real>(s, entry).distance(neighbor);
  }

  // `within` counts the query itself, if it is one of the points and finds anything at all.
  JAXKNN_PORTABLE void write_count(int within) const {
    if (s.counts) s.counts.at<int>(entry)[query] = larger(within - s.exclude_self, 0);
  }

  JAXKNN_PORTABLE uint32_t excluded() const { return s.exclude_self ? query : kNoIndex; }
  // The last index that it sees.
  JAXKNN_PORTABLE int last() const {
    return s.last_points && query < static_cast<uint32_t>(s.query_count)
               ? s.last_points.at<const int>(s.batch, entry)[query]
           : s.last_points ? -1
                           : INT32_MAX;
  }
  JAXKNN_PORTABLE Sight sight() const { return {excluded(), last()}; }
};

}  // namespace jaxknn
