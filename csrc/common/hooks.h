// Each place where an option enters attention, with its derivative: the score, the mask and the
// weight. All kernels call these, on the CPU and on the GPU. jaxknn/reference/hooks.py is their
// twin.
//
//   logit = score_mod(scale * score) + bias, or -inf where the mask hides the pair
//   weight = exp(logit - logsumexp)
//
// `Math` is a backend's arithmetic, and `X` one of its numbers or a vector of them.
#pragma once

#include "common/numeric.h"

namespace jaxknn {

// The step between the scaled score and the bias, like FlashAttention's `score_mod`. A call to
// which it applies is given to no bare kernel.
struct ScoreMod {
  JAXKNN_PORTABLE bool applies() const { return false; }

  template <class Math, class X>
  JAXKNN_PORTABLE X value(X x) const {
    return x;
  }
  template <class Math, class X>
  JAXKNN_PORTABLE X slope(X) const {
    return X{} + 1;
  }
};

// Which of a neighborhood's keys count in one batch entry, like FlashAttention's `mask_mod`.
struct MaskMod {
  const uint8_t* key_mask;  // or null

  JAXKNN_PORTABLE bool shows(int key) const { return !key_mask || key_mask[key]; }
};

// One batch entry's hooks. In a bare kernel they compile to one fused multiply-add for each logit.
// Every pass uses the same expressions, so that all of them round alike.
template <class Math, class Real, bool kBare = false>
struct Hooks {
  ScoreMod score_mod;
  Real scale;

  template <class X>
  JAXKNN_PORTABLE X logit(X score) const {
    const X scaled = Math::times(scale, score);
    return modifies() ? score_mod.template value<Math>(scaled) : scaled;
  }
  template <class X>
  JAXKNN_PORTABLE X logit(X score, X bias) const {
    return modifies() ? logit(score) + bias : Math::times_plus(scale, score, bias);
  }

  // `x` times the logit's derivative in the scaled score. Kernels leave the scale to their sums.
  template <class X>
  JAXKNN_PORTABLE X times_slope(X score, X x) const {
    if (!modifies()) return x;
    return x == 0 ? x : x * score_mod.template slope<Math>(Math::times(scale, score));
  }

  template <class Seen, class X>
  JAXKNN_PORTABLE static X masked(Seen seen, X logit) {
    return seen ? logit : X{} + kMinusInfinity<Real>;
  }

  // `shift` is the row's log-sum-exp, or in a forward pass its running maximum.
  template <class X, class Shift, class Low = Real>
  JAXKNN_PORTABLE static X weight(X logit, Shift shift, Low lse_lo = 0) {
    return Math::exp(logit - shift, lse_lo);
  }
  // The same, of the logit `factor * x` in base 2: the scale and the shift cost one instruction.
  JAXKNN_PORTABLE static float folded_weight(float x, float factor, float shift) {
    static_assert(kBare);
    return Math::exp2(Math::times_plus(x, factor, -shift));
  }
  template <class X, class Gradient, class Delta>
  JAXKNN_PORTABLE static X d_logit(X weight, Gradient d_weight, Delta delta) {
    return weight * (d_weight - delta);
  }

 private:
  JAXKNN_PORTABLE bool modifies() const { return !kBare && score_mod.applies(); }
};

}  // namespace jaxknn
