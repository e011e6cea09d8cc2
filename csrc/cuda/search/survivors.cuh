// The last step of search/filter.h. A warp takes one query, and each lane sums the exact key of a
// point that has passed, in the order that all kernels do. There is no block barrier.
#pragma once

#include "cuda/search/selection.cuh"

namespace jaxknn::gpu {

template <Ruler kRuler, class Real>
JAXKNN_DEVICE Real exact_key(const Real* query, const Real* point, int width) {
  Real sum = 0;
#pragma unroll 2
  for (int a = 0; a < width; a += 8) {
    const auto own = Adjacent<Real, 8>::from(query + a), other = Adjacent<Real, 8>::from(point + a);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = add_axis<kRuler>(sum, own.at[i], other.at[i], Real{0});
  }
  return sum;
}

template <class Real, class Selection>
__global__ void __launch_bounds__(128)
    survivors_kernel(const __grid_constant__ Filter<Real> f, const int64_t first_block) {
  const Search& s = f.s;
  const int warp = shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0), lane = lane_index();
  const int row = blockIdx.x * (blockDim.x / kWarpSize) + warp;
  const int64_t block = first_block + row / kFilterTile;
  const int entry = block / f.blocks, position = block % f.blocks * kFilterTile + row % kFilterTile;
  const int* const counts = f.counts + row * f.splits;
  int most = 0;
  for (int split = lane; split < f.splits; split += kWarpSize) most = larger(most, counts[split]);
  const bool overflows = warp_max(most) > kSplitListed;
  if (lane == 0 && position < f.queries.clouds.pitch)
    f.is_left[int64_t{entry} * f.queries.clouds.pitch + position] = overflows;
  if (overflows || position >= s.query_count) return;

  const Cloud<Real> points = f.points.clouds[s.cloud_of(entry)];
  const Answer<Real> answer = {s, entry, f.queries.clouds[s.queries_of(entry)].index(position)};
  const Real* const own =
      f.queries.exact + (int64_t{s.queries_of(entry)} * f.queries.rows + position) * f.exact_width;
  const Real* const others =
      f.points.exact + int64_t{s.cloud_of(entry)} * f.points.rows * f.exact_width;
  Selection selection;
  selection.start(s.width, {squared_limit<Real>(s, entry), kNoIndex},
                  shared_memory<Candidate<Real>>() + warp * Selection::capacity(s.width));
  // The lists, end to end, go to the lanes in turn.
  int split = 0, place = lane;
#pragma unroll 1
  for (;; place += kWarpSize) {
    for (; split < f.splits && place >= counts[split]; ++split) place -= counts[split];
    const bool exists = split < f.splits;
    if (!warp_any(exists)) break;
    const int found = exists ? f.lists[(row * f.splits + split) * kSplitListed + place] : 0;
    const Real* const other = others + int64_t{found} * f.exact_width;
    const Real key = s.dot ? exact_key<Ruler::kDot>(own, other, f.exact_width)
                           : exact_key<Ruler::kOpen>(own, other, f.exact_width);
    const uint32_t index = points.index(found);
    selection.offer(Candidate<Real>::of(key, index), exists && index != answer.excluded());
  }
  selection.write(answer);
}

}  // namespace jaxknn::gpu
