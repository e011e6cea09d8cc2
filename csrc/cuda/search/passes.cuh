// The search kernels' launches.
//
// The steps of search/steps.h run in `each_kernel`, whose threads are independent.
#pragma once

#include "cuda/choice.h"
#include "cuda/search/leaf_scan.cuh"
#include "cuda/search/merge_sort.cuh"
#include "cuda/search/packets.cuh"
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

// A warp takes a node, and a lane a child.
template <class Real, int kDim>
struct BuildNodes {
  Tree<Real, kDim> trees;
  int level;

  JAXKNN_DEVICE void operator()(int cloud, int child) const {
    const Tree<Real, kDim> tree = trees[cloud];
    auto bounds = tree.child_bounds(level, child);
#pragma unroll
    for (int mask = 1; mask < kWarpSize; mask *= 2) {
      auto other = bounds;
#pragma unroll
      for (int a = 0; a < kDim; ++a)
        other.low[a] = shuffle_xor(other.low[a], mask),
        other.high[a] = shuffle_xor(other.high[a], mask);
      bounds.join(other);
    }
    bounds.lowest = warp_min(bounds.lowest);
    if (lane_index() == 0) tree.set_bounds(level, child / kFan, bounds);
  }
};

struct Device {
  Stream stream;
  bool in_packets;

  template <class Body>
  void for_each(int clouds, int count, const Body& body) const {
    const int threads = count < 128 ? kWarpSize : 128, blocks = ceil_div(count, threads);
    launch(each_kernel<Body>, Grid(int64_t{clouds} * blocks, 1, threads), stream, body, count,
           Divisor(blocks));
  }

  template <class Real, int kDim>
  void build(const Tree<Real, kDim>& trees, int clouds, int level) const {
    for_each(clouds, trees.size(level) * kFan, BuildNodes<Real, kDim>{trees, level});
  }

  template <class Item>
  void sort(Item* items, Item* spare, int clouds, int count) const {
    sort_clouds(items, spare, clouds, count, stream);
  }

  template <class Real, int kDim>
  void neighbors(const Search& s, const Located<Real, kDim>& located,
                 const Cloud<Real>& queries) const {
    if (s.width > kWarpSize) {
      return find(descent_kernel<Real, kDim, ListSelection<Real>, false>, 1, list_bytes<Real>(s), s,
                  located, queries);
    }
    if constexpr (sizeof(Real) == 4 && kDim == 3) {
      if (!s.box && !s.radius) return few_neighbors<true>(s, located, queries);
    }
    few_neighbors<false>(s, located, queries);
  }

  template <bool kPlain, class Real, int kDim>
  void few_neighbors(const Search& s, const Located<Real, kDim>& located,
                     const Cloud<Real>& queries) const {
    if constexpr (std::is_same_v<Tree<Real, kDim>, Tree<float, 3>>) {
      if (in_packets) return find_in_packets<kPlain>(s, located, stream);
    }
    find(descent_kernel<Real, kDim, LaneSelection<Real>, kPlain>, 1, 0, s, located, queries);
  }

  template <class Real>
  void neighbors(const Search& s, const Cloud<Real>& clouds, const Cloud<Real>& queries) const {
    if (s.width > kWarpSize) {
      return find(scan_kernel<Real>, kWarpQueries, kWarpQueries * list_bytes<Real>(s), s, clouds,
                  queries);
    }
    // Each warp selects for itself, so more of them than fill the device would only add work.
    const DeviceInfo device = this_device();
    const int blocks = ceil_div(s.query_count, kFan), bytes = LeafScan<Real>::warp_bytes(s.width);
    const int64_t all_blocks = int64_t{s.batch.size} * blocks;
    const int most = smaller(smaller(clouds.pitch / 128, device.shared_bytes / bytes), 16);
    const int spare =
        static_cast<int>(16 * device.multiprocessors / larger<int64_t>(all_blocks, 1));
    const int warps = larger(smaller(spare, most), 1);
    launch(leaf_scan_kernel<Real>, Grid(all_blocks, 1, warps * kWarpSize, warps * bytes), stream, s,
           clouds, queries, Divisor(blocks));
  }

  template <class Real>
  static int list_bytes(const Search& s) {
    return s.width * sizeof(Candidate<Real>);
  }

  template <class Kernel, class Points, class Real>
  void find(Kernel kernel, int warp_queries, int warp_bytes, const Search& s, const Points& points,
            const Cloud<Real>& queries) const {
    const int warps = clamp(48 * 1024 / (warp_bytes + 1), 1, 4);
    const int blocks = ceil_div(s.query_count, warps * warp_queries);
    const Grid grid(int64_t{s.batch.size} * blocks, 1, warps * kWarpSize, warps * warp_bytes);
    launch(kernel, grid, stream, s, points, queries, Divisor(blocks));
  }

  template <class Points, class Real>
  void sample(const Search& s, const Points& points, const SampleState<Real>& states) const {
    const int warps =
        clamp(ceil_div(s.point_count, kHeldPoints * kWarpSize), 1, kSampleThreads / kWarpSize);
    const int blocks =
        smaller(states.runs, ceil_div(2 * this_device().multiprocessors, s.batch.size));
    const Grid grid(s.batch.size, blocks, warps * kWarpSize, 2 * warps * sizeof(Proposal<Real, 8>));
    launch(sample_kernel<Real, Points, false>, grid, stream, s, points, states);
    launch(sample_kernel<Real, Points, true>, grid, stream, s, points, states);
  }
};

}  // namespace

Choice launch_search(const Search& s, const Arena& arena, Stream stream) {
  const Choice choice = choose(s, this_device().multiprocessors);
  run_search(s, arena, Device{stream, choice.family == Family::kTreePackets});
  return choice;
}

}  // namespace jaxknn::gpu
