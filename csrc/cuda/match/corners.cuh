// The four softmaxes of one query, each over its corner's sub-window.
//
// They share one shift, so that a slot takes one exponential. If that leaves a corner's sum too
// small or large to be accurate, the warp sweeps twice more: for a shift of each corner's own, and
// for the sums. Its other queries keep their shift, and so their bits.
#pragma once

#include "cuda/match/sweep.cuh"

namespace jaxknn::gpu {

template <class L>
struct Corners {
  using Real = typename L::Real;
  using Bare = Hooks<Math, Real, true>;
  struct Slot {
    Real logit, number;
  };

  Real shift[kCorners];
  Real factor[kCorners];  // a weight is this times exp(logit - shift)
  Real mean[kCorners];    // of the slots' numbers
  bool are_apart = false;

  // `slot_of(block, is_known)` gives this lane's Slot, and is told whether it has given it before.
  template <class Row, class SlotOf>
  JAXKNN_DEVICE Corners(const Row& row, SlotOf slot_of) {
    Real sum[kCorners];
    bool fits = row.size > kCorners;  // a lone slot needs the term 1 for a gradient of exactly 0
#pragma unroll 1
    for (int attempt = 0;; ++attempt, are_apart = true) {
      each([&](int c) { sum[c] = mean[c] = 0; });
      sweep<L>(row, [&](const SlotBlock<L>& block) {
        const Slot slot = slot_of(block, are_apart);
        if (block.number == 0 && !are_apart) {
          const Real first = fmax(max_over_links<L>(slot.logit), kLowest<Real>);
          each([&](int c) { shift[c] = first; });
        }
        for_each(block, slot.logit, [&](int c, Real term) {
          sum[c] += term, mean[c] = fma(term, slot.number, mean[c]);
          if (are_apart && !fits) shift[c] = fmax(shift[c], slot.logit);
        });
      });
      if (attempt == 1) {
        each([&](int c) { shift[c] = max_over_links<L>(shift[c]); }), fits = true;
        continue;
      }
      each([&](int c) {
        sum[c] = sum_over_links<L>(sum[c]);
        fits &= sum[c] > Real{0x1p-32} && sum[c] < Real{0x1p32};
      });
      if (attempt == 2 || warp_all(fits)) break;
      if (!fits) each([&](int c) { shift[c] = kLowest<Real>; });
    }
    each([&](int c) {
      const Real inverse = RowSoftmax<Math, Real>{shift[c], sum[c]}.normalizer();
      factor[c] = row.spot.share(c) * inverse, mean[c] *= inverse;
    });
  }

  // Until then, each lane has its own links' part of the means.
  JAXKNN_DEVICE void join_means() {
    each([&](int c) { mean[c] = sum_over_links<L>(mean[c]); });
  }

  // Calls `body(c, exp(logit - shift[c]))` for the corners that have this lane's slot.
  template <class Body>
  JAXKNN_DEVICE void for_each(const SlotBlock<L>& block, Real logit, Body body) const {
    if (are_apart) {
      return each([&](int c) {
        if (block.is_in(c)) body(c, Bare::weight(logit, shift[c]));
      });
    }
    const Real term = Bare::weight(logit, shift[0]);
    each([&](int c) {
      if (block.is_in(c)) body(c, term);
    });
  }

 private:
  template <class Body>
  JAXKNN_DEVICE static void each(Body body) {
#pragma unroll
    for (int c = 0; c < kCorners; ++c) body(c);
  }
};

}  // namespace jaxknn::gpu
