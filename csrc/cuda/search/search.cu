// The search kernels' launches.
#include "cuda/device/launch.cuh"
#include "cuda/device/sort.h"
#include "cuda/search/descent.cuh"
#include "cuda/search/sample.cuh"
#include "cuda/search/scan.cuh"

namespace jaxknn::gpu {
namespace {

template <class Body>
__global__ void each_kernel(const __grid_constant__ Body body, const int count,
                            const Divisor blocks) {
  int cloud = blockIdx.x;
  const int i = blocks.divide(cloud) * blockDim.x + threadIdx.x;
  if (i < count) body(cloud, i);
}

struct Device {
  Stream stream;

  template <class Body>
  void for_each(int clouds, int count, const Body& body) const {
    const int threads = count < 128 ? kWarpSize : 128, blocks = ceil_div(count, threads);
    launch(each_kernel<Body>, Grid(int64_t{clouds} * blocks, 1, threads), stream, body, count,
           Divisor(blocks));
  }

  template <class Item>
  void sort(Item* items, int clouds, int count, const Workspace& scratch) const {
    sort_items(items, clouds * count, scratch, stream);
  }

  template <class Real, int kDim>
  void neighbors(const Search& s, const Located<Real, kDim>& located,
                 const Cloud<Real>& queries) const {
    auto kernel = descent_kernel<Real, kDim, LaneSelection<Real>, false>;
    if constexpr (sizeof(Real) == 4 && kDim == 3) {
      if (!s.box && !s.radius) kernel = descent_kernel<Real, kDim, LaneSelection<Real>, true>;
    }
    if (s.width > kWarpSize) kernel = descent_kernel<Real, kDim, ListSelection<Real>, false>;
    find(kernel, 1, s, located, queries);
  }

  template <class Real>
  void neighbors(const Search& s, const Cloud<Real>& clouds, const Cloud<Real>& queries) const {
    constexpr int kQueries = 32 / sizeof(Real);
    if (s.width <= kWarpSize)
      return find(scan_kernel<Real, kQueries, LaneSelection<Real>>, kQueries, s, clouds, queries);
    find(scan_kernel<Real, 2, ListSelection<Real>>, 2, s, clouds, queries);
  }

  template <class Kernel, class Points, class Real>
  void find(Kernel kernel, int warp_queries, const Search& s, const Points& points,
            const Cloud<Real>& queries) const {
    const int list_bytes =
        s.width <= kWarpSize ? 0 : warp_queries * s.width * sizeof(Candidate<Real>);
    const int warps = clamp(48 * 1024 / (list_bytes + 1), 1, 4);
    const int blocks = ceil_div(s.query_count, warps * warp_queries);
    const Grid grid(int64_t{s.batch.size} * blocks, 1, warps * kWarpSize, warps * list_bytes);
    launch(kernel, grid, stream, s, points, queries, Divisor(blocks));
  }

  template <class Points, class Real>
  void sample(const Search& s, const Points& points, const SampleState<Real>& states) const {
    const int warps =
        clamp(ceil_div(s.point_count, kHeldPoints * kWarpSize), 1, kSampleThreads / kWarpSize);
    const int blocks =
        smaller(states.runs, ceil_div(2 * this_card().multiprocessors, s.batch.size));
    const Grid grid(s.batch.size, blocks, warps * kWarpSize, 2 * warps * sizeof(Farthest<Real>));
    launch(sample_kernel<Real, Points>, grid, stream, s, points, states);
  }
};

}  // namespace

void Backend::search(const Search& s) const { run_search(s, Device{stream_}); }

}  // namespace jaxknn::gpu
