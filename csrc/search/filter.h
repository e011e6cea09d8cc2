// Rules out most points with a matrix product in float16, so that brute force ranks only the rest.
//
// Each vector, less a center, becomes a length and a rounded direction. Two directions' product is
// within `cosine_error` of their cosine, which bounds a pair's rank key from both sides:
//
//   key - a term of the query's  =  base_p + weight_q * length_p * cosine  +-  (slack_p + slack_q)
//
//                 base_p        weight_q       the query is centered
//   distances     length_p^2    -2 length_q    yes
//   products      0             -1             no
//
// The slacks cover all other rounding, that of the exact key included.
//
// 1. The points fall into about 3k *groups*, and a first product finds each group's least upper
// bound.
// 2. The k-th of those is the query's *threshold*: at least k points are no worse.
// 3. A second product lists the points whose lower bound is within it, about 1.2k of them.
// 4. Those get their exact keys. A query whose list overflows is left to the exact kernels.
#pragma once

#include <optional>

#include "search/answer.h"
#include "search/cloud.h"

namespace jaxknn {

// A *split* takes every so many tiles of points, and has groups and a list of its own.
inline constexpr int kFilterTile = 128, kFilterDepth = 64, kSplitGroups = 64, kSplitListed = 192;
inline constexpr float kDirectionScale = 256;  // keeps float16's subnormal numbers away

// An invalid point's base is NaN, and so is an invalid query's weight.
struct alignas(16) PointTerms {
  float length, base, slack;
};
struct alignas(16) QueryTerms {
  float weight, slack;
  int begin, end;  // the positions of the points that it sees
};

template <class Real>
struct Filter {
  struct Side {
    Cloud<Real> clouds;
    int rows;  // of a cloud, in whole tiles
    Float16* directions;
    Real* exact;  // a point's coordinates, side by side
    void* terms;
  };

  Search s;
  int depth, exact_width;  // of a row of each
  Side points, queries;
  Real* centers;  // [clouds, dim]
  bool* is_left;  // [batch, the queries' pitch]

  // A *block* is a tile of one entry's queries. The arrays below hold so many at a time.
  int blocks, splits, chunk_blocks;
  float* thresholds;  // [chunk_blocks, tile]
  int* counts;        // [chunk_blocks, tile, splits]
  int* lists;         // [chunk_blocks, tile, splits, kSplitListed]; before that, the groups' bounds

  // Nothing if there is no room, as under symbolic shapes.
  static std::optional<Filter> if_wanted(const Search& s, const Cloud<Real>& points,
                                         const Cloud<Real>& queries, Arena& arena) {
    if (!s.filters) return std::nullopt;
    int64_t bytes = 0;
    Filter(s, points, queries, Arena({reinterpret_cast<char*>(256), INT64_MAX / 2}, &bytes));
    const Workspace room = arena.bytes_if_free(bytes);
    return room.bytes > 0 ? std::optional(Filter(s, points, queries, Arena(room))) : std::nullopt;
  }

  JAXKNN_PORTABLE int rank() const { return s.width + s.exclude_self; }
  // Of sums of `dim` terms in float32, even if they are cut off as the tensor cores' are.
  JAXKNN_PORTABLE float sum_error() const { return (s.dim + 16) * 0x1p-21f; }
  JAXKNN_PORTABLE float cosine_error() const { return 0x1.01p-10f + sum_error(); }

 private:
  Filter(const Search& s, const Cloud<Real>& all_points, const Cloud<Real>& all_queries,
         Arena arena)
      : s(s),
        depth(ceil_div(s.dim, kFilterDepth) * kFilterDepth),
        exact_width(ceil_div(s.dim, 8) * 8) {
    const auto side = [&](const Cloud<Real>& clouds, int count) {
      const int rows = ceil_div(clouds.count, kFilterTile) * kFilterTile;
      const int64_t all = int64_t{count} * rows;
      return Side{clouds, rows, arena.take<Float16>(all * depth),
                  arena.take<Real>(all * exact_width), arena.take<PointTerms>(all)};
    };
    points = side(all_points, s.clouds);
    queries = side(all_queries, s.has_queries ? s.batch.size : s.clouds);
    centers = arena.take<Real>(int64_t{s.clouds} * s.dim);
    is_left = arena.take<bool>(int64_t{s.batch.size} * all_queries.pitch);

    constexpr int64_t kFillingBlocks = 512, kMostListed = 1 << 26;
    blocks = queries.rows / kFilterTile;
    const int64_t all_blocks = int64_t{s.batch.size} * blocks;
    const int filling = static_cast<int>(smaller<int64_t>(kFillingBlocks / all_blocks, 64));
    splits =
        larger(ceil_div(3 * rank(), kSplitGroups), smaller(filling, points.rows / kFilterTile));
    const int64_t most = kMostListed / (kFilterTile * splits * kSplitListed);
    chunk_blocks = static_cast<int>(ceil_div(all_blocks, ceil_div(all_blocks, most)));
    thresholds = arena.take<float>(chunk_blocks * kFilterTile);
    counts = arena.take<int>(chunk_blocks * kFilterTile * splits);
    lists = arena.take<int>(chunk_blocks * kFilterTile * splits * kSplitListed);
  }
};

}  // namespace jaxknn
