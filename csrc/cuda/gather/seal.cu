// Compares a neighborhood's arrays with their seal: see common/seal.h. Each warp leaves its part of
// the difference in shared memory, and after one block barrier all of them add the parts up.
#include "cuda/backend.h"
#include "cuda/device/launch.cuh"
#include "cuda/device/ptx.cuh"

namespace jaxknn::gpu {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;

// A block takes one part of one batch entry.
__global__ void seal_kernel(const __grid_constant__ Seal seal) {
  const int* const only_if = seal.arrays[blockIdx.y / seal.chunks].only_if;
  if (only_if && !*only_if) return;
  int* const sums = shared_memory<int>();
  const int lane = threadIdx.x % kWarpSize;
  const int own = warp_sum(seal.difference<16>(blockIdx.x, blockIdx.y, threadIdx.x, kThreads));
  if (lane == 0) sums[threadIdx.x / kWarpSize] = own;
  sync_block();
  if (warp_sum(lane < kWarps ? sums[lane] : 0) != 0) seal.spoil(blockIdx.x, threadIdx.x, kThreads);
}

}  // namespace

void check_seal(const Seal& seal, Stream stream) {
  launch(seal_kernel, Grid(seal.batch.size, seal.parts(), kThreads, kWarps * sizeof(int)), stream,
         seal);
}

}  // namespace jaxknn::gpu
