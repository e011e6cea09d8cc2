// The neighbors of queries whose squared distances overflowed or underflowed.
//
// No one scale suits a cloud that has both fine detail and a far outlier. So the fast kernels do
// not scale, and afterwards one thread redoes each query in doubt, with a scale for each pair.
#pragma once

#include "search/answer.h"
#include "search/tree.h"

namespace jaxknn {

// One query's row of the results, which serves as its sorted list of candidates too.
template <class Real>
class ResultRow {
 public:
  Candidate<Real> worst;  // only what comes before it can enter
  const Real radius;
  const Sight sight;
  int within = 0;

  JAXKNN_PORTABLE explicit ResultRow(const Answer<Real>& answer)
      : radius(answer.s.radius
                   ? *answer.s.radius.template at<const Real>(answer.s.batch, answer.entry)
                   : kInfinity<Real>),
        sight(answer.sight()),
        answer_(answer),
        width_(answer.s.width),
        indices_(answer.s.found.template at<uint32_t>(answer.entry) +
                 int64_t{answer.query} * width_),
        distances_(answer.s.distances.template at<Real>(answer.entry) +
                   int64_t{answer.query} * width_) {}

  JAXKNN_PORTABLE bool overflowed() const {
    if (radius < kInfinity<Real>) return radius > 0 && radius * radius == kInfinity<Real>;
    int last = width_ - 1;
    while (last > 0 && distances_[last] == kEmptyDistance) --last;
    return last >= 0 && distances_[last] == kInfinity<Real>;
  }

  JAXKNN_PORTABLE bool underflowed() const {
    if (radius < SquareRange<Real>::kShortest) return true;
    const Search& s = answer_.s;
    const auto point = [&](const Operand& of, uint32_t index) {
      return of.at<const Real>(s.batch, answer_.entry) + int64_t{index} * s.dim;
    };
    const Real* const own = point(s.has_queries ? s.queries : s.points, answer_.query);
    for (int i = 0; i < width_ && distances_[i] < SquareRange<Real>::kShortest; ++i) {
      const Real* const other = point(s.points, indices_[i]);
      for (int a = 0; a < s.dim; ++a) {
        if (other[a] != own[a]) return true;
      }
    }
    return false;
  }

  JAXKNN_PORTABLE void clear() {
    for (int rank = 0; rank < width_; ++rank) answer_.write(rank, {});
    worst = width_ == 0 ? Candidate<Real>{-1, 0} : Candidate<Real>{radius, kNoIndex};
  }

  // Its `squared` is the distance itself.
  JAXKNN_PORTABLE void offer(const Candidate<Real>& point) {
    within += point.squared <= radius;
    if (!(point < worst) || !sight.sees(point.index)) return;
    filled_ = smaller(filled_ + 1, width_);
    int rank = filled_ - 1;
    for (; rank > 0 && point < at(rank - 1); --rank) put(rank, at(rank - 1));
    put(rank, point);
    if (filled_ == width_) worst = at(width_ - 1);
  }

 private:
  JAXKNN_PORTABLE Candidate<Real> at(int rank) const { return {distances_[rank], indices_[rank]}; }
  JAXKNN_PORTABLE void put(int rank, const Candidate<Real>& point) const {
    distances_[rank] = point.squared, indices_[rank] = point.index;
  }

  const Answer<Real>& answer_;
  const int width_;
  uint32_t* const indices_;
  Real* const distances_;
  int filled_ = 0;
};

// `Points` is a Cloud or a Tree.
template <class Real, class Points>
struct RedoExtremes {
  Search s;
  Points points;
  Cloud<Real> all_queries;

  JAXKNN_PORTABLE void operator()(int entry, int position) const {
    const Cloud<Real> queries = all_queries[s.queries_of(entry)];
    if (queries.segments[position] == kNoSegment) return;
    const Answer<Real> answer = {s, entry, queries.index(position)};
    ResultRow<Real> row(answer);
    if (!row.overflowed() && !(has_tiny_axis(queries.point(position)) && row.underflowed())) return;
    row.clear();
    search(points[s.cloud_of(entry)], queries, position, Space<Real>(s, entry), row);
    answer.write_count(row.within);
  }

 private:
  JAXKNN_PORTABLE bool has_tiny_axis(const Real* point) const {
    bool found = false;
    for (int a = 0; a < s.dim; ++a) found |= std::fabs(point[a * kFan]) < SquareRange<Real>::kTiny;
    return found;
  }

  JAXKNN_PORTABLE void search(const Cloud<Real>& cloud, const Cloud<Real>& queries, int position,
                              const Space<Real>& space, ResultRow<Real>& row) const {
    const Real* const own = queries.point(position);
    const Home home = cloud.positions_of(queries.segments[position], queries.segments[position]);
    for (int at = home.begin; at < home.end; ++at) {
      if (cloud.segments[at] != queries.segments[position]) continue;
      const auto side = [&, other = cloud.point(at)](int a) {
        return side_between<true>(own[a * kFan], other[a * kFan], space.period(a));
      };
      row.offer({measure<true>(side, s.dim), cloud.index(at)});
    }
  }

  // Goes once round the segment from just before the query, so that near points come early.
  template <int kDim>
  JAXKNN_PORTABLE void search(const Tree<Real, kDim>& tree, const Cloud<Real>& queries,
                              int position, const Space<Real>& space, ResultRow<Real>& row) const {
    const Query<Real, kDim, true, true> query(queries, position, space);
    const Home home = tree.home(queries, position, !s.has_queries);
    const int start = clamp(home.leaf * kFan - s.width / 2, home.begin, home.end);
    for (int part = 0; part < 2; ++part) {
      const Home range = part == 0 ? Home{start, home.end, -1} : Home{home.begin, start, -1};
      for (int at = range.begin; at < range.end;) {
        const int next = skip(tree, query, range, at, row);
        if (next == at) row.offer({query.squared_to(tree.cloud.point(at)), tree.cloud.index(at)});
        at = larger(next, at + 1);
      }
    }
  }

  // The position past the largest node that begins at `at` and needs no visit, or else `at`.
  template <int kDim, class Query>
  JAXKNN_PORTABLE int skip(const Tree<Real, kDim>& tree, const Query& query, const Home& range,
                           int at, ResultRow<Real>& row) const {
    for (int level = tree.levels - 1; level >= 0; --level) {
      const int bits = kFanBits * (level + 1), item = at >> bits;
      if (at != range.begin && at != item << bits) continue;
      const int node = tree.starts[level] + item;
      const auto found =
          Prospect<Real>::of_node(query, range, level, item, tree.box(node), tree.lowest[node],
                                  row.radius, bool{s.counts}, row.sight.last);
      if (found.must_visit || found.best < row.worst) continue;
      row.within += found.within;
      return (item + 1) << bits;
    }
    return at;
  }
};

}  // namespace jaxknn
