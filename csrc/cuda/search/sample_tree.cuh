// Farthest point sampling on a tree, several samples at a time.
//
// Each warp proposes the farthest of its points. Distances only fall, so the proposals, best first,
// are the next samples as long as none lies near an earlier one, and each beats all points that
// were not proposed. A sample then visits only the nodes and leaves that it can change.
//
// A round has two block barriers: after the warps propose, and after each has ranked its proposal.
#pragma once

#include "cuda/search/farthest.cuh"

namespace jaxknn::gpu {

template <class Real, int kDim, bool kRescaled = false>
struct Proposal {
  Farthest<Real> point;
  Query<Real, kDim, false, kRescaled> at;
  Real runner_up;  // the distance of the warp's next point
  bool is_sample;
};

// Every piece of state is read only by the thread that wrote it.
template <class Real, int kDim, bool kRescaled>
class TreeSampler {
  using Proposal = gpu::Proposal<Real, kDim, kRescaled>;

 public:
  JAXKNN_DEVICE TreeSampler(const Tree<Real, kDim>& tree, const SampleState<Real>& state,
                            const Home& home)
      : tree_(tree), state_(state), home_(home) {}

  JAXKNN_DEVICE void run(int* found, const SampleRun& run) {
    int i = run.begin;
    while (i < run.end) {
      update_and_propose();
      sync_block();
      rank_own_proposal();
      sync_block();
      const bool is_sample = lane_index() < warps_ && ranked_[lane_index()].is_sample;
      count_ = smaller(lowest_bit(~warp_ballot(is_sample)), run.end - i);
      if (count_ == 0) break;
      if (static_cast<int>(threadIdx.x) < count_)
        found[i + threadIdx.x] = ranked_[threadIdx.x].point.index;
      i += count_;
    }
    for (i += threadIdx.x; i < run.end; i += blockDim.x) found[i] = -1;
    sync_block();
  }

 private:
  JAXKNN_DEVICE void rank_own_proposal() const {
    Proposal own = proposed_[warp_];
    const Proposal other = proposed_[smaller(lane_index(), warps_ - 1)];
    const bool is_earlier =
        lane_index() < warps_ &&
        (lane_index() < warp_ ? !own.point.beats(other.point) : other.point.beats(own.point));
    const bool hinders = other.runner_up >= own.point.squared ||
                         other.at.template squared_to<1>(own.at.at) < own.point.squared;
    own.is_sample = !warp_any(is_earlier && hinders) && own.point.squared >= 0;
    const int rank = count_bits(warp_ballot(is_earlier));
    if (lane_index() == 0) ranked_[rank] = own;
  }

  // Adjacent nodes go to different warps, since they are touched together.
  JAXKNN_DEVICE void update_and_propose() {
    const int first = home_.begin / (kFan * kFan) + warp_;
    bool changed = update_nodes(first, held_) | is_first();
    Farthest<Real> best = held_;
    Real second = -1;
    for (int later = first + blockDim.x; home_.overlaps(1, later); later += blockDim.x) {
      const int own = later + lane_index() * warps_;
      Farthest<Real> found;
      if (home_.overlaps(1, own) && !is_first()) found = state_.nodes[own];
      if (update_nodes(later, found)) state_.nodes[own] = found, changed = true;
      second = larger(second, smaller(found.squared, best.squared));
      if (found.beats(best)) best = found;
    }
    if (!warp_any(changed)) return;

    const Farthest<Real> top = warp_farthest(best);
    const Query<Real, kDim, false, kRescaled> at(tree_.cloud, top.position);
    if (top.squared >= 0) {
      const int leaf = top.position / (kFan * kFan) * kFan + lane_index();
      const int position = top.position / kFan * kFan + lane_index();
      const auto rival = [&](bool counts, const Real& squared) { return counts ? squared : -1; };
      second = larger(larger(second, rival(best.index != top.index, best.squared)),
                      larger(rival(home_.overlaps(0, leaf) && leaf != top.position / kFan,
                                   state_.leaves[leaf].squared),
                             rival(home_.overlaps(-1, position) && position != top.position,
                                   state_.nearest[position])));
    }
    second = warp_greatest(second);
    if (lane_index() == 0) proposed_[warp_] = {top, at, second};
  }

