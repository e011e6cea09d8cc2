// The gradients of the pairs' features, which add up over the heads: see feature_columns.h.
//
//   d_key_features = sum of d_score (W q)        d_value_features = sum of p (W do)
#pragma once

#include "geometry/geometry.h"

namespace jaxknn {

struct FeatureGradients {
  static constexpr int kColumns = 4;  // of one part

  Batch batch;
  int queries, heads, pairs;
  Divisor slots;
  Operand receivers;  // for edges
  Operand dots;
  FeatureColumns sides[2];
  Divisor parts;  // of a pair

  // Calls `body` with one if the problem wants either gradient.
  template <class Body>
  static void if_wanted(const Problem& p, const Geometry& geometry, Body body) {
    if (!p.key_columns.d_features && !p.value_columns.d_features) return;
    const Edges* edges = std::get_if<Edges>(&geometry);
    const int count = larger(p.key_columns.count, p.value_columns.count);
    body(FeatureGradients{p.batch,
                          p.queries,
                          p.heads,
                          edges ? edges->pairs : std::get<Table>(geometry).pairs,
                          edges ? Divisor() : std::get<Table>(geometry).slots,
                          edges ? edges->receivers : Operand{},
                          p.pair_dots,
                          {p.key_columns, p.value_columns},
                          Divisor(ceil_div(count, kColumns))});
  }

  template <class Column, class Widen>
  JAXKNN_PORTABLE void write(int entry, int pair, int part, Widen widen) const {
    const int query =
        receivers ? receivers.at<const int>(batch, entry)[pair] : slots.quotient(pair);
    const PairDots* const own = dots.at<const PairDots>(entry) + int64_t{pair} * heads;
    JAXKNN_UNROLL
    for (int side = 0; side < 2; ++side) {
      const FeatureColumns& x = sides[side];
      const int first = kColumns * part, left = x.count - first;
      if (!x.d_features || left <= 0) continue;
      const Column* const rows = (side == 0 ? x.rows : x.d_rows).at<const Column>(batch, entry);
      float sums[kColumns] = {};
      for (int head = 0; in_range(query, queries) && head < heads; ++head) {
        const float factor = side == 0 ? own[head].of_key : own[head].of_value;
        const Column* const row = rows + (int64_t{head} * queries + query) * x.count + first;
        JAXKNN_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          const float column = c < left ? widen(row[c]) : 0;
          sums[c] += factor == 0 ? 0 : factor * column;
        }
      }
      JAXKNN_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        if (c < left) x.d_features.at<float>(entry)[int64_t{pair} * x.count + first + c] = sums[c];
      }
    }
  }
};

}  // namespace jaxknn
