// How the `mma` kernels divide a block among its warps.
#pragma once

namespace jaxknn::gpu {

inline constexpr int kPatchTokens = 16;
inline constexpr int kStepTokens = 16;
// For each warp of a head-dim split: two tiles of dot products, and a barrier.
inline constexpr int kExchangeBytes = 2048 + 16;

struct WarpPlan {
  int warps, warp_bits;  // of a head-dim split
  int dim_splits, split_columns;
  int exchange_start;
  int split_bytes;  // the shared memory of a head-dim split
};

}  // namespace jaxknn::gpu
