// Spares the tensor-core kernels the tiles of other documents and of padding.
#pragma once

#include "cuda/device/grid.h"
#include "cuda/device/ptx.cuh"
#include "geometry/window.h"

namespace jaxknn::gpu {

// For a whole warp, on a sequence. Gives `halo` without the tokens at its ends whose labels lie
// outside the range of those in `own`.
JAXKNN_DEVICE Interval narrowed(const WindowAxis& axis, const Line& line, Side side, MaskMod mask,
                                Interval own, Interval halo) {
  const int lane = threadIdx.x % kWarpSize;
  // The shuffles show that all lanes agree.
  const int count = shuffle(own.size(), 0);
  halo = {shuffle(halo.begin, 0), shuffle(halo.end, 0)};
  uint32_t lowest = UINT32_MAX;
  int highest = -1;
#pragma unroll 2
  for (int first = 0; first < count; first += kWarpSize) {
    const int label =
        mask.own[axis.index(side, line, own.begin + smaller(first + lane, count - 1))];
    lowest = smaller<uint32_t>(lowest, label), highest = larger(highest, label);
  }
  lowest = warp_min(lowest), highest = warp_max(highest);
  if (highest < 0) return {halo.begin, halo.begin};

  constexpr int kInFlight = 4;
#pragma unroll 1
  for (int step = 1; step >= -1; step -= 2) {
    const int first = step > 0 ? halo.begin : halo.end - 1, size = halo.size();
    uint32_t unmet = size;
#pragma unroll 1
    for (int done = 0; done < static_cast<int>(unmet); done += kInFlight * kWarpSize) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = smaller(done + i * kWarpSize + lane, size - 1);
        const uint32_t label = mask.others[axis.index(opposite(side), line, first + step * at)];
        if (label - lowest <= highest - lowest) unmet = smaller<uint32_t>(unmet, at);
      }
      unmet = warp_min(unmet);
    }
    halo.begin += step > 0 ? unmet : 0, halo.end -= step > 0 ? 0 : unmet;
  }
  return halo;
}

}  // namespace jaxknn::gpu
