// Finishes the sort of a match's queries by their window's corner, with a thread for each entry.
#include "cuda/backend.h"
#include "cuda/device/launch.cuh"

namespace jaxknn::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void complete_cells_kernel(const __grid_constant__ Problem p,
                                      const __grid_constant__ Match match, const int blocks) {
  match.complete(p, blockIdx.x / blocks, int64_t{kThreads} * (blockIdx.x % blocks) + threadIdx.x);
}

}  // namespace

void sort_cells(const Problem& p, const Match& match, Stream stream) {
  Backend(stream).transpose(match.sorting(p));
  const int blocks = larger(p.queries, p.keys) / kThreads + 1;
  launch(complete_cells_kernel, Grid(int64_t{p.batch.size} * blocks, 1, kThreads), stream, p, match,
         blocks);
}

}  // namespace jaxknn::gpu
