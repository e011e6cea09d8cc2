// Farthest point sampling. A block takes one cloud, with one barrier for each sample.
#pragma once

#include "cuda/search/sample_tree.cuh"

namespace jaxknn::gpu {

// `step(last)` gives the farthest of this thread's points, once they know of the last sample.
template <class Real, bool kSorted, class Step>
__device__ __forceinline__ void take_samples(const Search& s, int entry, const SampleRun& run,
                                             Step step) {
  int* const found = s.found.at<int>(entry);
  const int warps = blockDim.x / kWarpSize;
  Farthest<Real> last;
  int i = run.begin;
  for (; i < run.end && run.segment != kNoSegment; ++i) {
    // Two sets, since a warp may write the next before another has read this one.
    Farthest<Real>* const parts = shared_memory<Farthest<Real>>() + i % 2 * warps;
    const Farthest<Real> own = warp_farthest<kSorted>(step(last));
    if (lane_index() == 0) parts[threadIdx.x / kWarpSize] = own;
    sync_block();
    last = warp_farthest<kSorted>(parts[smaller(lane_index(), warps - 1)]);
    if (last.squared < 0) break;
    if (threadIdx.x == 0) found[i] = last.index;
  }
  for (i += threadIdx.x; i < run.end; i += blockDim.x) found[i] = -1;
  sync_block();
}

inline constexpr int kSampleThreads = 512;
inline constexpr int kHeldPoints = 8;

// For up to kHeldPoints positions in three axes for each thread, which keeps them in registers.
template <bool kSorted, class Real>
__device__ __forceinline__ void sample_held(const Search& s, int entry, const SampleRun& run,
                                            const Cloud<Real>& cloud, int begin, int end) {
  Real points[kHeldPoints][3];
  Farthest<Real> held[kHeldPoints];
#pragma unroll
  for (int i = 0; i < kHeldPoints; ++i) {
    const int wanted = begin + i * blockDim.x + threadIdx.x, position = smaller(wanted, end - 1);
    const bool counts = wanted < end && cloud.segments[position] == run.segment;
    held[i] = {counts ? kInfinity<Real> : -1, kSorted ? cloud.indices[position] : position,
               position};
#pragma unroll
    for (int a = 0; a < 3; ++a) points[i][a] = cloud.template point<3>(position)[a * kFan];
  }
  take_samples<Real, kSorted>(s, entry, run, [&](const Farthest<Real>& last) {
    const Query<Real, 3, false> sample(cloud, last.position);
    Farthest<Real> best;
#pragma unroll
    for (int i = 0; i < kHeldPoints; ++i) {
      Real squared = 0;
#pragma unroll
      for (int a = 0; a < 3; ++a) squared = add_square(squared, sample.at[a] - points[i][a]);
      if (last.index != kNoIndex)
        held[i].squared = nearest_after(last, held[i].position, held[i].squared, squared);
      if (kSorted ? held[i].beats(best) : held[i].squared > best.squared) best = held[i];
    }
    return best;
  });
}

// Looks at every position for every sample.
template <class Real>
__device__ __forceinline__ void sample_flat(const Search& s, int entry, const SampleRun& run,
                                            const Cloud<Real>& cloud,
                                            const SampleState<Real>& state) {
  take_samples<Real, false>(s, entry, run, [&](const Farthest<Real>& last) {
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
        sample_held<false>(s, entry, run, points, 0, points.count);
      } else {
        sample_flat(s, entry, run, points, state);
      }
    } else {
      const Home home = {points.cloud.first_from(run.segment),
                         points.cloud.first_from(run.segment + 1), 0};
      if (home.begin >= home.end) {
        take_samples<Real, false>(s, entry, run,
                                  [](const Farthest<Real>&) { return Farthest<Real>{}; });
      } else if (can_hold(points.cloud, home.end - home.begin)) {
        sample_held<true>(s, entry, run, points.cloud, home.begin, home.end);
      } else {
        TreeSampler(points, state, home).run(s.found.at<int>(entry), run);
      }
    }
  }
}

}  // namespace jaxknn::gpu
