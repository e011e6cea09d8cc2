// Many neighbors by brute force. A warp keeps a tile of queries by points in registers, and selects
// from it at once, so no distance reaches memory.
//
// Each query has a list of its own in shared memory, so there is no block barrier.
#pragma once

#include "cuda/search/selection.cuh"

namespace jaxknn::gpu {

inline constexpr int kLanePoints = 4, kWarpQueries = 2;

template <Ruler kRuler, class Real>
JAXKNN_DEVICE void add_axes(const Cloud<Real>& points, int first_point, const Cloud<Real>& queries,
                            int first_query, const Space<Real>& space,
                            Real (&squared)[kWarpQueries][kLanePoints]) {
  const Real *point = points.point(first_point), *query = queries.point(first_query);
  constexpr bool kPeriodic = kRuler == Ruler::kPeriodic;
  constexpr int kUnroll = kPeriodic ? 1 : 4;
#pragma unroll kUnroll
  for (int a = 0; a < points.axes; ++a, point += kFan, query += kFan) {
    const auto others = Adjacent<Real, kLanePoints>::from(point);
    const auto own = Adjacent<Real, kWarpQueries>::from(query);
    const Real period = kPeriodic ? space.period(a) : 0;
#pragma unroll
    for (int q = 0; q < kWarpQueries; ++q) {
#pragma unroll
      for (int i = 0; i < kLanePoints; ++i) {
        squared[q][i] = add_axis<kRuler>(squared[q][i], own.at[q], others.at[i], period);
      }
    }
  }
}

template <class Real>
__global__ void __launch_bounds__(128)
    scan_kernel(const __grid_constant__ Search s, const __grid_constant__ Scanned<Real> scanned,
                const __grid_constant__ Cloud<Real> all_queries, const Divisor blocks) {
  int entry = blockIdx.x;
  const int warp = shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  const int first = (blocks.divide(entry) * (blockDim.x / kWarpSize) + warp) * kWarpQueries;
  if (first >= s.query_count) return;
  const bool* const is_left = scanned.is_left + int64_t{entry} * all_queries.pitch + first;
  if (scanned.is_left && !warp_any(is_left[lane_index() % kWarpQueries])) return;
  const Cloud<Real> points = scanned.clouds[s.cloud_of(entry)];
  const Cloud<Real> queries = all_queries[s.queries_of(entry)];
  const Space<Real> space(s, entry);
  const Real limit = squared_limit<Real>(s, entry);
  const auto own_segments = Adjacent<uint32_t, kWarpQueries>::from(queries.segments + first);
  const auto answer = [&](int q) { return Answer<Real>{s, entry, queries.index(first + q)}; };

  using Selection = ListSelection<Candidate<Real>>;
  Selection selections[kWarpQueries];
  int within[kWarpQueries] = {};
  Sight sights[kWarpQueries];
  int last = -1;
#pragma unroll
  for (int q = 0; q < kWarpQueries; ++q) {
    sights[q] = answer(q).sight(), last = larger(last, sights[q].last);
    selections[q].start(s.width, {limit, kNoIndex},
                        shared_memory<Candidate<Real>>() +
                            (warp * kWarpQueries + q) * Selection::capacity(s.width));
  }
  const Home home =
      points.positions_of(own_segments.at[0], own_segments.at[kWarpQueries - 1], last);
#pragma unroll 1
  for (int tile = home.begin / kFan * kFan; tile < home.end; tile += kLanePoints * kWarpSize) {
    const int wanted = tile + kLanePoints * lane_index(),
              own = smaller(wanted, points.pitch - kLanePoints);
    const auto segments = Adjacent<uint32_t, kLanePoints>::from(points.segments + own);
    uint32_t matches = 0;  // a bit for each pair that shares a segment
#pragma unroll
    for (int i = 0; i < kWarpQueries * kLanePoints; ++i) {
      const uint32_t segment = segments.at[i % kLanePoints];
      matches |= uint32_t{segment != kNoSegment && segment == own_segments.at[i / kLanePoints]}
                 << i;
    }
    if (wanted != own) matches = 0;
    if (!warp_any(matches != 0)) continue;

    Real squared[kWarpQueries][kLanePoints] = {};
    space.with_ruler([&](auto ruler) {
      add_axes<decltype(ruler)::value>(points, own, queries, first, space, squared);
    });
    // The points move up through the registers, so that the selection's code is there once a query.
#pragma unroll 1
    for (int position = own; position < own + kLanePoints; ++position, matches >>= 1) {
      const uint32_t index = points.index(position);
#pragma unroll
      for (int q = 0; q < kWarpQueries; ++q) {
        const bool counts = matches >> q * kLanePoints & 1;
        within[q] += counts & (squared[q][0] <= limit);
        selections[q].offer(Candidate<Real>::of(squared[q][0], index),
                            counts & sights[q].sees(index));
#pragma unroll
        for (int i = 1; i < kLanePoints; ++i) squared[q][i - 1] = squared[q][i];
      }
    }
  }
#pragma unroll
  for (int q = 0; q < kWarpQueries; ++q) {
    if (first + q >= s.query_count) break;
    selections[q].write(answer(q));
    const int total = warp_sum(within[q]);
    if (lane_index() == 0) answer(q).write_count(total);
  }
}

}  // namespace jaxknn::gpu
