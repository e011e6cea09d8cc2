// The two matrix products of search/filter.h, with `mma`. No pair's number reaches memory.
//
//   block:  128 queries x a tile of 128 points  | warp 0 | warp 1 |   each warp has 64 x 64 sums
//                                               | warp 2 | warp 3 |
//
// A block goes through the tiles of one split. The depth comes in stages, through two buffers, in
// which the queries stay if they fit. A stage has one block barrier: after it, its copies have
// landed and no warp still reads the stage before.
//
// A group is two of a lane's columns in all those tiles. Each tile is shuffled in its own way, or
// the points of an image's column, which are alike, would all fall into one group.
#pragma once

#include "cuda/search/selection.cuh"
#include "geometry/window_axis.h"

namespace jaxknn::gpu {

// What the products need of a Filter, for some of its blocks.
struct Sieve {
  struct Side {
    const Float16* directions;
    const void* terms;
    int rows;
    bool is_shared;  // by the batch
  };

  Side queries, points;
  int depth, splits;
  float cosine_error;
  int64_t first_block;
  int blocks;  // of an entry
  float* thresholds;
  int *counts, *lists;
};

struct SieveMemory {
  using Rows = Words[kFilterTile][kFilterDepth / 8 + 1];  // padded, for the banks

  Rows queries[2], points[2];
  PointTerms point_terms[2][kFilterTile];
  QueryTerms query_terms[kFilterTile];  // in the second product, the slack is the threshold
  int counts[kFilterTile];
};

// The first product finds the groups' bounds, and the second lists.
template <bool kLists>
class SieveBlock {
 public:
  JAXKNN_DEVICE explicit SieveBlock(const Sieve& sieve)
      : s_(sieve),
        memory_(*shared_memory<SieveMemory>()),
        split_(blockIdx.y),
        first_row_(blockIdx.x * kFilterTile) {
    const int64_t block = s_.first_block + blockIdx.x, entry = block / s_.blocks;
    const auto start = [&](const Sieve::Side& side) {
      return side.is_shared ? 0 : entry * side.rows;
    };
    queries_ = start(s_.queries) + block % s_.blocks * kFilterTile, points_ = start(s_.points);
    QueryTerms own = static_cast<const QueryTerms*>(s_.queries.terms)[queries_ + threadIdx.x];
    if (kLists) own.slack = s_.thresholds[first_row_ + threadIdx.x] + 2 * own.slack;
    memory_.query_terms[threadIdx.x] = own, memory_.counts[threadIdx.x] = 0;
    sync_block();
    Interval any = {INT32_MAX, 0}, all = {0, INT32_MAX};
#pragma unroll
    for (int i = 0; i < kFilterTile; i += kWarpSize) {
      const QueryTerms terms = memory_.query_terms[i + lane_index()];
      if (terms.begin == terms.end) continue;
      any = {smaller(any.begin, terms.begin), larger(any.end, terms.end)};
      all = {larger(all.begin, terms.begin), smaller(all.end, terms.end)};
    }
    any_ = {static_cast<int>(warp_min(any.begin)), warp_max(any.end)};
    all_ = {warp_max(all.begin), static_cast<int>(warp_min(all.end))};
#pragma unroll
    for (int i = 0; i < kRows * kPairs; ++i) bounds_[i / kPairs][i % kPairs] = INFINITY;
  }

  JAXKNN_DEVICE void run() {
    const int stages = s_.depth / kFilterDepth, end = ceil_div(any_.end, kFilterTile);
    int tile = any_.begin / kFilterTile + split_, turn = 0;
    if (tile < end) send(tile, 0, 0, 0);
#pragma unroll 1
    for (int step = 0; tile < end; tile += s_.splits, turn ^= 1) {
      // With that error the sums bound the key from above, or in the second product from below.
      const float error = (kLists ? 1 : -1) * kDirectionScale * kDirectionScale * s_.cosine_error;
#pragma unroll
      for (int i = 0; i < kRows * kPairs * 2; ++i) sums_[i / 32][i / 4 % kPairs][i % 4] = error;
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage, ++step) {
        wait_for_copies();
        sync_block();
        const bool goes_on = stage + 1 < stages;
        const int next = goes_on ? tile : tile + s_.splits;
        if (next < end) send(next, goes_on ? stage + 1 : 0, step + 1, turn ^ 1);
        multiply(step % 2);
      }
      const int first = tile * kFilterTile;
      all_.begin <= first&& first + kFilterTile <= all_.end ? look<false>(tile, turn)
                                                            : look<true>(tile, turn);
    }
    store();
  }

