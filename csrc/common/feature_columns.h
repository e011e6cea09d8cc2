// A pair key or value that is a pair's features a times a kernel W, and is never formed:
//
//   q . (a W) = (W q) . a        sum of p (a W) = (sum of p a) W
//
// So the features are further columns of the key or value, and W q and the sum of p a those of the
// query and the output. A pass adds the product of its own sums with W to the output or to dq. XLA
// does the other products, and is fastest with the heads first.
#pragma once

#include "common/numeric.h"
#include "common/operand.h"

namespace jaxknn {

// float16 has too little range for the features of a pair, which may be lengths.
template <class T>
using ColumnOf = std::conditional_t<std::is_same_v<T, BFloat16>, T, RealOf<T>>;

struct FeatureColumns {
  // As in jaxknn/_ops/pair_features.py: a warp holds whole rows.
  static constexpr int kMost = 64, kMostDim = 128;

  int count;
  Operand features, d_features;  // [pairs, count]
  Operand rows, d_rows;          // [heads, queries, count] of ColumnOf: the query's or the output's
  Operand kernel;                // [count, heads, dim] of ColumnOf, for the pass that adds with it
};

// The pass by query leaves a pair's two dot products, so that the pass by key reads no columns.
// That replaces them with the factors of the columns in the features' gradients. Both are 0 in an
// empty slot.
struct alignas(8) PairDots {
  float of_key;    // the score, and then its gradient
  float of_value;  // the weight's gradient, and then the weight
};

}  // namespace jaxknn
