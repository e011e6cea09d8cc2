// Moves each slot of a piece to its place in the segment:
//
//   place = slots with smaller digits + those of this digit in earlier pieces, warps and lanes
//
// Each warp takes a run of slots and has counters of its own, which keeps the sort stable. Block
// barriers separate five phases: clear, rank within warps, sum over warps and digits, order the
// piece in shared memory, and write it out in runs.
#pragma once

#include "cuda/transpose/level.cuh"

namespace jaxknn::gpu {

class Placing {
 public:
  struct alignas(8) Two {
    int first, second;
  };

  // The ordered piece takes the counters' room.
  static int shared_bytes(int digits, int threads) {
    const int counters = threads / kWarpSize * row(digits) * sizeof(uint16_t);
    return (kWarpSize + row(digits) / 2) * sizeof(Two) +
           larger<int>(counters, threads * SortPlan::kRounds * sizeof(Two));
  }

  JAXKNN_DEVICE Placing(const Level& level, const Piece& piece)
      : level_(level),
        piece_(piece),
        row_(row(level.digits)),
        warps_(blockDim.x / kWarpSize),
        warp_sums_(shared_memory<Two>()),
        shifts_(reinterpret_cast<int*>(warp_sums_ + kWarpSize)),
        counters_(reinterpret_cast<uint16_t*>(shifts_ + row_)) {}

