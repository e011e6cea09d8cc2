#pragma once

#include "cuda/device/grid.h"
#include "cuda/device/ptx.cuh"

namespace jaxknn::gpu {

// Turns `count` numbers into `first` plus the sum of those before each. For one whole warp.
JAXKNN_DEVICE void exclusive_scan(int* numbers, int count, int first) {
  const int lane = threadIdx.x % kWarpSize;
  for (int base = 0; base < count; base += kWarpSize) {
    const int own = base + lane < count ? numbers[base + lane] : 0;
    int sum = own;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int before = shuffle(sum, larger(lane - distance, 0));
      if (lane >= distance) sum += before;
    }
    if (base + lane < count) numbers[base + lane] = first + sum - own;
    first += shuffle(sum, kWarpSize - 1);
  }
}

}  // namespace jaxknn::gpu
