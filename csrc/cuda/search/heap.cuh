// The best k candidates of each lane's own query, in shared memory.
#pragma once

#include "cuda/search/selection.cuh"

namespace jaxknn::gpu {

// A heap with the worst on top and four children to a node, so that it is two steps deep for most
// k.
template <class Real>
class Heaps {
 public:
  static constexpr int kChildren = 4, kPitch = kWarpSize * sizeof(Candidate<Real>);

  // For a warp. The last family is filled up with candidates that never rise.
  __host__ __device__ static constexpr int bytes(int k) { return (k + kChildren - 1) * kPitch; }

  Candidate<Real> worst;  // only what comes before it can enter

  // Empty places have negative indices that differ, so all candidates have different ranks.
  JAXKNN_DEVICE Heaps(Shared start, int k, Real limit, bool has_query)
      : own_(start + lane_index() * sizeof(Candidate<Real>)), k_(k) {
    for (int i = 0; i < k + kChildren - 1; ++i)
      at(own_, i) = i < k ? Candidate<Real>{limit, kNoIndex - i} : Candidate<Real>::least();
    worst = has_query ? at(own_, 0) : Candidate<Real>{-1, 0};
  }

  JAXKNN_DEVICE void offer(const Candidate<Real>& candidate) {
    if (!(candidate < worst)) return;
    int hole = 0;
#pragma unroll 1
    for (int first = 1; first < k_; first = kChildren * hole + 1) {
      Candidate<Real> top = at(own_, first);
      int child = 0;
#pragma unroll
      for (int i = 1; i < kChildren; ++i) {
        const Candidate<Real> next = at(own_, first + i);
        child = top < next ? i : child, top = choose(top < next, next, top);
      }
      if (!(candidate < top)) break;
      at(own_, hole) = top, hole = first + child;
    }
    at(own_, hole) = candidate;
    worst = at(own_, 0);
  }

  // Offers the candidates of the warp whose heaps lie `bytes_later`.
  JAXKNN_DEVICE void merge(int bytes_later) {
    for (int i = 0; i < k_; ++i) {
      const Candidate<Real> other = at(own_ + bytes_later, i);
      if (is_real(other)) offer(other);
    }
  }

  // Writes the results of the first `count` lanes. Adjacent lanes take one query's candidates, and
  // count their ranks.
  JAXKNN_DEVICE void write(const Answer<Real>& own, int count) const {
    sync_warp();
    const Shared start = own_ - lane_index() * sizeof(Candidate<Real>);
    const float inverse = reciprocal(static_cast<float>(k_));
#pragma unroll 1
    for (int item = lane_index(); item < kWarpSize * k_; item += kWarpSize) {
      const int lane = static_cast<int>((item + 0.5f) * inverse);
      const Shared heap = start + lane * sizeof(Candidate<Real>);
      const Candidate<Real> found = at(heap, item - lane * k_);
      int rank = 0;
#pragma unroll 4
      for (int i = 0; i < k_; ++i) rank += at(heap, i) < found;
      const Answer<Real> answer = {own.s, own.entry, shuffle(own.query, lane)};
      if (lane < count) answer.write(rank, is_real(found) ? found : Candidate<Real>{});
    }
  }

 private:
  JAXKNN_DEVICE static bool is_real(const Candidate<Real>& candidate) {
    return static_cast<int>(candidate.index) >= 0;
  }
  JAXKNN_DEVICE static Candidate<Real>& at(Shared heap, int node) {
    return shared_at<Candidate<Real>>(heap + node * kPitch);
  }

  const Shared own_;
  const int k_;
};

}  // namespace jaxknn::gpu
