// A thread takes a few features of one pair through all the heads, and exchanges nothing.
#include "common/feature_gradients.h"

#include "cuda/backend.h"
#include "cuda/device/element.cuh"
#include "cuda/device/launch.cuh"

namespace jaxknn::gpu {
namespace {

constexpr int kThreads = 256;

template <class Column>
__global__ void __launch_bounds__(kThreads)
    feature_gradients_kernel(const __grid_constant__ FeatureGradients task, const Divisor blocks,
                             const int block_pairs) {
  int entry = blockIdx.x, pair = threadIdx.x;
  const int first = blocks.divide(entry) * block_pairs, part = task.parts.divide(pair);
  if (pair < smaller(block_pairs, task.pairs - first))
    task.write<Column>(entry, first + pair, part, [](Column x) { return widen(x); });
}

}  // namespace

void write_feature_gradients(const Problem& p, const Geometry& geometry, Stream stream) {
  FeatureGradients::if_wanted(p, geometry, [&](const FeatureGradients& task) {
    const int block_pairs = kThreads / task.parts.value(),
              blocks = ceil_div(task.pairs, block_pairs);
    launch(p.dtype == DType::kBFloat16 ? feature_gradients_kernel<BFloat16>
                                       : feature_gradients_kernel<float>,
           Grid(int64_t{p.batch.size} * blocks, 1, kThreads), stream, task, Divisor(blocks),
           block_pairs);
  });
}

}  // namespace jaxknn::gpu
