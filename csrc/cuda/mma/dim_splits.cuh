// Rows too wide for a warp's registers are cut into *head-dim splits* of columns.
//
// Each head-dim split has its own warps and its own copy of the plan's shared memory, and works
// like a block of its own. Only their dot products are added up.
#pragma once

#include "cuda/mma/fragments.cuh"
#include "cuda/mma/warps.h"

namespace jaxknn::gpu {

// A thread's place. Without head-dim splits, the whole block is the first.
struct DimSplit {
  int index;
  uint32_t thread, threads;
  Shared memory;

  JAXKNN_DEVICE static DimSplit whole() { return {0, threadIdx.x, blockDim.x, shared_start()}; }

  JAXKNN_DEVICE static DimSplit one_of(const WarpPlan& plan) {
    const uint32_t threads = plan.warps * kWarpSize;
    const int index = shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0) >> plan.warp_bits;
    const DimSplit dim_split = {index, threadIdx.x & (threads - 1), threads,
                                shared_start() + index * plan.split_bytes};
    if (index == 0 && dim_split.thread % kWarpSize == 0)
      make_barrier(dim_split.barrier(plan), plan.dim_splits * kWarpSize);
    sync_block();
    return dim_split;
  }

  JAXKNN_DEVICE int warp() const { return thread / kWarpSize; }

  // Of the warps that share a patch. Racecheck loses track of numbered barriers among block-wide
  // ones.
  JAXKNN_DEVICE Shared barrier(const WarpPlan& plan) const {
    return shared_start() + plan.exchange_start + warp() * kExchangeBytes + kExchangeBytes - 16;
  }

  // Replaces each tile with its sum over the head-dim splits, which all get the same bits.
  template <class... Tiles>
  JAXKNN_DEVICE void add_up(const WarpPlan& plan, Tiles&... tiles) const {
    constexpr int kHalfBytes = kWarpSize * sizeof(Words);
    static_assert(sizeof...(Tiles) * 2 * kHalfBytes < kExchangeBytes);
    const int own =
        plan.exchange_start + warp() * kExchangeBytes + thread % kWarpSize * sizeof(Words);
    const auto for_each_half = [&](Shared at, auto body) {
      ((body(tiles.at[0], shared_at<Words>(at)),
        body(tiles.at[1], shared_at<Words>(at + kHalfBytes)), at += 2 * kHalfBytes),
       ...);
    };
    arrive_and_wait(barrier(plan));
    for_each_half(memory + own, [](float (&half)[4], Words& words) {
      words = bit_cast<Words>(half);
      half[0] = half[1] = half[2] = half[3] = 0;
    });
    arrive_and_wait(barrier(plan));
#pragma unroll 1
    for (int other = 0; other < plan.dim_splits; ++other) {
      for_each_half(shared_start() + other * plan.split_bytes + own,
                    [](float (&half)[4], const Words words) {
#pragma unroll
                      for (int i = 0; i < 4; ++i) half[i] += bit_cast<float>(words.word[i]);
                    });
    }
  }
};

}  // namespace jaxknn::gpu
