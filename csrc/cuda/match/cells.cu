#include "cuda/device/launch.cuh"
#include "cuda/match/match.h"

namespace jaxknn::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void arrange_cells_kernel(const __grid_constant__ Match match, const int queries,
                                     const int blocks) {
  const int entry = blockIdx.x / blocks;
  const int64_t position = int64_t{kThreads} * (blockIdx.x % blocks) + threadIdx.x;
  if (position >= queries) return;
  match.sorted_cells.at<int>(entry)[position] =
      match.cells.at<const int>(entry)[match.cell_order.at<const int>(entry)[position]];
}

}  // namespace

void sort_cells(const Problem& p, const Match& match, Stream stream) {
  Backend(stream).transpose(match.sorting(p));
  const int blocks = ceil_div(p.queries, kThreads);
  launch(arrange_cells_kernel, Grid(int64_t{p.batch.size} * blocks, 1, kThreads), stream, match,
         p.queries, blocks);
}

}  // namespace jaxknn::gpu
