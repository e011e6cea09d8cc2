// What the passes keep of one row of logits, which is one (query, head).
#pragma once

#include "common/numeric.h"

namespace jaxknn {

// The end of an online softmax: `row_sum` adds up exp(logit - row_max), and is 0 in an empty row.
template <class Math, class Real>
struct RowSoftmax {
  Real row_max, row_sum;

  JAXKNN_PORTABLE Real normalizer() const {
    return row_sum == 0 ? row_sum : Math::inverse(row_sum);
  }
  JAXKNN_PORTABLE Real logsumexp() const { return row_max + Math::log(row_sum); }
  // What rounding took from that. A row with a bias of -1e9 loses the whole log of its sum, and its
  // weights could not be recomputed.
  JAXKNN_PORTABLE Real lse_lo() const {
    return row_sum == 0 ? 0 : (row_max - logsumexp()) + Math::log(row_sum);
  }
};

// What the backward pass needs to know of a row. The pass by query leaves it for the pass by key.
template <class Real>
struct alignas(2 * sizeof(Real)) RowTerms {
  Real logsumexp;  // in base 2 for window_sm90
  Real delta;

  // `dot` is d_output . output.
  JAXKNN_PORTABLE static RowTerms of(Real logsumexp, Real dot, Real d_logsumexp) {
    return {logsumexp, dot - d_logsumexp};
  }
};

// The sums that give a row's share of the scale's gradient: see `input_cotangents` in _ops/vjp.py.
// Those of several passes over one softmax add up.
template <class Real>
struct ScaleShare {
  Real sum = {};         // of d_logit * score, where a score comes times the slope of any step
  Real excess = {};      // the sum of d_logit, less d_logsumexp: 0 but for rounding
  Real mean_score = {};  // under the weights

  JAXKNN_PORTABLE void add(Real weight, Real d_logit, Real score) {
    sum += d_logit * score, excess += d_logit, mean_score += weight * score;
  }

  template <class Other>
  JAXKNN_PORTABLE ScaleShare<Other> as() const {
    return {Other(sum), Other(excess), Other(mean_score)};
  }
};

}  // namespace jaxknn
