// Writes zeros for the edges that no row holds. Threads stride over them, and exchange nothing.
#include "common/empty_edges.h"

#include "cuda/backend.h"
#include "cuda/device/launch.cuh"

namespace jaxknn::gpu {

__global__ void clear_edges_kernel(const __grid_constant__ ClearEmptyEdges clear) {
  clear(blockIdx.x, blockIdx.y * blockDim.x + threadIdx.x, gridDim.y * blockDim.x);
}

void clear_empty_edges(Pass pass, const Problem& p, const Edges& edges, Stream stream) {
  const Grid grid(p.batch.size, smaller(edges.pairs / 1024 + 1, 512), 256);
  ClearEmptyEdges::for_each(pass, p, edges, [&](const ClearEmptyEdges& clear) {
    launch(clear_edges_kernel, grid, stream, clear);
  });
}

}  // namespace jaxknn::gpu