  JAXKNN_DEVICE void run() const {
    constexpr int kRounds = SortPlan::kRounds;
    const int warp = threadIdx.x / kWarpSize;
    const int rounds = ceil_div<uint32_t>(piece_.size, blockDim.x);
    const int first = warp * rounds * kWarpSize + lane_index();
    const int left = smaller(piece_.size - first, rounds * kWarpSize);
    const auto has = [&](int round) { return round * kWarpSize < left; };
    uint16_t* const own_counters = counters_ + warp * row_;

    int key[kRounds], slot[kRounds];
    uint32_t places[kRounds / 2] = {};  // two in each
    const int* const keys = level_.keys + piece_.first(level_) + first;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) key[i] = has(i) ? keys[i * kWarpSize] : 0;
    for (int i = threadIdx.x; i < warps_ * row_ / 8; i += blockDim.x)
      reinterpret_cast<Words*>(counters_)[i] = {};
    sync_block();
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if (i >= rounds) break;
      key[i] = sort_key(key[i], level_.t.keys);
      places[i / 2] += rank(own_counters, level_.digit_of(key[i]), has(i)) << i % 2 * 16;
    }
    const int* const slots = level_.slots + piece_.first(level_) + first;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      slot[i] = piece_.begin + first + i * kWarpSize;
      if (has(i) && !level_.is_first) slot[i] = slots[i * kWarpSize];
    }
    sum_counters();
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      places[i / 2] += uint32_t{own_counters[level_.digit_of(key[i])]} << i % 2 * 16;
    sync_block();
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if (has(i)) ordered()[places[i / 2] >> i % 2 * 16 & 0xffff] = {key[i], slot[i]};
    }
    sync_block();
    write();
  }

 private:
  JAXKNN_PORTABLE static int row(int digits) { return ceil_div(digits, 8) * 8; }
  JAXKNN_DEVICE Two* ordered() const { return reinterpret_cast<Two*>(counters_); }

  // Among the warp's slots of that digit so far.
  JAXKNN_DEVICE uint32_t rank(uint16_t* counters, int digit, bool exists) const {
    uint32_t peers = warp_ballot(exists);
    const auto compare = [&](int begin, int end) {
#pragma unroll
      for (int bit = begin; bit < end; ++bit) peers = agreeing_lanes(peers, digit & 1 << bit);
    };
    compare(0, 5);
    if (level_.digits > 1 << 5) compare(5, 10);
    if (level_.digits > 1 << 10) compare(10, 12);
    const uint32_t earlier = peers & ((1u << lane_index()) - 1), before = counters[digit];
    sync_warp();
    if (exists && earlier == 0) counters[digit] = before + count_bits(peers);
    sync_warp();
    return before + count_bits(earlier);
  }

  // Turns each counter into the place in the piece where its slots start, and finds each digit's
  // shift from there to the table. A thread takes two digits, whose counters share a word.
  JAXKNN_DEVICE void sum_counters() const {
    Two carried = {0, piece_.segment.begin};  // places in the piece, and in the table
    for (int base = 0; base < level_.digits; base += 2 * blockDim.x) {
      const int digit = base + 2 * threadIdx.x;
      const int warps = digit < level_.digits ? warps_ : 0;
      const auto word = [&](int warp) -> uint32_t& {
        return *reinterpret_cast<uint32_t*>(counters_ + warp * row_ + digit);
      };
      int before[2] = {}, all[2] = {};
      const int pieces = piece_.segment.pieces;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (pieces == 1 || digit + i >= level_.digits) continue;
        all[i] = piece_.counts(level_, pieces - 1)[digit + i];
        if (piece_.number > 0) before[i] = piece_.counts(level_, piece_.number - 1)[digit + i];
      }
      sync_block();
      uint32_t both = 0;
#pragma unroll 4
      for (int warp = 0; warp < warps; ++warp) both += word(warp);
      const int own[2] = {static_cast<int>(both & 0xffff), static_cast<int>(both >> 16)};
      if (pieces == 1) all[0] = own[0], all[1] = own[1];

      Two start = sum_before({own[0] + own[1], all[0] + all[1]}, carried);
      both = start.first + ((start.first + own[0]) << 16);
#pragma unroll 4
      for (int warp = 0; warp < warps; ++warp) both += word(warp), word(warp) = both - word(warp);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (digit + i >= level_.digits) break;
        shifts_[digit + i] = start.second + before[i] - start.first;
        if (piece_.number == 0) save_offset(digit + i, start.second);
        start.first += own[i], start.second += all[i];
      }
    }
    sync_block();
  }

  // The sums over earlier threads, from `carried` on, which then gains those over all.
  JAXKNN_DEVICE Two sum_before(const Two& own, Two& carried) const {
    const int warp = threadIdx.x / kWarpSize;
    const Two within = {inclusive_sum(own.first), inclusive_sum(own.second)};
    if (lane_index() == kWarpSize - 1) warp_sums_[warp] = within;
    sync_block();
    const Two of_warp = lane_index() < warps_ ? warp_sums_[lane_index()] : Two{};
    const auto join = [&](int& all, int of_warp, int before) {
      const int through = inclusive_sum(of_warp);
      before += all + shuffle(through - of_warp, warp);
      all += shuffle(through, kWarpSize - 1);
      return before;
    };
    return {join(carried.first, of_warp.first, within.first - own.first),
            join(carried.second, of_warp.second, within.second - own.second)};
  }

  // Other blocks are reading the segment's own start, which an earlier level wrote.
  JAXKNN_DEVICE void save_offset(int digit, int place) const {
    const int first = level_.first_key(piece_.of_segment), later = digit << level_.shift;
    if (later <= level_.t.keys - first && (digit > 0 || level_.is_first))
      level_.offsets(piece_.table)[first + later] = place;
  }

  JAXKNN_DEVICE void write() const {
    const int64_t first = int64_t{piece_.table} * level_.t.pairs;
    int *const keys = level_.sorted_keys + first, *const slots = level_.sorted_slots + first;
#pragma unroll 4
    for (int i = threadIdx.x; i < piece_.size; i += blockDim.x) {
      const auto [key, slot] = ordered()[i];
      const int place = i + shifts_[level_.digit_of(key)];
      slots[place] = slot;
      if (level_.shift > 0) keys[place] = key;
    }
  }

  const Level& level_;
  const Piece& piece_;
  const int row_, warps_;
  Two* const warp_sums_;
  int* const shifts_;         // [row]
  uint16_t* const counters_;  // [warps, row]
};

__global__ void __launch_bounds__(SortPlan::kThreads, 2)
    place_slots_kernel(const __grid_constant__ Level level) {
  const Piece piece = Piece::of_block(level);
  Placing(level, piece).run();
}

}  // namespace jaxknn::gpu
