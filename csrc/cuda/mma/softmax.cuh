// The online softmaxes of a lane's two rows, for the forward kernels on the tensor cores.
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

// A pair's number x has the weight 2^(factor * x), for a positive factor.
class RowSoftmaxes {
 public:
  JAXKNN_DEVICE explicit RowSoftmaxes(float factor) : factor_(factor) {}

  // For a whole warp, before it weighs `x`.
  template <class Numbers, class Sums>
  JAXKNN_DEVICE void follow(Numbers& x, Sums& sums) {
    float top[2] = {x[0], x[2]};
#pragma unroll
    for (int i = 1; i < Numbers::kSize; ++i) {
      if (i != 2) top[Tile::row(i)] = fmax(top[Tile::row(i)], x[i]);
    }
    // A row that has met nothing yet gives NaN, which does not count.
    const float rise = fmax(top[0] - row_max_[0], top[1] - row_max_[1]) * factor_;
    if (!warp_any(rise >= slack_)) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      top[h] = fmax(top[h], shuffle_xor(top[h], 1));
      top[h] = fmax(fmax(top[h], row_max_[h]), shuffle_xor(top[h], 2));
      const float decay = power_of_two((row_max_[h] - fmax(top[h], kLowest<float>)) * factor_);
      row_sum_[h] *= decay, sums.scale(h, decay), row_max_[h] = top[h];
      offset_[h] = row_max_[h] == kMinusInfinity<float> ? 0 : row_max_[h] * factor_;
    }
    // The rounding error of a huge offset would show in the weights. Every later call comes here.
    seldom(warp_ballot(fmax(fabs(offset_[0]), fabs(offset_[1])) > kHugeLogit), [&] {
#pragma unroll
      for (int i = 0; i < Numbers::kSize; ++i) x[i] -= fmax(row_max_[Tile::row(i)], kLowest<float>);
      offset_[0] = offset_[1] = 0, slack_ = kMinusInfinity<float>;
    });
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
    write(token, RowSoftmax<Math, float>{second ? row_max_[1] : row_max_[0],
                                         second ? row_sum_[1] : row_sum_[0]});
  }

 private:
  const float factor_;
  float slack_ = 7;  // weights may reach 2^slack before a maximum moves, so that rescaling is rare
  float row_max_[2] = {kMinusInfinity<float>, kMinusInfinity<float>};
  float offset_[2] = {}, row_sum_[2] = {};
};

}  // namespace jaxknn::gpu
