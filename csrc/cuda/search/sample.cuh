// Farthest point sampling. A block takes one cloud, with one barrier for each sample.
//
//   nearest[i] = min(nearest[i], |point[i] - last sample|^2),  next sample = argmax of nearest
//
// Each thread owns some points. Before the barrier each warp posts its farthest, and after it every
// warp finds the best of those.
#pragma once

#include "cuda/search/sample_tree.cuh"

namespace jaxknn::gpu {

// `step(last)` gives the farthest of this thread's points, once they know of the last sample.
template <class Real, bool kSorted, class Step>
JAXKNN_DEVICE void take_samples(const Search& s, int entry, const SampleRun& run, Step step) {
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
JAXKNN_DEVICE void sample_held(const Search& s, int entry, const SampleRun& run,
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
template <bool kRescaled, class Real>
JAXKNN_DEVICE void sample_flat(const Search& s, int entry, const SampleRun& run,
                               const Cloud<Real>& cloud, const SampleState<Real>& state,
                               const Home& home) {
  take_samples<Real, true>(s, entry, run, [&](const Farthest<Real>& last) {
    Farthest<Real> best;
    for (int position = home.begin + threadIdx.x; position < home.end; position += blockDim.x) {
      if (cloud.segments[position] != run.segment) continue;
      const Farthest<Real> point =
          state.update(cloud, position,
                       cloud.template squared_between<kRescaled>(position, last.position), last);
      if (point.beats(best)) best = point;
    }
    return best;
  });
}

template <bool kRescaled, class Real, int kDim>
JAXKNN_DEVICE void sample_tree(const Search& s, int entry, const SampleRun& run,
                               const Tree<Real, kDim>& tree, const SampleState<Real>& state,
                               const Home& home) {
  TreeSampler<Real, kDim, kRescaled>(tree, state, home).run(s.found.at<int>(entry), run);
}

// `Points` is a Cloud or a Tree. The launch with kRescaled comes second, and seldom has work.
template <class Real, class Points, bool kRescaled>
__global__ void __launch_bounds__(kSampleThreads, 1)
    sample_kernel(const __grid_constant__ Search s, const __grid_constant__ Points all_points,
                  const __grid_constant__ SampleState<Real> states) {
  constexpr bool kSorted = !std::is_same_v<Points, Cloud<Real>>;
  const int entry = blockIdx.x;
  const Points points = all_points[s.cloud_of(entry)];
  const Cloud<Real>& cloud = cloud_of(points);
  for (int number = blockIdx.y; number < states.runs; number += gridDim.y) {
    const SampleRun run(s, entry, number);
    if (run.begin == run.end) return;
    const SampleState<Real> state = states.of(entry, number);
    const Home home = run.positions_in(cloud);
    const int count = home.end - home.begin;
    const auto any = [](bool found) { return block_any(found); };
    if (kRescaled && !left_range(s, entry, run, cloud, home, threadIdx.x, blockDim.x, any))
      continue;
    if (count <= 0) {
      take_samples<Real, false>(s, entry, run,
                                [](const Farthest<Real>&) { return Farthest<Real>{}; });
    } else if (!kRescaled && cloud.axes == 3 &&
               count <= kHeldPoints * static_cast<int>(blockDim.x)) {
      (kSorted || cloud.indices) ? sample_held<true>(s, entry, run, cloud, home.begin, home.end)
                                 : sample_held<false>(s, entry, run, cloud, home.begin, home.end);
    } else if constexpr (kSorted) {
      sample_tree<kRescaled>(s, entry, run, points, state, home);
    } else {
      sample_flat<kRescaled>(s, entry, run, cloud, state, home);
    }
  }
}

}  // namespace jaxknn::gpu
