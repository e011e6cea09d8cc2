// The softmaxes of a lane's two rows on the tensor cores. A bare kernel never forms its logits: it
// folds the scale into the exponent.
#pragma once

#include "cuda/mma/fragments.cuh"

namespace jaxknn::gpu {

using BareHooks = Hooks<Math, float, true>;

// Beyond this, a fused multiplication and subtraction would not cancel.
inline constexpr float kHugeLogit = 1024;

// Runs `body` if any lane has voted for it. As a loop it stays a branch; the assembler would
// predicate a plain `if`, and spend the time of its instructions on every step.
template <class Body>
JAXKNN_DEVICE void seldom(uint32_t votes, Body body) {
#pragma unroll 1
  for (; votes != 0; votes = warp_ballot(false)) body();
}

// In the backward pass a weight is 2^(score * factor - folded), where `folded` is the log-sum-exp
// in base 2. A huge one would not cancel, so there it is 0, and each score becomes its exponent
// first.
JAXKNN_DEVICE bool is_huge(float logsumexp) { return fabs(logsumexp) > kHugeLogit; }

JAXKNN_DEVICE float folded(float logsumexp) {
  return is_huge(logsumexp) ? 0 : product(logsumexp, kLog2E);
}

JAXKNN_DEVICE float exponent(float scale, float score, float logsumexp, float lse_lo) {
  const float logit = BareHooks{{}, scale}.logit(score);
  return (is_huge(logsumexp) ? logit - logsumexp - lse_lo : logit) * kLog2E;
}

// The forward pass splits the scale. Its sign goes into the scores, so that the largest has the
// largest logit.
JAXKNN_DEVICE float magnitude_of(float scale) { return scale == 0 ? 1 : fabs(scale); }
JAXKNN_DEVICE float sign_of(float scale) { return scale == 0 ? 0 : scale < 0 ? -1 : 1; }

// A pair's number times a positive `magnitude` is its logit.
class RowSoftmaxes {
 public:
  // The shuffle keeps the assembler from deriving the factor afresh for every use.
  JAXKNN_DEVICE explicit RowSoftmaxes(float magnitude)
      : magnitude_(magnitude), factor_(shuffle_xor(magnitude * kLog2E, 1)) {}

  // For a whole warp, before it weighs `x`.
  template <class Numbers, class Sums>
  JAXKNN_DEVICE void follow(Numbers& x, Sums& sums) {
    float top[2] = {x[0], x[2]};
#pragma unroll
    for (int i = 1; i < Numbers::kSize; ++i) {
      if (i != 2) top[Tile::row(i)] = fmax(top[Tile::row(i)], x[i]);
    }
    if (!warp_any((top[0] > limit_[0]) | (top[1] > limit_[1]))) return;
    float decay[2];
    const float slack = fmin(kSlack * reciprocal(factor_), 1e30f);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      top[h] = fmax(top[h], shuffle_xor(top[h], 1));
      top[h] = fmax(fmax(top[h], row_max_[h]), shuffle_xor(top[h], 2));
      decay[h] = power_of_two((row_max_[h] - fmax(top[h], kLowest<float>)) * factor_);
      row_max_[h] = top[h], limit_[h] = top[h] + slack;
      offset_[h] = row_max_[h] == kMinusInfinity<float> ? 0 : row_max_[h] * factor_;
    }
    // The rounding error of a huge offset would show in the weights. Every later call comes here.
    seldom(warp_ballot(fmax(fabs(offset_[0]), fabs(offset_[1])) > kHugeLogit), [&] {
#pragma unroll
      for (int i = 0; i < Numbers::kSize; ++i) x[i] -= fmax(row_max_[Tile::row(i)], kLowest<float>);
      offset_[0] = offset_[1] = 0, limit_[0] = limit_[1] = kMinusInfinity<float>;
    });
    // Before that branch, the assembler would copy the sums to scale them again inside it.
#pragma unroll
    for (int h = 0; h < 2; ++h) row_sum_[h] *= decay[h], sums.scale(h, decay[h]);
  }

  // Turns a number into its weight.
  template <class Numbers>
  JAXKNN_DEVICE void weigh(Numbers& x, int i) {
    x[i] = BareHooks::folded_weight(x[i], factor_, offset_[Tile::row(i)]);
    row_sum_[Tile::row(i)] += x[i];
  }

  template <class Sums>
  JAXKNN_DEVICE void normalize(Sums& sums) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      row_sum_[h] = sum_in_quad(row_sum_[h]);
      sums.scale(h, RowSoftmax<Math, float>{row_max_[h], row_sum_[h]}.normalizer());
    }
  }

  // After `normalize`, calls `write(token, softmax)` once in each quad for each real row.
  template <class Write>
  JAXKNN_DEVICE void for_own_row(const int (&tokens)[2], Write write) const {
    const bool second = threadIdx.x % 4 == 1;
    const int token = second ? tokens[1] : tokens[0];
    if (threadIdx.x % 4 >= 2 || token < 0) return;
    write(token, RowSoftmax<Math, float>{product(magnitude_, second ? row_max_[1] : row_max_[0]),
                                         second ? row_sum_[1] : row_sum_[0]});
  }

 private:
  static constexpr float kSlack = 7;  // weights may reach 2^kSlack, so that rescaling is rare

  const float magnitude_, factor_;
  float limit_[2] = {kMinusInfinity<float>, kMinusInfinity<float>};  // past which a maximum moves
  float row_max_[2] = {kMinusInfinity<float>, kMinusInfinity<float>};
  float offset_[2] = {}, row_sum_[2] = {};
};

}  // namespace jaxknn::gpu