  // Brings the farthest point of this lane's node up to date.
  JAXKNN_DEVICE bool update_nodes(int first, Farthest<Real>& best) const {
    const int own = first + lane_index() * warps_;
    const uint32_t samples = touching(1, own, best.squared, is_first() ? 1 : (1u << count_) - 1);
    for (uint32_t waiting = warp_ballot(samples != 0); waiting != 0; waiting &= waiting - 1) {
      const int lane = lowest_bit(waiting);
      const Farthest<Real> found =
          warp_farthest(update_leaves(first + lane * warps_, shuffle(samples, lane)));
      if (lane_index() == lane) best = found;
    }
    return samples != 0;
  }

  // Gives the farthest point of this lane's leaf of a node.
  JAXKNN_DEVICE Farthest<Real> update_leaves(int node, uint32_t samples) const {
    const int lane = lane_index(), own = node * kFan + lane;
    Farthest<Real> best;
    if (home_.overlaps(0, own) && !is_first()) best = state_.leaves[own];
    const bool touched = touching(0, own, best.squared, samples) != 0;
    for (uint32_t waiting = warp_ballot(touched); waiting != 0;) {
      int leaves[kAtOnce];
      Farthest<Real> points[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        leaves[i] = waiting != 0 ? lowest_bit(waiting) : leaves[0], waiting &= waiting - 1;
        points[i].position = (node * kFan + leaves[i]) * kFan + lane;
      }
      update_points(points, samples);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Farthest<Real> found = warp_farthest(points[i]);
        if (lane == leaves[i]) best = found;
      }
    }
    if (touched) state_.leaves[own] = best;
    return best;
  }

  static constexpr int kAtOnce = kDim * sizeof(Real) <= 12 ? 4 : 2;  // leaves whose loads overlap

  JAXKNN_DEVICE void update_points(Farthest<Real> (&points)[kAtOnce], uint32_t samples) const {
    Real at[kAtOnce][kDim];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int position = points[i].position;
      points[i].index = tree_.cloud.indices[position];
      if (home_.overlaps(-1, position))
        points[i].squared = is_first() ? kInfinity<Real> : state_.nearest[position];
#pragma unroll
      for (int a = 0; a < kDim; ++a)
        at[i][a] = tree_.cloud.template point<kDim>(position)[a * kFan];
    }
#pragma unroll 1
    for (; samples != 0 && !is_first(); samples &= samples - 1) {
      const Proposal& sample = ranked_[lowest_bit(samples)];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Real squared = smaller(points[i].squared, sample.at.template squared_to<1>(at[i]));
        points[i].squared = points[i].position == sample.point.position ? -1 : squared;
      }
    }
#pragma unroll
    for (const Farthest<Real>& point : points) {
      if (home_.overlaps(-1, point.position)) state_.nearest[point.position] = point.squared;
    }
  }

  // Those of some samples that can change the farthest point of a leaf or of a leaf's parent.
  JAXKNN_DEVICE uint32_t touching(int level, int item, Real farthest, uint32_t samples) const {
    if (!home_.overlaps(level, item)) return 0;
    if (is_first()) return samples;
    Real box[2 * kDim];
#pragma unroll
    for (int a = 0; a < 2 * kDim; ++a) box[a] = tree_.box(tree_.starts[level] + item)[a * kFan];
    uint32_t found = 0;
#pragma unroll 1
    for (; samples != 0; samples &= samples - 1) {
      const Proposal& sample = ranked_[lowest_bit(samples)];
      const bool holds = item == sample.point.position >> kFanBits * (level + 1);
      if (holds | (sample.at.template bound<false, 1>(box) < farthest)) found |= samples & -samples;
    }
    return found;
  }

  JAXKNN_DEVICE bool is_first() const { return count_ == 0; }

  const Tree<Real, kDim>& tree_;
  const SampleState<Real>& state_;
  const Home home_;
  const int warps_ = blockDim.x / kWarpSize, warp_ = threadIdx.x / kWarpSize;
  Proposal* const proposed_ = shared_memory<Proposal>();
  Proposal* const ranked_ = proposed_ + warps_;
  int count_ = 0;        // the last round's samples, which lead `ranked_`
  Farthest<Real> held_;  // of this thread's first node
};

}  // namespace jaxknn::gpu