 private:
  static constexpr int kRows = 8, kPairs = 8;  // of a lane: rows, and pairs of adjacent columns

  JAXKNN_DEVICE static int position(int tile, int column) {
    return tile * kFilterTile + (column ^ tile * kGoldenRatio >> 25);
  }
  JAXKNN_DEVICE static int row(int r) { return threadIdx.x / 64 * 64 + 8 * r + lane_index() / 4; }
  JAXKNN_DEVICE static int column(int i) {
    return threadIdx.x / kWarpSize % 2 * 64 + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
  }
  JAXKNN_DEVICE int* list_of(int row) const {
    return s_.lists + (first_row_ + row) * s_.splits * kSplitListed;
  }

  JAXKNN_DEVICE void send(int tile, int stage, int step, int turn) const {
    const int first = threadIdx.x / 8, part = threadIdx.x % 8,
              depth = stage * kFilterDepth + 8 * part;
    const auto copy = [&](SieveMemory::Rows& to, const Float16* from, auto row_at) {
      char* const start = reinterpret_cast<char*>(const_cast<Float16*>(from + depth));
#pragma unroll
      for (int i = first; i < first + kFilterTile; i += kFilterTile / 8)
        copy_or_clear(shared_address(&to[i][part]), advance(start, row_at(i), 2 * s_.depth), true);
    };
    copy(memory_.points[step % 2], s_.points.directions + points_ * s_.depth,
         [&](int i) { return position(tile, i); });
    if (step < 2 || s_.depth > 2 * kFilterDepth)
      copy(memory_.queries[step % 2], s_.queries.directions + queries_ * s_.depth,
           [](int i) { return i; });
    if (stage > 0) return;
    copy_async<16>(
        shared_address(&memory_.point_terms[turn][threadIdx.x]),
        static_cast<const PointTerms*>(s_.points.terms) + points_ + position(tile, threadIdx.x));
  }

  JAXKNN_DEVICE void multiply(int buffer) {
    const int lane = lane_index(), warp = threadIdx.x / kWarpSize;
    const Shared left =
        shared_address(&memory_.queries[buffer][warp / 2 * 64 + lane % 16][lane / 16]);
    const Shared right = shared_address(
        &memory_.points[buffer][warp % 2 * 64 + lane / 16 * 8 + lane % 8][lane / 8 % 2]);
    constexpr int kPatchBytes = 16 * sizeof(SieveMemory::Rows) / kFilterTile;
#pragma unroll
    for (int at = 0; at < 2 * kFilterDepth; at += 32) {
      Words queries[kRows / 2];
#pragma unroll
      for (int m = 0; m < kRows / 2; ++m) queries[m] = load_matrices(left + m * kPatchBytes + at);
#pragma unroll
      for (int n = 0; n < kPairs; n += 2) {
        const Words points = load_matrices(right + n / 2 * kPatchBytes + at);
#pragma unroll
        for (int m = 0; m < kRows / 2; ++m) {
          mma(Float16{}, sums_[m][n], queries[m].word, points.word[0], points.word[1]);
          mma(Float16{}, sums_[m][n + 1], queries[m].word, points.word[2], points.word[3]);
        }
      }
    }
  }

