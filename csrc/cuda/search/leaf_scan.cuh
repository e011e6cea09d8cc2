// Few neighbors by brute force. A block takes 32 queries, and its warps share out the
// leaves. A warp forms a leaf's distances as a tile, and then each lane selects for one query.
//
// The tile crosses shared memory between two warp barriers. After one block barrier at the end, the
// first warp merges all warps' heaps.
#pragma once

#include "cuda/search/heap.cuh"

namespace jaxknn::gpu {

template <class Real>
struct LeafScan {
  static constexpr int kQueries = 4, kPoints = 8;  // a lane's part of the tile
  using Tile = Real[kFan][kFan];                   // by point and query

  __host__ __device__ static constexpr int warp_bytes(int k) {
    return sizeof(Tile) + Heaps<Real>::bytes(k);
  }

  template <Ruler kRuler>
  JAXKNN_DEVICE static void fill(Tile& tile, const Real* point, const Real* query, int axes,
                                 const Space<Real>& space) {
    constexpr bool kPeriodic = kRuler == Ruler::kPeriodic;
    const int first_query = lane_index() % (kFan / kQueries) * kQueries;
    const int first_point = lane_index() / (kFan / kQueries) * kPoints;
    Adjacent<Real, kQueries> squared[kPoints] = {};
    point += first_point, query += first_query;
    // The loads run some axes ahead: there are too few warps to hide them. Zeros pad the last
    // round.
    constexpr int kAhead = kPeriodic || sizeof(Real) == 8 ? 1 : 3;
    Adjacent<Real, kPoints> others[kAhead];
    Adjacent<Real, kQueries> own[kAhead];
    const auto fetch = [&](int slot, int left) {
      others[slot] = {}, own[slot] = {};
      if (slot >= left) return;
      others[slot] = others->from(point + slot * kFan), own[slot] = own->from(query + slot * kFan);
    };
    const auto round = [&](int first, auto fetch_next) {
      point += kAhead * kFan, query += kAhead * kFan;
#pragma unroll
      for (int slot = 0; slot < kAhead; ++slot) {
        const Real period = kPeriodic ? space.period(first + slot) : 0;
#pragma unroll
        for (int i = 0; i < kPoints * kQueries; ++i) {
          Real& sum = squared[i / kQueries].at[i % kQueries];
          sum = add_axis<kRuler>(sum, own[slot].at[i % kQueries], others[slot].at[i / kQueries],
                                 period);
        }
        fetch_next(slot);
      }
    };
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) fetch(slot, axes);
    int first = 0;
#pragma unroll 1
    for (; first + 2 * kAhead <= axes; first += kAhead)
      round(first, [&](int slot) { fetch(slot, kAhead); });
#pragma unroll 1
    for (; first < axes; first += kAhead)
      round(first, [&](int slot) { fetch(slot, axes - first - kAhead); });
    sync_warp();
#pragma unroll
    for (int i = 0; i < kPoints; ++i)
      reinterpret_cast<Adjacent<Real, kQueries>&>(tile[first_point + i][first_query]) = squared[i];
    sync_warp();
  }
};

// A bit for each lane whose `other` segment is this lane's own.
JAXKNN_DEVICE uint32_t lanes_in_segment(uint32_t own, uint32_t other) {
  uint32_t found = 0;
  for (uint32_t waiting = warp_ballot(own != kNoSegment); waiting != 0;) {
    const uint32_t segment = shuffle(own, lowest_bit(waiting)),
                   lanes = warp_ballot(other == segment);
    if (own == segment) found = lanes;
    waiting &= warp_ballot(own != segment);
  }
  return found;
}

template <class Real>
__global__ void __launch_bounds__(512)
    leaf_scan_kernel(const __grid_constant__ Search s,
                     const __grid_constant__ Scanned<Real> scanned,
                     const __grid_constant__ Cloud<Real> all_queries, const Divisor blocks) {
  using Scan = LeafScan<Real>;
  int entry = blockIdx.x;
  const int first = blocks.divide(entry) * kFan, lane = lane_index();
  const int warp = shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  if (scanned.is_left &&
      !warp_any(scanned.is_left[int64_t{entry} * all_queries.pitch + first + lane]))
    return;
  const Cloud<Real> points = scanned.clouds[s.cloud_of(entry)],
                    queries = all_queries[s.queries_of(entry)];
  const Space<Real> space(s, entry);
  const Real limit = squared_limit<Real>(s, entry);
  const Answer<Real> answer = {s, entry, queries.index(first + lane)};
  const uint32_t segment = queries.segments[first + lane];
  const Sight sight = answer.sight();
  const Home home =
      points.positions_of(shuffle(segment, 0), shuffle(segment, kFan - 1), warp_max(sight.last));
  const int warp_bytes = Scan::warp_bytes(s.width);
  const auto tile_of = [&](int i) -> auto& {
    return shared_at<typename Scan::Tile>(shared_start() + i * warp_bytes);
  };
  auto& tile = tile_of(warp);
  Heaps<Real> heaps(shared_start() + warp * warp_bytes + sizeof(tile), s.width, limit, true);

  int within = 0;
#pragma unroll 1
  for (int start = (home.begin / kFan + warp) * kFan; start < home.end; start += blockDim.x) {
    const uint32_t in_segment = lanes_in_segment(segment, points.segments[start + lane]);
    if (!warp_any(in_segment != 0)) continue;
    space.with_ruler([&](auto ruler) {
      Scan::template fill<decltype(ruler)::value>(tile, points.point(start), queries.point(first),
                                                  points.axes, space);
    });
    const auto up_to = [&](Real most) {
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < kFan; ++i) {
        if (tile[i][lane] <= most) bits |= 1u << i;
      }
      return bits & in_segment;
    };
    if (s.counts) within += count_bits(up_to(limit));
#pragma unroll 1
    for (uint32_t waiting = up_to(heaps.worst.value()); waiting != 0; waiting &= waiting - 1) {
      const uint32_t i = lowest_bit(waiting), index = points.index(start + i);
      if (sight.sees(index)) heaps.offer(Candidate<Real>::of(tile[i][lane], index));
    }
  }

  const auto count_of = [&](int i) -> int& { return reinterpret_cast<int&>(tile_of(i)[0][lane]); };
  count_of(warp) = within;
  sync_block();
  if (warp > 0) return;
  for (int other = 1; other < static_cast<int>(blockDim.x) / kWarpSize; ++other)
    heaps.merge(other * warp_bytes), within += count_of(other);
  heaps.write(answer, s.query_count - first);
  if (first + lane < s.query_count) answer.write_count(within);
}

}  // namespace jaxknn::gpu
