// Where a block, its warps and a KV tile lie on the grid. All of it counts in places.
#pragma once

#include "cuda/mma/dim_splits.cuh"
#include "cuda/mma/labels.cuh"
#include "cuda/window_sm80/plan.h"

namespace jaxknn::gpu {

struct Box {
  Interval along[kAxes];

  JAXKNN_DEVICE int volume() const { return along[0].size() * along[1].size() * along[2].size(); }

  JAXKNN_DEVICE Box within(const Box& other) const {
    return {{along[0].within(other.along[0]), along[1].within(other.along[1]),
             along[2].within(other.along[2])}};
  }
};

// A Divisor that is cheap to make on the device. It is exact for numbers under 2^20.
class SmallDivisor {
 public:
  JAXKNN_DEVICE explicit SmallDivisor(int value)
      : value_(value), inverse_(reciprocal(static_cast<float>(value))) {}

  JAXKNN_DEVICE int divide(int& n) const {
    const int whole = n;
    n = static_cast<int>((whole + 0.5f) * inverse_);
    return whole - n * value_;
  }

 private:
  int value_;
  float inverse_;
};

// One box of tokens on `kSide`, as one warp of its block sees it.
template <Side kSide>
struct Site {
  const DimSplit dim_split;
  Window::Sublattice in;
  Box block, halo;      // the block's tokens, and what they meet
  Box patch, reach;     // the same for this warp; either may be empty
  int place[2][kAxes];  // of this lane's two rows
  int token[2];         // the same as tokens; negative past the grid's end

  JAXKNN_DEVICE Site(const Window& window, const PatchPlan& plan, const DimSplit& dim_split,
                     const int* frame, int box)
      : dim_split(dim_split) {
    const int warp = shuffle(dim_split.warp(), 0);
    bool inside[2] = {true, true};
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      const WindowAxis& axis = window.axes[a];
      const PatchPlan::Axis& cut = plan.axes[a];
      place[0][a] = place[1][a] = 0;
      block.along[a] = halo.along[a] = patch.along[a] = reach.along[a] = {0, 1};
      if (a < kAxes - 1 && axis.is_point() && cut.block == 1 && !frame) continue;

      int run = cut.boxes.divide(box);
      in[a] = window.line(frame, a, axis.dilation.divide(run));
      const Interval all = in[a].stored(kSide);
      const int begin = all.begin + run * cut.block;
      block.along[a] = Interval{begin, begin + cut.block}.within(all);
      halo.along[a] = axis.reach(kSide, block.along[a], in[a]);
      const int own = begin + (bit_field(warp, cut.warp_shift, cut.warp_bits) << cut.patch_bits);
      patch.along[a] =
          Interval{own, own + (1 << cut.patch_bits)}.within({own, in[a].real(kSide).end});
      reach.along[a] = axis.reach(kSide, patch.along[a], in[a]);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int row = threadIdx.x % kWarpSize / 4 + 8 * h;
        place[h][a] = own + bit_field(row, cut.inner_bits, cut.patch_bits);
        inside[h] &= place[h][a] < all.end;
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) token[h] = inside[h] ? window.token_at(kSide, in, place[h]) : -1;
  }

  JAXKNN_DEVICE void narrow(const Window& window, MaskMod mask) {
    constexpr int a = kAxes - 1;
    halo.along[a] = narrowed(window.axes[a], in[a], kSide, mask, block.along[a], halo.along[a]);
  }

  // A block lies past the end of a dilation group that is shorter than the first.
  JAXKNN_DEVICE bool empty() const { return block.volume() == 0; }

  // A bit for each of the patch's rows that, along one axis, meets a place in its reach.
  JAXKNN_DEVICE uint32_t rows_meeting(const Window& window, const PatchPlan& plan, int a,
                                      int other) const {
    const PatchPlan::Axis& cut = plan.axes[a];
    if (cut.patch_bits == 0) return 0xffff;
    const Interval rows =
        window.axes[a].reach(opposite(kSide), other, in[a]).within(patch.along[a]);
    const auto below = [&](int end) {
      return 1u << ((end - patch.along[a].begin) << cut.inner_bits);
    };
    return rows.size() > 0 ? (below(rows.end) - below(rows.begin)) * cut.repeat : 0;
  }

 private:
  JAXKNN_DEVICE static int bit_field(int value, int first, int count) {
    return value >> first & ((1 << count) - 1);
  }
};

}  // namespace jaxknn::gpu
