// What the passes keep of one row of logits, which is one (query, head).
#pragma once

#include "common/numeric.h"

namespace jaxknn {

// A smaller log-sum-exp is rounded too finely to matter. Its `lse_lo` is 0, and need not be read.
template <class Real>
JAXKNN_PORTABLE bool has_lse_lo(Real logsumexp) {
  return std::fabs(logsumexp) > 32;
}

// The end of an online softmax: `row_sum` adds up exp(logit - row_max), and is 0 in an empty row.
template <class Math, class Real>
struct RowSoftmax {
  Real row_max, row_sum;

  JAXKNN_PORTABLE Real normalizer() const {
    return row_sum == 0 ? row_sum : Math::inverse(row_sum);
  }
  JAXKNN_PORTABLE Real logsumexp() const { return row_max + Math::log(row_sum); }
  // What rounding took from that. Logits of 1e8 lose the whole log of their sum, and their weights
  // could not be recomputed.
  JAXKNN_PORTABLE Real lse_lo() const {
    return row_sum == 0 || !has_lse_lo(logsumexp()) ? 0
                                                    : (row_max - logsumexp()) + Math::log(row_sum);
  }
};

// What the backward pass needs to know of a row. The pass by query leaves it for the pass by key.
template <class Real>
struct alignas(2 * sizeof(Real)) RowTerms {
  Real logsumexp, delta;

  // `dot` is d_output . output.
  JAXKNN_PORTABLE static RowTerms of(Real logsumexp, Real dot, Real d_logsumexp) {
    return {logsumexp, dot - d_logsumexp};
  }
};

// The same on the tensor cores, whose pass by key copies it beside each query's rows.
struct alignas(16) TileTerms {
  struct alignas(8) Exact {
    float logsumexp, lse_lo;
  } exact;
  struct alignas(8) Usual {
    float folded;  // the shift in base 2 for a bare kernel, and else the dropout seed's bits
    float delta;
  } usual;
};

// Delta comes from the rounded output, so a row's d_logits do not add up to d_logsumexp. Their
// *excess* is delta's error. Left alone, it would enter each gradient times a mean under the
// weights p, and trained features have a large one. So a pass by query ends with
//
//   dq -= scale * excess * sum of p k,   d_scale -= excess * sum of p score,   delta += excess
//
// With a step between score and softmax, both means take each p times its slope.
// Wider outputs are as exact as any sum that could check them, so only their d_scale is corrected.
template <class T>
inline constexpr bool kCorrectsDelta = sizeof(T) == 2;

// A row's sums in the pass by query.
template <class Real>
struct LogitSums {
  Real excess = {};
  Real by_score = {};    // of d_logit * score
  Real mean_score = {};  // under the weights

  JAXKNN_PORTABLE void add(Real weight, Real d_logit, Real score) {
    excess += d_logit, by_score += d_logit * score, mean_score += weight * score;
  }
  JAXKNN_PORTABLE Real d_scale() const { return by_score - excess * mean_score; }
};

}  // namespace jaxknn
