// The three scores of a match, and their gradients.
#pragma once

#include "cuda/gather/dots.cuh"
#include "cuda/match/packed.cuh"
#include "geometry/match.h"

namespace jaxknn::gpu {

struct AbsoluteDifference {
  template <class Real>
  JAXKNN_DEVICE static Real add(Real a, Real b, Real sum) {
    return sum + fabs(a - b);
  }
};

struct SquaredDifference {
  template <class Real>
  JAXKNN_DEVICE static Real add(Real a, Real b, Real sum) {
    return fma(a - b, a - b, sum);
  }
};

// Each lane gets the score of its own link.
template <class L>
JAXKNN_DEVICE typename L::Real score_of(Metric metric, const OwnRow<L>& own,
                                        const Gathered<L>& others, const Lanes& lanes) {
  if (metric == Metric::kDot) return dot(own, others, lanes);
  if (metric == Metric::kL2) return -sqrt(dot<L, SquaredDifference>(own, others, lanes));
  if constexpr (kStaysPacked<L>) {
    if (is_whole<L>(lanes)) return packed_l1(own.fragment, others, lanes);
  }
  return -dot<L, AbsoluteDifference>(own, others, lanes);
}

// Adds the scores' gradients in the own row. Each lane brings its own link's score and cotangent.
template <class L, class Real>
JAXKNN_DEVICE void add_slopes(Metric metric, const OwnRow<L>& own, const Gathered<L>& others,
                              Real score, Real d_score, Sum<L>& sum) {
  const auto add = [&](Real own_factor, auto add_term) {
#pragma unroll
    for (int link = 0; link < L::kInFlight; ++link) {
      const Real factor = shuffle_within<L::kInFlight>(own_factor, link);
#pragma unroll
      for (int i = 0; i < L::kSize; ++i) {
        add_term(sum.element[i], factor, own.fragment[i], others.fragment[link][i]);
      }
    }
  };
  if constexpr (L::kPacked && std::is_same_v<typename L::Element, Float16>) {
    if (metric == Metric::kL1) return add_packed_signs(own.fragment, others, d_score, sum);
  }
  if (metric == Metric::kL1) {
    add(d_score, [](Real& total, Real factor, Real mine, Real other) {
      if (other > mine) total += factor;
      if (other < mine) total -= factor;
    });
  } else if (metric == Metric::kL2) {
    add(score == 0 ? 0 : d_score / -score,
        [](Real& total, Real factor, Real mine, Real other) { total += factor * (other - mine); });
  } else {
    others.add_to(sum, d_score);
  }
}

}  // namespace jaxknn::gpu
