// Transposes small tables in one launch, with a counting sort in shared memory.
//
//   place = slots with smaller keys + those of this key in earlier warps + its rank in this warp
//
// Block barriers separate five phases: clear, count, sum over warps, scan over keys, and place.
#pragma once

#include "cuda/choice.h"
#include "cuda/device/launch.cuh"
#include "cuda/device/prefix_sum.cuh"

namespace jaxknn::gpu {

// A block reads a whole table and places the slots of a range of its keys. Each warp takes a run
// of slots and has counters of its own, which keeps the sort stable.
struct Counting {
  int parts;       // blocks for each table
  int block_keys;  // keys for each block
  int warp_pairs;  // slots for each warp, a multiple of its lanes

  __host__ __device__ int shared_ints(int warps) const { return (warps + 1) * block_keys + 1; }
};

__global__ void __launch_bounds__(1024)
    counting_kernel(const Transposition t, const Counting plan) {
  const int64_t table = blockIdx.x / plan.parts;
  const int first_key = blockIdx.x % plan.parts * plan.block_keys;
  const int keys = smaller(plan.block_keys, t.keys + 1 - first_key);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  int* const starts = shared_memory<int>();       // [block_keys]
  int* const earlier = starts + plan.block_keys;  // slots whose keys belong to earlier blocks
  int* const counters = earlier + 1;              // [warps, block_keys]
  int* const own_counters = counters + warp * plan.block_keys;

  // Gives each of the warp's slots in order, with its key counted from the block's first.
  const auto for_each_pair = [&](auto visit) {
    constexpr int kAhead = 8;
    const int* indices = t.indices + table * t.pairs;
    const int end = smaller((warp + 1) * plan.warp_pairs, t.pairs);
    for (int base = warp * plan.warp_pairs; base < end; base += kAhead * kWarpSize) {
      int key[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int pair = base + i * kWarpSize + lane;
        key[i] = pair < end ? sort_key(indices[pair], t.keys) - first_key : keys;
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) visit(base + i * kWarpSize + lane, key[i]);
    }
  };

  for (int i = threadIdx.x; i < plan.shared_ints(warps); i += blockDim.x) starts[i] = 0;
  sync_block();
  int before = 0;
  for_each_pair([&](int, int key) {
    before += key < 0;
    if (in_range(key, keys)) atomic_add(own_counters + key, 1);
  });
  before = warp_sum(before);
  if (lane == 0) atomic_add(earlier, before);
  sync_block();

  for (int key = threadIdx.x; key < keys; key += blockDim.x) {
    int sum = 0;
    for (int* counter = counters + key; counter < counters + warps * plan.block_keys;
         counter += plan.block_keys) {
      const int count = *counter;
      *counter = sum;
      sum += count;
    }
    starts[key] = sum;
  }
  sync_block();
  if (warp == 0) exclusive_scan(starts, keys, *earlier);
  sync_block();

  int* offsets = t.offsets + table * (t.keys + 1) + first_key;
  for (int key = threadIdx.x; key < keys; key += blockDim.x) offsets[key] = starts[key];
  int* order = t.order + table * t.pairs;
  for_each_pair([&](int pair, int key) {
    const bool mine = in_range(key, keys);
    const uint32_t peers = warp_match(mine ? key : -1);
    const int rank = count_bits(peers & ((1u << lane) - 1));
    const int placed = mine ? own_counters[key] : 0;
    sync_warp();
    if (mine && rank == 0) own_counters[key] = placed + count_bits(peers);
    sync_warp();
    if (mine) order[starts[key] + placed + rank] = pair;
  });
}

inline void transpose_by_counting(const Transposition& t, Stream stream) {
  const int buckets = t.keys + 1;
  const int parts = larger(ceil_div(buckets, kCountingBlockKeys),
                           smaller(this_device().multiprocessors / t.tables, 32));
  const int warps = smaller(t.pairs / 256 + 1, 32);
  Counting plan;
  plan.block_keys = ceil_div(buckets, parts);
  plan.parts = ceil_div(buckets, plan.block_keys);
  plan.warp_pairs = ceil_div(t.pairs, warps * kWarpSize) * kWarpSize;
  const Grid grid(int64_t{t.tables} * plan.parts, 1, warps * kWarpSize,
                  plan.shared_ints(warps) * sizeof(int));
  launch(counting_kernel, grid, stream, t, plan);
}

}  // namespace jaxknn::gpu
