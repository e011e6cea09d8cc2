// The search kernels' launches.
//
// The steps of search/steps.h run in `each_kernel`, whose threads are independent.
#pragma once

#include "cuda/choice.h"
#include "cuda/search/directions.cuh"
#include "cuda/search/images.cuh"
#include "cuda/search/leaf_scan.cuh"
#include "cuda/search/merge_sort.cuh"
#include "cuda/search/packets.cuh"
#include "cuda/search/sample.cuh"
#include "cuda/search/scan.cuh"
#include "cuda/search/sieve.cuh"
#include "cuda/search/survivors.cuh"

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
  static constexpr bool kHasFilter = true;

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
    if constexpr (sizeof(Real) == 4 && kDim == 3) {
      if (!s.box && !s.radius && !s.last_points) return descend_all<true>(s, located, queries);
    }
    descend_all<false>(s, located, queries);
  }

  template <bool kPlain, class Real, int kDim>
  void descend_all(const Search& s, const Located<Real, kDim>& located,
                   const Cloud<Real>& queries) const {
    if (s.width > kWarpSize) {
      return find(descent_kernel<Real, kDim, ListSelection<Candidate<Real>>, kPlain>, 1,
                  list_bytes<Candidate<Real>>(s), s, located, queries);
    }
    if constexpr (std::is_same_v<Tree<Real, kDim>, Tree<float, 3>>) {
      if (in_packets) return find_in_packets<kPlain>(s, located, stream);
    }
    find(descent_kernel<Real, kDim, LaneSelection<Real>, kPlain>, 1, 0, s, located, queries);
  }

  template <class Real>
  void neighbors(const Search& s, const Scanned<Real>& scanned, const Cloud<Real>& queries) const {
    if (s.width > kWarpSize) {
      return find(scan_kernel<Real>, kWarpQueries, kWarpQueries * list_bytes<Candidate<Real>>(s), s,
                  scanned, queries);
    }
    // Each warp selects for itself, so more of them than fill the device would only add work.
    const DeviceInfo device = this_device();
    const int blocks = ceil_div(s.query_count, kFan), bytes = LeafScan<Real>::warp_bytes(s.width);
    const int64_t all_blocks = int64_t{s.batch.size} * blocks;
    const int most = smaller(smaller(scanned.clouds.pitch / 128, device.shared_bytes / bytes), 16);
    const int spare =
        static_cast<int>(16 * device.multiprocessors / larger<int64_t>(all_blocks, 1));
    const int warps = larger(smaller(spare, most), 1);
    launch(leaf_scan_kernel<Real>, Grid(all_blocks, 1, warps * kWarpSize, warps * bytes), stream, s,
           scanned, queries, Divisor(blocks));
  }

  // Gives the queries that are left to the exact kernels.
  template <class Real>
  const bool* filter(const Filter<Real>& f) const {
    const Search& s = f.s;
    for_each(s.clouds, s.dim, FindCenter<Real>{f});
    for_each(s.clouds, f.points.rows, RoundRows<Real>{f, false});
    for_each(s.has_queries ? s.batch.size : s.clouds, f.queries.rows, RoundRows<Real>{f, true});
    const auto side = [](const auto& of, bool is_shared) {
      return Sieve::Side{of.directions, of.terms, of.rows, is_shared};
    };
    Sieve sieve = {side(f.queries, s.clouds == 1 && !s.has_queries),
                   side(f.points, s.clouds == 1),
                   f.depth,
                   f.splits,
                   f.cosine_error(),
                   0,
                   f.blocks,
                   f.thresholds,
                   f.counts,
                   f.lists};
    const bool is_few = s.width <= kWarpSize;
    const auto rank = is_few ? survivors_kernel<Real, LaneSelection<Real>>
                             : survivors_kernel<Real, ListSelection<Candidate<Real>>>;
    const int bytes = is_few ? 0 : list_bytes<Candidate<Real>>(s), warps = warps_for(bytes);
    const int64_t all = int64_t{s.batch.size} * f.blocks;
    for (; sieve.first_block < all; sieve.first_block += f.chunk_blocks) {
      const int64_t blocks = smaller<int64_t>(f.chunk_blocks, all - sieve.first_block);
      const Grid grid(blocks, f.splits, kFilterTile, sizeof(SieveMemory));
      launch(sieve_kernel<false>, grid, stream, sieve);
      launch(threshold_kernel<24>, Grid(blocks * kWarpSize, 1, kFilterTile), stream, sieve,
             f.rank());
      launch(sieve_kernel<true>, grid, stream, sieve);
      launch(rank, Grid(blocks * kFilterTile / warps, 1, warps * kWarpSize, warps * bytes), stream,
             f, sieve.first_block);
    }
    return f.is_left;
  }

  void images(const Crystals& crystals, const Tree<double, 3>& trees) const {
    const Search& s = crystals.s;
    const int bytes = list_bytes<Image>(s), warps = warps_for(bytes),
              blocks = ceil_div(s.point_count, warps);
    launch(images_kernel<ImageLanes>,
           Grid(int64_t{s.batch.size} * blocks, 1, warps * kWarpSize, warps * bytes), stream,
           crystals, trees, Divisor(blocks));
  }

  template <class Item>
  static int list_bytes(const Search& s) {
    return ListSelection<Item>::capacity(s.width) * sizeof(Item);
  }
  static int warps_for(int warp_bytes) {
    return warp_bytes <= 8192 ? 4 : warp_bytes <= 16384 ? 2 : 1;
  }

  template <class Kernel, class Points, class Real>
  void find(Kernel kernel, int warp_queries, int warp_bytes, const Search& s, const Points& points,
            const Cloud<Real>& queries) const {
    const int warps = warps_for(warp_bytes);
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
