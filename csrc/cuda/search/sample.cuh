// Farthest point sampling. A block takes one cloud, with one barrier for each sample.
//
// Every piece of state is read only by the thread that wrote it.
#pragma once

#include "cuda/search/selection.cuh"

namespace jaxknn::gpu {

template <class Real>
__device__ __forceinline__ Farthest<Real> warp_farthest(const Farthest<Real>& own) {
  // As signed integers, the bits of distances and of -1 are in the order of their values.
  const auto bits = bit_cast<std::conditional_t<sizeof(Real) == 8, int64_t, int>>(own.squared);
  const int high = static_cast<int>(bits >> (8 * sizeof(Real) - 32));
  bool leads = high == warp_max(high);
  if constexpr (sizeof(Real) == 8) {
    const uint32_t low = leads ? ~static_cast<uint32_t>(bits) : ~0u;
    leads &= low == warp_min(low);
  }
  const uint32_t index = warp_min(leads ? own.index : kNoIndex);
  const int lane = lowest_bit(warp_ballot(leads && own.index == index));
  return {shuffle(own.squared, lane), index, shuffle(own.position, lane)};
}

// `step(last)` gives the farthest of this thread's points, once they know of the last sample.
template <class Real, class Step>
__device__ __forceinline__ void take_samples(const Search& s, int entry, const SampleRun& run, Step step) {
  int* const found = s.found.at<int>(entry);
  const int warps = blockDim.x / kWarpSize;
  Farthest<Real> last;
  int i = run.begin;
  for (; i < run.end && run.segment != kNoSegment; ++i) {
    // Two sets, since a warp may write the next before another has read this one.
    Farthest<Real>* const parts = shared_memory<Farthest<Real>>() + i % 2 * warps;
    const Farthest<Real> own = warp_farthest(step(last));
    if (lane_index() == 0) parts[threadIdx.x / kWarpSize] = own;
    sync_block();
    last = warp_farthest(parts[smaller(lane_index(), warps - 1)]);
    if (last.squared < 0) break;
    if (threadIdx.x == 0) found[i] = last.index;
  }
  for (i += threadIdx.x; i < run.end; i += blockDim.x) found[i] = -1;
  sync_block();
}

// Looks at every position in [begin, end) for every sample.
template <class Real>
__device__ __forceinline__ void sample_flat(const Search& s, int entry, const SampleRun& run,
                                            const Cloud<Real>& cloud, const SampleState<Real>& state, int begin, int end) {
  take_samples<Real>(s, entry, run, [&](const Farthest<Real>& last) {
    Farthest<Real> best;
    const auto look = [&](auto squared_to) {
#pragma unroll 2
      for (int position = begin + threadIdx.x; position < end; position += blockDim.x) {
        if (cloud.segments[position] != run.segment) continue;
        const Farthest<Real> point = state.update(cloud, position, squared_to(position), last);
        if (point.beats(best)) best = point;
      }
    };
    if (cloud.axes == 3 && begin < end) {
      const Query<Real, 3> sample(cloud, last.position, Space<Real>());
      look([&](int position) { return sample.template squared_to<false>(cloud, position); });
    } else {
      look([&](int position) { return cloud.squared_between(position, last.position); });
    }
    return best;
  });
}

// Skips the leaves, and their parents, that a sample is too far from to change.
template <class Real, int kDim>
__device__ __forceinline__ void sample_tree(const Search& s, int entry, const SampleRun& run,
                                            const Tree<Real, kDim>& tree, const SampleState<Real>& state, int begin, int end) {
  const int first_leaf = begin / kFan, last_leaf = (end - 1) / kFan;
  const int warps = blockDim.x / kWarpSize, lane = lane_index();
  take_samples<Real>(s, entry, run, [&](const Farthest<Real>& last) {
    const Query<Real, kDim> sample(tree.cloud, last.position, Space<Real>());
    // Each lane holds one of `level`'s items, if `exists`. `redo(i)` gives the lanes' farthest in item i.
    const auto refresh = [&](int level, Farthest<Real>* bests, int own, bool exists, auto redo) {
      Farthest<Real> best;
      if (exists && last.index != kNoIndex) best = bests[own];
      const bool touched = exists && is_touched(tree, level, own, best.squared, sample, last);
      for (uint32_t lanes = warp_ballot(touched); lanes != 0; lanes &= lanes - 1) {
        const Farthest<Real> found = warp_farthest(redo(shuffle(own, lowest_bit(lanes))));
        if (lane == lowest_bit(lanes)) best = found;
      }
      if (touched) bests[own] = best;
      return best;
    };
    const auto redo_leaf = [&](int leaf) {
      const int position = leaf * kFan + lane;
      if (position < begin || position >= end) return Farthest<Real>{};
      return state.update(tree.cloud, position, sample.template squared_to<false>(tree.cloud, position), last);
    };
    const auto redo_node = [&](int node) {
      const int leaf = node * kFan + lane;
      return refresh(0, state.leaves, leaf, first_leaf <= leaf && leaf <= last_leaf, redo_leaf);
    };
    // Adjacent nodes go to different warps, since they are touched together.
    Farthest<Real> best;
    for (int first = first_leaf / kFan + threadIdx.x / kWarpSize; first <= last_leaf / kFan; first += blockDim.x) {
      const int node = first + lane * warps;
      const Farthest<Real> found = refresh(1, state.nodes, node, node <= last_leaf / kFan, redo_node);
      if (found.beats(best)) best = found;
    }
    return best;
  });
}

// `Points` is a Cloud or a Tree.
template <class Real, class Points>
__global__ void __launch_bounds__(1024)
    sample_kernel(const __grid_constant__ Search s, const __grid_constant__ Points all_points,
                  const __grid_constant__ SampleState<Real> states) {
  constexpr int kFlatPoints = 4096;
  const int entry = blockIdx.x;
  const Points points = all_points[s.cloud_of(entry)];
  for (int number = blockIdx.y; number < states.runs; number += gridDim.y) {
    const SampleRun run(s, entry, number);
    if (run.begin == run.end) return;
    const SampleState<Real> state = states.of(entry, number);
    if constexpr (std::is_same_v<Points, Cloud<Real>>) {
      sample_flat(s, entry, run, points, state, 0, points.count);
    } else {
      const int begin = points.cloud.first_from(run.segment), end = points.cloud.first_from(run.segment + 1);
      if (end - begin <= kFlatPoints) {
        sample_flat(s, entry, run, points.cloud, state, begin, end);
      } else {
        sample_tree(s, entry, run, points, state, begin, end);
      }
    }
  }
}

}  // namespace jaxknn::gpu
