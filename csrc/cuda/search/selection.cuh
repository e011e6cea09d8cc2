// The best k candidates of one query, kept in order by a whole warp.
#pragma once

#include "cuda/device/grid.h"
#include "cuda/device/ptx.cuh"
#include "search/steps.h"

namespace jaxknn::gpu {

JAXKNN_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// Adjacent numbers that one instruction loads.
template <class T, int kCount>
struct alignas(smaller<int>(kCount * sizeof(T), 16)) Adjacent {
  T at[kCount];

  JAXKNN_DEVICE static Adjacent from(const T* first) {
    return *reinterpret_cast<const Adjacent*>(first);
  }
};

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

  JAXKNN_DEVICE void start(int k, Real limit, Candidate<Real>*) {
    k_ = k, own_ = {limit, kNoIndex};
    worst = {k == 0 ? -1 : limit, k == 0 ? 0 : kNoIndex};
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

// For any k, in a list in shared memory.
template <class Real>
class ListSelection {
 public:
  Candidate<Real> worst;

  JAXKNN_DEVICE void start(int k, Real limit, Candidate<Real>* list) {
    k_ = k, list_ = list, worst = {limit, kNoIndex};
    for (int i = lane_index(); i < k; i += kWarpSize) list[i] = worst;
    sync_warp();
  }

  // Sorts the candidates, and moves each of them and each listed one straight to its new rank.
  JAXKNN_DEVICE void offer(Candidate<Real> candidate, bool exists) {
    if (!exists || !(candidate < worst)) candidate = {};
    const int entering = count_bits(warp_ballot(candidate.index != kNoIndex));
    if (entering == 0) return;
    sort_lanes(candidate, true);
    const int before = first_where(0, filled_, [&](int at) { return !(list_[at] < candidate); });
    const int unmoved = shuffle(before, 0);
    for (int end = filled_; end > unmoved; end -= kWarpSize) {
      const int i = end - 1 - lane_index();
      const Candidate<Real> moving = list_[larger(i, unmoved)];
      int shift = 0;  // the candidates that come before it
#pragma unroll
      for (int step = kWarpSize / 2; step > 0; step /= 2)
        shift += shuffle(before, shift + step - 1) <= i ? step : 0;
      shift += shuffle(before, kWarpSize - 1) <= i;
      sync_warp();
      if (i >= unmoved && i + shift < k_) list_[i + shift] = moving;
    }
    sync_warp();
    if (lane_index() < entering && before + lane_index() < k_)
      list_[before + lane_index()] = candidate;
    sync_warp();
    filled_ = smaller(filled_ + entering, k_);
    worst = list_[k_ - 1];
  }

  JAXKNN_DEVICE void write(const Answer<Real>& answer) const {
    for (int i = lane_index(); i < k_; i += kWarpSize) answer.write(i, list_[i]);
  }

 private:
  Candidate<Real>* list_;
  int k_, filled_ = 0;
};

}  // namespace jaxknn::gpu
