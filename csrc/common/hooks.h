// Each place where an option enters attention, with its derivative: the score, the mask and the
// weight. All kernels call these, on the CPU and on the GPU. jaxknn/reference/hooks.py is their
// twin.
//
//   score = q . k, or with a pair's own rows or an additive score, the sum of ScoreTerm::value
//   logit = score_mod(scale * score) + bias, or -inf where the mask hides the pair
//   weight = exp(logit - logsumexp)
//   output = sum of weight * weight_mod(slot) * value
//
// `Math` is a backend's arithmetic, and `X` one of its numbers or a vector of them.
#pragma once

#include "common/numeric.h"

namespace jaxknn {

// One column's share of a score, and its derivatives. `key` includes the pair's own.
template <class X>
struct ScoreTerm {
  X value, by_query, by_key, by_vector;
};

struct DotScore {
  template <class X>
  JAXKNN_PORTABLE ScoreTerm<X> operator()(X query, X key, X) const {
    return {query * key, key, query, X{}};
  }
};

template <class Real>
struct AdditiveScore {
  Real negative_slope;

  template <class X>
  JAXKNN_PORTABLE ScoreTerm<X> operator()(X query, X key, X vector) const {
    const X sum = query + key, slope = sum < 0 ? X{} + negative_slope : X{} + 1;
    return {vector * slope * sum, vector * slope, vector * slope, slope * sum};
  }
};

// The step between the scaled score and the bias, like FlashAttention's `score_mod`: a soft cap.
struct ScoreMod {
  bool applies = false;
  Setting cap, inverse;

  static ScoreMod of(double cap) { return {true, Setting(cap), Setting(1 / cap)}; }

  // Under a cap of 1, to which a kernel may reduce any other.
  template <class Math, class X>
  JAXKNN_PORTABLE static X unit_value(X x) {
    return Math::tanh(x);
  }
  template <class Math, class X>
  JAXKNN_PORTABLE static X unit_slope(X x) {
    const X y = Math::tanh(x);
    return 1 - y * y;
  }

  template <class Math, class Real, class X>
  JAXKNN_PORTABLE X value(X x) const {
    return Math::times(cap.as<Real>(), unit_value<Math>(x * inverse.as<Real>()));
  }
  template <class Math, class Real, class X>
  JAXKNN_PORTABLE X slope(X x) const {
    return unit_slope<Math>(x * inverse.as<Real>());
  }
};

// The factor of each weight after the softmax: dropout. A row has one random seed, which is hashed
// with the slot's number, so nothing is stored for a pair.
struct WeightMod {
  bool applies = false;
  Setting threshold, gain;

  static WeightMod of(double rate) {
    return {true, Setting(std::floor(rate * (1 << 24))), Setting(1 / (1 - rate))};
  }

  // `Word` is uint32_t, or a vector of them.
  template <class Math, class Real, class X, class Word>
  JAXKNN_PORTABLE X factor(Word seed, Word slot) const {
    const X drawn = Math::template convert<X>(scramble(seed + slot * kGoldenRatio) >> 8);
    return drawn < threshold.as<Real>() ? X{} : X{} + gain.as<Real>();
  }
};

// A call to which either applies is given to no bare kernel.
struct Mods {
  ScoreMod score;
  WeightMod weight;

  JAXKNN_PORTABLE bool apply() const { return score.applies || weight.applies; }
};

// Which of a window's pairs count in one batch entry, like FlashAttention's `mask_mod`: those whose
// tokens have equal *labels*. A hidden key has -1 and a padded query -2, so neither meets anything.
struct MaskMod {
  const int *own, *others;  // of a pass's own side and of the other; or both null

  JAXKNN_PORTABLE int label(int token) const { return own ? own[token] : 0; }
  JAXKNN_PORTABLE bool shows(int label, int other) const {
    return !others || others[other] == label;
  }
};

// One batch entry's hooks. In a bare kernel they compile to one fused multiply-add for each logit.
// Every pass uses the same expressions, so that all of them round alike.
template <class Math, class Real, bool kBare = false>
struct Hooks {
  Mods mods;
  Real scale;

  // Calls `body` with bare hooks if those do the same, so that a whole tile costs one branch.
  template <class Body>
  JAXKNN_PORTABLE void specialized(Body body) const {
    if constexpr (!kBare) {
      if (mods.apply()) return body(*this);
    }
    body(Hooks<Math, Real, true>{{}, scale});
  }

  template <class X>
  JAXKNN_PORTABLE X logit(X score) const {
    const X scaled = Math::times(scale, score);
    return modifies() ? mods.score.template value<Math, Real>(scaled) : scaled;
  }
  template <class X>
  JAXKNN_PORTABLE X logit(X score, X bias) const {
    return modifies() ? logit(score) + bias : Math::times_plus(scale, score, bias);
  }

  // A function that multiplies by the logit's derivative in the scaled score, and keeps a 0.
  // Kernels leave the scale to their sums.
  template <class X>
  JAXKNN_PORTABLE auto slope(X score) const {
    const bool applies = modifies();
    const X by = applies ? mods.score.template slope<Math, Real>(Math::times(scale, score)) : X{};
    return [applies, by](X x) {
      if (!applies) return x;
      return x == 0 ? x : x * by;
    };
  }

  JAXKNN_PORTABLE bool drops() const { return !kBare && mods.weight.applies; }
  // If so, it multiplies the weight in the output, and that weight's cotangent.
  template <class X = Real, class Word>
  JAXKNN_PORTABLE X dropout(Word seed, Word slot) const {
    return mods.weight.template factor<Math, Real, X>(seed, slot);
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
  JAXKNN_PORTABLE bool modifies() const { return !kBare && mods.score.applies; }
};

}  // namespace jaxknn
