// The best k candidates of one query, kept in order by a whole warp.
#pragma once

#include "cuda/device/adjacent.cuh"
#include "cuda/device/warp.cuh"
#include "search/steps.h"

namespace jaxknn::gpu {

template <class Real>
JAXKNN_DEVICE Candidate<Real> from_lane(const Candidate<Real>& own, int lane) {
  return {shuffle(own.squared, lane), shuffle(own.index, lane)};
}

// Without a branch.
template <class Real>
JAXKNN_DEVICE Candidate<Real> choose(bool first, const Candidate<Real>& a,
                                     const Candidate<Real>& b) {
  return {first ? a.squared : b.squared, first ? a.index : b.index};
}

// Sorts each run of `size` lanes that holds a bitonic sequence.
template <class Real>
JAXKNN_DEVICE void merge_lanes(Candidate<Real>& own, int size, bool rising) {
#pragma unroll
  for (int mask = size / 2; mask > 0; mask /= 2) {
    const Candidate<Real> other = {shuffle_xor(own.squared, mask), shuffle_xor(own.index, mask)};
    own = choose((other < own) == (rising == !(threadIdx.x & mask)), other, own);
  }
}

template <class Real>
JAXKNN_DEVICE void sort_lanes(Candidate<Real>& own, bool rising) {
#pragma unroll
  for (int size = 2; size <= kWarpSize; size *= 2)
    merge_lanes(own, size, rising == !(lane_index() & size));
}

// For k up to 32: lane i holds the candidate of rank i.
template <class Real>
class LaneSelection {
 public:
  Candidate<Real> worst;  // only what comes before it can enter

  __host__ __device__ static constexpr int capacity(int) { return 0; }

  JAXKNN_DEVICE void start(int k, const Candidate<Real>& limit, Candidate<Real>*) {
    k_ = k, own_ = limit, worst = k == 0 ? limit.least() : limit;
  }

  // Takes a candidate from each lane that has one.
  JAXKNN_DEVICE void offer(Candidate<Real> candidate, bool exists) {
    constexpr int kSortFrom = 9;
    uint32_t waiting = warp_ballot(exists & (candidate < worst));
    if (waiting == 0) return;
    if (count_bits(waiting) >= kSortFrom) {
      if (!exists) candidate = {};
      sort_lanes(candidate, false);
      if (candidate < own_) own_ = candidate;
      merge_lanes(own_, kWarpSize, true);
    } else {
      do {
        const Candidate<Real> next = from_lane(candidate, lowest_bit(waiting));
        const Candidate<Real> before = from_lane(own_, (lane_index() - 1) & (kWarpSize - 1));
        own_ =
            choose(next < own_, choose((lane_index() > 0) & (next < before), before, next), own_);
      } while (waiting &= waiting - 1);
    }
    worst = from_lane(own_, k_ - 1);
  }

  JAXKNN_DEVICE void write(const Answer<Real>& answer) const {
    if (lane_index() < k_) answer.write(lane_index(), own_);
  }

 private:
  Candidate<Real> own_;
  int k_;
};

// For any k. Items wait in shared memory in no order, and are cut back to about k whenever the list
// is full. Only the last ones are sorted.
template <class Item>
class ListSelection {
 public:
  Item worst;  // only what comes before it can enter

  __host__ __device__ static constexpr int capacity(int k) {
    return k + smaller(k, 512) + 3 * kWarpSize;
  }

  JAXKNN_DEVICE void start(int k, const Item& limit, Item* list) {
    k_ = k, list_ = list, worst = k == 0 ? Item::least() : limit;
  }

  JAXKNN_DEVICE void offer(const Item& item, bool exists) {
    append(list_, filled_, item, exists && item < worst);
    if (filled_ > capacity(k_) - kWarpSize) cut(true);
  }

  template <class Answer>
  JAXKNN_DEVICE void write(const Answer& answer) {
    const Pivot below = filled_ > larger(k_, kWarpSize) ? cut(false) : Pivot{};
    // Just over k items would double the network, so the last few are sorted apart.
    const int all = filled_;
    Item* const rest = list_ + all;
    if (below.count > 0 && 2 * all - below.count <= capacity(k_)) keep_up_to(below.item, rest);
#pragma unroll 1
    for (int part = 0; part < 2; ++part) sort(part ? rest : list_, part ? all - filled_ : filled_);
#pragma unroll 1
    for (int i = lane_index(); i < k_; i += kWarpSize)
      answer.write(i, i < filled_ ? list_[i] : i < all ? rest[i - filled_] : Item{});
  }

