// The l1 score of 16-bit rows and its gradient, without unpacking them.
#pragma once

#include "cuda/gather/packed.cuh"

namespace jaxknn::gpu {

// Minus the sum of |a - b|, as the sum of the smaller less the larger: neither is rounded.
template <class L>
JAXKNN_DEVICE float packed_l1(const Fragment<L>& own, const Gathered<L>& others,
                              const Lanes& lanes) {
  using T = typename L::Element;
  return own_sum<L>(lanes, [&](int first, float (&sums)[2]) {
    float c[4] = {};
#pragma unroll
    for (int i = 0; i < L::kSize / 2; ++i) {
      const uint32_t mine = own.word(i), a = others.fragment[first].word(i),
                     b = others.fragment[first + 1].word(i);
      mma(T{}, c,
          {packed_min(T{}, mine, a), packed_min(T{}, mine, b), packed_max(T{}, mine, a),
           packed_max(T{}, mine, b)},
          kOnes<T>, kOnes<T> | 0x80008000);
    }
    sums[0] = c[0], sums[1] = c[2];
  });
}

// The gradient of that in the own row.
template <class L>
JAXKNN_DEVICE void add_packed_signs(const Fragment<L>& own, const Gathered<L>& others,
                                    float d_score, Sum<L>& sum) {
#pragma unroll
  for (int link = 0; link < L::kInFlight; ++link) {
    const float step = shuffle_within<L::kInFlight>(d_score, link);
#pragma unroll
    for (int i = 0; i < L::kSize / 2; ++i) {
      add_signs(typename L::Element{}, sum.element[2 * i], sum.element[2 * i + 1], step,
                others.fragment[link].word(i), own.word(i));
    }
  }
}

}  // namespace jaxknn::gpu