  // A pair that does not count has a bound of NaN.
  template <bool kMasks>
  JAXKNN_DEVICE void look(int tile, int turn) {
    float weights[kRows], thresholds[kRows];
    uint32_t passes[kRows / 2] = {};  // for each pair of rows, a half each
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      weights[r] = memory_.query_terms[row(r)].weight,
      thresholds[r] = memory_.query_terms[row(r)].slack;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const PointTerms terms = memory_.point_terms[turn][column(i)];
      const float base = kLists ? terms.base - terms.slack : terms.base + terms.slack;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        float bound = fma(sums_[r / 2][i / 2][r % 2 * 2 + i % 2] * terms.length, weights[r], base);
        if (kMasks) {
          const QueryTerms& own = memory_.query_terms[row(r)];
          bound =
              in_range(position(tile, column(i)) - own.begin, own.end - own.begin) ? bound : NAN;
        }
        if (!kLists) bounds_[r][i / 2] = fmin(bounds_[r][i / 2], bound);
        if (kLists && bound <= thresholds[r]) passes[r / 2] |= 1u << (r % 2 * 16 + i);
      }
    }
#pragma unroll
    for (int m = 0; m < kRows / 2 && kLists; ++m) {
#pragma unroll 1
      for (uint32_t bits = passes[m] & ~full_[m]; bits != 0; bits &= (bits - 1) & ~full_[m]) {
        const int bit = lowest_bit(bits), own = row(2 * m + bit / 16);
        const int place = atomic_add(&memory_.counts[own], 1);
        if (place < kSplitListed) {
          list_of(own)[split_ * kSplitListed + place] = position(tile, column(bit % 16));
        } else {
          full_[m] |= 0xffffu << bit / 16 * 16;
        }
      }
    }
  }

  JAXKNN_DEVICE void store() const {
    if (kLists) {
      sync_block();
      s_.counts[(first_row_ + threadIdx.x) * s_.splits + split_] = memory_.counts[threadIdx.x];
      return;
    }
    const int first =
        split_ * kSplitGroups + (threadIdx.x / kWarpSize % 2 * 4 + threadIdx.x % 4) * kPairs;
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const float* const four = bounds_[i / 2] + i % 2 * 4;
      const auto key = [&](int at) {
        return static_cast<uint32_t>(ordered(bit_cast<int>(four[at])));
      };
      store_words(list_of(row(i / 2)) + first + i % 2 * 4, Words{{key(0), key(1), key(2), key(3)}});
    }
  }

  const Sieve& s_;
  SieveMemory& memory_;
  const int split_, first_row_;
  int64_t queries_, points_;  // their first rows
  Interval any_, all_;        // the positions that any of the queries sees, and that all do
  float sums_[kRows / 2][kPairs][4], bounds_[kRows][kPairs];
  uint32_t full_[kRows / 2] = {};  // the rows whose list this lane has found full
};

template <bool kLists>
__global__ void __launch_bounds__(kFilterTile, 2)
    sieve_kernel(const __grid_constant__ Sieve sieve) {
  SieveBlock<kLists>(sieve).run();
}

// A warp finds one query's threshold by bisection, and rounds its last bits up.
template <int kBits>
__global__ void threshold_kernel(const __grid_constant__ Sieve sieve, const int rank) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize;
  const int* const bounds = sieve.lists + row * sieve.splits * kSplitListed + 2 * lane_index();
  uint32_t found = INT32_MIN;
#pragma unroll 1
  for (uint32_t bit = 1u << 31; bit >= 1u << (32 - kBits); bit /= 2) {
    int below = 0;
#pragma unroll 2
    for (int split = 0; split < sieve.splits; ++split) {
      const auto two = Adjacent<int, 2>::from(bounds + split * kSplitGroups);
      below +=
          (two.at[0] < static_cast<int>(found + bit)) + (two.at[1] < static_cast<int>(found + bit));
    }
    if (warp_sum(below) < rank) found += bit;
  }
  const int most = smaller<int>(found + (~0u >> kBits), bit_cast<int>(INFINITY));
  if (lane_index() == 0) sieve.thresholds[row] = bit_cast<float>(ordered(most));
}

}  // namespace jaxknn::gpu
