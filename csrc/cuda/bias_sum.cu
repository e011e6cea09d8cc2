// Adds up the parts of a position bias's gradient. Each warp leaves its sums in shared memory, and
// after one block barrier the first adds them in order.
#include "cuda/backend.h"

#include "cuda/device/launch.cuh"
#include "cuda/device/ptx.cuh"

namespace jaxknn::gpu {
namespace {

// A block takes a warp's worth of one head's entries, and each of its warps some of the parts.
template <class Real>
__global__ void __launch_bounds__(1024) sum_kernel(const BiasParts parts, Real* result) {
  const int runs = ceil_div(parts.offsets, kWarpSize), strip = blockIdx.x / runs;
  const int offset = blockIdx.x % runs * kWarpSize + threadIdx.x % kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  const Real* first = parts.at<Real>(0, strip, 0) + smaller(offset, parts.offsets - 1);
  Real sum = 0;
#pragma unroll 4
  for (int part = threadIdx.x / kWarpSize; part < parts.count; part += warps) {
    sum += first[int64_t{part} * parts.offsets];
  }
  Real* const sums = shared_memory<Real>();
  sums[threadIdx.x] = sum;
  sync_block();
  if (threadIdx.x >= kWarpSize || offset >= parts.offsets) return;
  for (int warp = 1; warp < warps; ++warp) sum += sums[warp * kWarpSize + threadIdx.x];
  result[int64_t{strip} * parts.offsets + offset] = sum;
}

}  // namespace

void sum_bias_parts(const Problem& p, const BiasParts& parts, Stream stream) {
  const int threads = smaller(ceil_div(parts.count, 4), 32) * kWarpSize;
  const int64_t blocks = int64_t{p.batch.size} * p.heads * ceil_div(parts.offsets, kWarpSize);
  with_float_type(p.dtype, [&](auto element) {
    using Real = RealOf<decltype(element)>;
    launch(sum_kernel<Real>, Grid(blocks, 1, threads, threads * sizeof(Real)), stream, parts,
           p.d_position_bias.at<Real>(0));
  });
}

}  // namespace jaxknn::gpu
