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
__device__ __forceinline__ void take_samples(const Search& s, int entry, const SampleRun& run,
                                             Step step) {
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

inline constexpr int kSampleThreads = 512;
inline constexpr int kHeldPoints = 8;

// For up to kHeldPoints positions in three axes for each thread, which keeps them in registers.
template <class Real>
__device__ __forceinline__ void sample_held(const Search& s, int entry, const SampleRun& run,
                                            const Cloud<Real>& cloud, int begin, int end) {
  Real points[kHeldPoints][3];
  Farthest<Real> held[kHeldPoints];
#pragma unroll
  for (int i = 0; i < kHeldPoints; ++i) {
    const int wanted = begin + i * blockDim.x + threadIdx.x, position = smaller(wanted, end - 1);
    const bool counts = wanted < end && cloud.segments[position] == run.segment;
    held[i] = {counts ? kInfinity<Real> : -1, cloud.index(position), position};
#pragma unroll
    for (int a = 0; a < 3; ++a) points[i][a] = cloud.template point<3>(position)[a * kFan];
  }
  take_samples<Real>(s, entry, run, [&](const Farthest<Real>& last) {
    const Query<Real, 3, false> sample(cloud, last.position);
    Farthest<Real> best;
#pragma unroll
    for (int i = 0; i < kHeldPoints; ++i) {
      Real squared = 0;
#pragma unroll
      for (int a = 0; a < 3; ++a) squared = add_square(squared, sample.at[a] - points[i][a]);
      if (last.index != kNoIndex)
        held[i].squared = nearest_after(last, held[i].position, held[i].squared, squared);
      if (held[i].beats(best)) best = held[i];
    }
    return best;
  });
}

// Looks at every position for every sample.
template <class Real>
__device__ __forceinline__ void sample_flat(const Search& s, int entry, const SampleRun& run,
                                            const Cloud<Real>& cloud,
                                            const SampleState<Real>& state) {
  take_samples<Real>(s, entry, run, [&](const Farthest<Real>& last) {
    Farthest<Real> best;
    for (int position = threadIdx.x; position < cloud.count; position += blockDim.x) {
      if (cloud.segments[position] != run.segment) continue;
      const Farthest<Real> point =
          state.update(cloud, position, cloud.squared_between(position, last.position), last);
      if (point.beats(best)) best = point;
    }
    return best;
  });
}

template <class Real>
inline constexpr int kHeldLeaves = 32 / sizeof(Real);

// For up to kHeldLeaves leaves in three axes for each thread, which keeps their boxes and farthest
// points in registers. Adjacent leaves go to different warps, since they are touched together.
template <class Real>
__device__ __forceinline__ void sample_leaves(const Search& s, int entry, const SampleRun& run,
                                              const Tree<Real, 3>& tree,
                                              const SampleState<Real>& state, const Home& home) {
  constexpr int kLeaves = kHeldLeaves<Real>;
  const int warps = blockDim.x / kWarpSize, lane = lane_index();
  const int first = home.begin / kFan + threadIdx.x / kWarpSize + lane * warps;
  Real boxes[kLeaves][6];
  Farthest<Real> held[kLeaves], best;
  uint32_t present = 0;
#pragma unroll
  for (int i = 0; i < kLeaves; ++i) {
    const int wanted = first + i * blockDim.x, leaf = smaller(wanted, (home.end - 1) / kFan);
    present |= (leaf == wanted) << i;
#pragma unroll
    for (int a = 0; a < 6; ++a) boxes[i][a] = tree.box(leaf)[a * kFan];
  }

  take_samples<Real>(s, entry, run, [&](const Farthest<Real>& last) {
    const Query<Real, 3, false> sample(tree.cloud, last.position);
    uint32_t touched = last.index == kNoIndex ? ~0u : 0;
#pragma unroll
    for (int i = 0; i < kLeaves; ++i) {
      const bool is_near = sample.template bound<false, 1>(boxes[i]) < held[i].squared;
      touched |= (is_near | (held[i].index == last.index)) << i;
    }
    touched &= present;
    if (!warp_any(touched != 0)) return best;
    for (uint32_t waiting; (waiting = warp_ballot(touched != 0)) != 0;) {
      const int owner = lowest_bit(waiting), own = lowest_bit(touched);
      const int position = shuffle<int>(first + own * blockDim.x, owner) * kFan + lane;
      const Real squared = sample.squared_to(tree.cloud.template point<3>(position));
      Farthest<Real> point = {-1, tree.cloud.indices[position], position};
      if (home.overlaps(-1, position)) point = state.update(tree.cloud, position, squared, last);
      const Farthest<Real> found = warp_farthest(point);
#pragma unroll
      for (int i = 0; i < kLeaves; ++i) {
        if (lane == owner && i == own) held[i] = found;
      }
      if (lane == owner) touched &= touched - 1;
    }
    best = held[0];
#pragma unroll
    for (int i = 1; i < kLeaves; ++i) {
      if (held[i].beats(best)) best = held[i];
    }
    return best;
  });
}

// Skips the leaves, and their parents, that a sample is too far from to change.
template <class Real, int kDim>
struct TreeSampler {
  const Tree<Real, kDim>& tree;
  const SampleState<Real>& state;
  const Home home;
  const Farthest<Real>& last;
  const Query<Real, kDim, false> sample;

  // Gives the farthest point of this lane's leaf of a node.
  __device__ __forceinline__ Farthest<Real> redo(int node) const {
    constexpr int kAtOnce = 4;  // leaves whose loads and reductions overlap
    const int lane = lane_index(), own = node * kFan + lane;
    Farthest<Real> best;
    if (home.overlaps(0, own) && last.index != kNoIndex) best = state.leaves[own];
    const bool touched =
        is_touched(tree, 0, own, best.squared, sample, last) & home.overlaps(0, own);
    for (uint32_t waiting = warp_ballot(touched); waiting != 0;) {
      int leaves[kAtOnce];
      Farthest<Real> points[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        leaves[i] = waiting != 0 ? lowest_bit(waiting) : leaves[0], waiting &= waiting - 1;
        const int position = (node * kFan + leaves[i]) * kFan + lane;
        const Real old = home.overlaps(-1, position) ? state.nearest[position] : 0;
        const Real squared = sample.squared_to(tree.cloud.template point<kDim>(position));
        points[i] = {home.overlaps(-1, position) ? nearest_after(last, position, old, squared) : -1,
                     tree.cloud.indices[position], position};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (home.overlaps(-1, points[i].position))
          state.nearest[points[i].position] = points[i].squared;
        const Farthest<Real> found = warp_farthest(points[i]);
        if (lane == leaves[i]) best = found;
      }
    }
    if (touched) state.leaves[own] = best;
    return best;
  }

  // Brings the farthest point of this lane's node up to date. Lanes are `apart` nodes apart.
  __device__ __forceinline__ bool refresh(int first, int apart, Farthest<Real>& best) const {
    const int own = first + lane_index() * apart;
    const bool touched =
        home.overlaps(1, own) && is_touched(tree, 1, own, best.squared, sample, last);
    for (uint32_t waiting = warp_ballot(touched); waiting != 0; waiting &= waiting - 1) {
      const Farthest<Real> found = warp_farthest(redo(first + lowest_bit(waiting) * apart));
      if (lane_index() == lowest_bit(waiting)) best = found;
    }
    return touched;
  }
};

template <class Real, int kDim>
__device__ __forceinline__ void sample_tree(const Search& s, int entry, const SampleRun& run,
                                            const Tree<Real, kDim>& tree,
                                            const SampleState<Real>& state, const Home& home) {
  // Adjacent nodes go to different warps, since they are touched together.
  const int warps = blockDim.x / kWarpSize,
            first = home.begin / (kFan * kFan) + threadIdx.x / kWarpSize;
  Farthest<Real> held;  // of this thread's first node
  take_samples<Real>(s, entry, run, [&](const Farthest<Real>& last) {
    const TreeSampler<Real, kDim> sampler = {tree, state, home, last, {tree.cloud, last.position}};
    sampler.refresh(first, warps, held);
    Farthest<Real> best = held;
    for (int later = first + blockDim.x; home.overlaps(1, later); later += blockDim.x) {
      const int own = later + lane_index() * warps;
      Farthest<Real> found;
      if (home.overlaps(1, own) && last.index != kNoIndex) found = state.nodes[own];
      if (sampler.refresh(later, warps, found)) state.nodes[own] = found;
      if (found.beats(best)) best = found;
    }
    return best;
  });
}

// `Points` is a Cloud or a Tree.
template <class Real, class Points>
__global__ void __launch_bounds__(kSampleThreads, 1)
    sample_kernel(const __grid_constant__ Search s, const __grid_constant__ Points all_points,
                  const __grid_constant__ SampleState<Real> states) {
  const int entry = blockIdx.x;
  const Points points = all_points[s.cloud_of(entry)];
  for (int number = blockIdx.y; number < states.runs; number += gridDim.y) {
    const SampleRun run(s, entry, number);
    if (run.begin == run.end) return;
    const SampleState<Real> state = states.of(entry, number);
    const auto can_hold = [&](const Cloud<Real>& cloud, int count) {
      return cloud.axes == 3 && 0 < count && count <= kHeldPoints * static_cast<int>(blockDim.x);
    };
    if constexpr (std::is_same_v<Points, Cloud<Real>>) {
      if (can_hold(points, points.count)) {
        sample_held(s, entry, run, points, 0, points.count);
      } else {
        sample_flat(s, entry, run, points, state);
      }
    } else {
      const Home home = {points.cloud.first_from(run.segment),
                         points.cloud.first_from(run.segment + 1), 0};
      if (home.begin >= home.end) {
        take_samples<Real>(s, entry, run, [](const Farthest<Real>&) { return Farthest<Real>{}; });
      } else if (can_hold(points.cloud, home.end - home.begin)) {
        sample_held(s, entry, run, points.cloud, home.begin, home.end);
      } else {
        if constexpr (std::is_same_v<Points, Tree<Real, 3>>) {
          const int leaves = (home.end - 1) / kFan - home.begin / kFan + 1;
          if (leaves <= kHeldLeaves<Real> * static_cast<int>(blockDim.x)) {
            sample_leaves(s, entry, run, points, state, home);
            continue;
          }
        }
        sample_tree(s, entry, run, points, state, home);
      }
    }
  }
}

}  // namespace jaxknn::gpu
