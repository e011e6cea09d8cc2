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

// A score's gradient is this *step* times the differences' signs, the differences, or the other
// row.
template <class Real>
JAXKNN_DEVICE Real step_of(Metric metric, Real score, Real d_score) {
  if (metric != Metric::kL2) return d_score;
  return score == 0 ? 0 : d_score / -score;
}

// Adds the scores' gradients in the own row. Each lane brings its own link's step.
template <class L, class Real>
JAXKNN_DEVICE void add_slopes(Metric metric, const OwnRow<L>& own, const Gathered<L>& others,
                              Real step, Sum<L>& sum) {
  const auto add = [&](auto add_term) {
#pragma unroll
    for (int link = 0; link < L::kInFlight; ++link) {
      const Real factor = shuffle_within<L::kInFlight>(step, link);
#pragma unroll
      for (int i = 0; i < L::kSize; ++i) {
        add_term(sum.element[i], factor, own.fragment[i], others.fragment[link][i]);
      }
    }
  };
  if (metric == Metric::kDot) {
    others.add_to(sum, step);
  } else if (metric == Metric::kL2) {
    add([](Real& total, Real factor, Real mine, Real other) { total += factor * (other - mine); });
  } else if constexpr (L::kPacked && sizeof(typename L::Element) == 2) {
    add_packed_signs(own.fragment, others, step, sum);
  } else {
    add([](Real& total, Real factor, Real mine, Real other) {
      if (other > mine) total += factor;
      if (other < mine) total -= factor;
    });
  }
}

}  // namespace jaxknn::gpu