 private:
  struct Pivot {
    Item item;
    int count;  // of the items up to it
  };

  JAXKNN_DEVICE static void append(Item* list, int& filled, const Item& item, bool enters) {
    const uint32_t lanes = warp_ballot(enters);
    if (enters) list[filled + count_bits(lanes & ((1u << lane_index()) - 1))] = item;
    filled += count_bits(lanes);
  }

  // The others go to `rest`, if that is not null.
  JAXKNN_DEVICE void keep_up_to(const Item& pivot, Item* rest) {
    const int all = filled_;
    filled_ = 0;
#pragma unroll 1
    for (int first = 0, moved = 0; first < all; first += kWarpSize) {
      const Item item = list_[smaller(first + lane_index(), all - 1)];
      const bool exists = first + lane_index() < all, is_later = pivot < item;
      sync_warp();
      append(list_, filled_, item, exists && !is_later);
      if (rest) append(rest, moved, item, exists && is_later);
    }
    sync_warp();
  }

  JAXKNN_DEVICE int count_up_to(const Item& pivot) const {
    int count = 0;
#pragma unroll 4
    for (int first = 0; first < filled_; first += kWarpSize) {
      const int i = first + lane_index();
      count += (i < filled_) & !(pivot < Item(list_[smaller(i, filled_ - 1)]));
    }
    return warp_sum(count);
  }

  // Keeps all up to the least of 32 samples that has k items up to it, and gives the sample before
  // that. If it must make room and keeps too many, it sorts.
  JAXKNN_DEVICE Pivot cut(bool makes_room) {
    sync_warp();
    const int apart = filled_ / kWarpSize, all = filled_;
    const Item own = list_[lane_index() * apart];
    int rank = 0, kept = all;
    Pivot below = {};
#pragma unroll 8
    for (int lane = 0; lane < kWarpSize; ++lane) rank += Item(list_[lane * apart]) < own;
    first_where(0, kWarpSize, [&](int wanted) {
      const Item pivot = list_[lowest_bit(warp_ballot(rank == wanted)) * apart];
      const int count = count_up_to(pivot);
      if (count >= k_) worst = pivot, kept = count;
      if (count < k_) below = {pivot, count};
      return count >= k_;
    });
    if (makes_room && 2 * kept > k_ + all) {
      sort(list_, filled_);
      filled_ = k_, worst = list_[k_ - 1];
      sync_warp();
    } else {
      keep_up_to(worst, nullptr);
    }
    return below;
  }

  JAXKNN_DEVICE static void order(Item& low, Item& high) {
    const Item first = low;
    if (high < low) low = high, high = first;
  }

  // A bitonic network whose every step puts the smaller first, so that it takes any length. A lane
  // does two steps at once, on four items.
  JAXKNN_DEVICE static void sort(Item* list, int count) {
    sync_warp();
#pragma unroll 1
    for (int half = 1; half < count; half *= 2) {
#pragma unroll 1
      for (int apart = half, flip = 2 * half - 1; apart > 0; flip = apart /= 4) {
        if (apart == 1) apart = flip = 2;  // the further step does no harm
        const int next = apart / 2;
        const auto lowest = [&](int four) { return four + 3 * (four & -next); };
#pragma unroll 1
        for (int first = 0; lowest(first) < count; first += kWarpSize) {
          const int low = lowest(first + lane_index()), high = (low ^ flip) & ~next;
          const int at[4] = {low, low + next, high, high + next};
          Item items[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if (at[i] < count) items[i] = list[at[i]];
          }
          if (flip == apart) {
            order(items[0], items[2]), order(items[1], items[3]);
          } else {
            order(items[0], items[3]), order(items[1], items[2]);
          }
          order(items[0], items[1]), order(items[2], items[3]);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if (at[i] < count) list[at[i]] = items[i];
          }
        }
        sync_warp();
      }
    }
  }

  Item* list_;
  int k_, filled_ = 0;
};

}  // namespace jaxknn::gpu
