// Sums and searches that a whole warp does together.
#pragma once

#include "cuda/device/grid.h"
#include "cuda/device/ptx.cuh"

namespace jaxknn::gpu {

JAXKNN_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// Over this lane and those before it.
JAXKNN_DEVICE int inclusive_sum(int number) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = shuffle(number, larger(lane_index() - distance, 0));
    if (lane_index() >= distance) number += before;
  }
  return number;
}

// Turns `count` numbers into `first` plus the sum of those before each.
JAXKNN_DEVICE void exclusive_scan(int* numbers, int count, int first) {
  for (int at = lane_index(); at < ceil_div(count, kWarpSize) * kWarpSize; at += kWarpSize) {
    const int own = at < count ? numbers[at] : 0, sum = inclusive_sum(own);
    if (at < count) numbers[at] = first + sum - own;
    first += shuffle(sum, kWarpSize - 1);
  }
}

// The same as `first_where`, with a guess from each lane.
template <class Holds>
JAXKNN_DEVICE int warp_first_where(int low, int high, Holds holds) {
  while (low < high) {
    const int step = ceil_div(high - low, kWarpSize), guess = low + (lane_index() + 1) * step - 1;
    low = smaller(low + step * count_bits(warp_ballot(guess < high && !holds(guess))), high);
    high = smaller(low + step - 1, high);
  }
  return low;
}

}  // namespace jaxknn::gpu
