// Neighbors from the tree. A warp takes one query, and its lanes a node's children or a leaf's
// points.
//
// It visits children nearest first, and skips one whose box cannot beat the worst neighbor so far.
// Warps share nothing, so there is no block barrier.
#pragma once

#include "cuda/search/selection.cuh"

namespace jaxknn::gpu {

// If kPlain, space is open, there is no radius, and the search is not causal.
template <class Real, int kDim, class Selection, bool kPlain>
struct Descent {
  const Tree<Real, kDim>& layout;  // the batch's, whose levels stay in constant memory
  const Query<Real, kDim, !kPlain> query;
  const Home home;
  const Sight sight;
  const Real limit;
  const bool counts;
  // This lane's part of the first leaf, and of the first nodes.
  const Real *points, *boxes;
  const uint32_t *indices, *lowest;
  Selection selection;
  int within = 0;  // this lane's share

  JAXKNN_DEVICE void visit_leaf(uint32_t leaf, bool is_first) {
    const Real squared = query.squared_to(step(points, leaf, kDim * kFan));
    const uint32_t index = *step(indices, leaf, kFan);
    const bool in_segment =
        in_range(leaf * kFan + lane_index() - home.begin, home.end - home.begin);
    if (!kPlain && !is_first) within += in_segment & (squared <= limit);
    if (!kPlain && !is_first && static_cast<int>(leaf) == home.leaf) return;
    selection.offer({squared, index}, in_segment & sight.sees(index));
  }

  // Goes through the children, on `kLevel`, of one parent: the nearest first.
  template <int kLevel>
  JAXKNN_DEVICE void visit(uint32_t parent) {
    // A level above the tree has one node, which is always visited.
    const bool exists = kLevel < 2 || kLevel < layout.levels;
    Prospect<Real> own;
    if (exists) {
      const uint32_t family = layout.starts[kLevel] / kFan + parent;
      own = Prospect<Real>::of_node(
          query, home, kLevel, parent * kFan + lane_index(), step(boxes, family, 2 * kDim * kFan),
          *step(lowest, family, kFan), limit, !kPlain && counts, sight.last);
    }
    uint32_t turn = own.turn(lane_index());
#pragma unroll 1
    do {
      // Never under a condition: ptxas 13.0 can guard a `redux` with the wrong predicate.
      const uint32_t next = warp_min(!exists                                         ? 0
                                     : own.must_visit | (own.best < selection.worst) ? turn
                                                                                     : ~0u);
      if (next == ~0u) break;
      if (next == turn) turn = ~0u, own.within = 0;
      if constexpr (kLevel == 0) {
        visit_leaf(parent * kFan + next % kFan, false);
      } else {
        visit<kLevel - 1>(parent * kFan + next % kFan);
      }
    } while (exists);
    if (!kPlain) within += own.within;
  }

 private:
  template <class T>
  JAXKNN_DEVICE static const T* step(const T* first, uint32_t count, int stride) {
    return reinterpret_cast<const T*>(
        advance(reinterpret_cast<char*>(const_cast<T*>(first)), count, stride * sizeof(T)));
  }
};

template <class Selection, bool kPlain, class Real, int kDim>
JAXKNN_DEVICE void descend(const Search& s, const Located<Real, kDim>& located,
                           const Cloud<Real>& all_queries, int entry, int position) {
  const int warp = threadIdx.x / kWarpSize, lane = lane_index();
  const Cloud<Real> queries = all_queries[s.queries_of(entry)];
  const Tree<Real, kDim> tree = located.trees[s.cloud_of(entry)];
  const Answer<Real> answer = {s, entry, queries.index(position)};
  Descent<Real, kDim, Selection, kPlain> descent = {
      located.trees,
      {queries, position, kPlain ? Space<Real>() : Space<Real>(s, entry)},
      located.home(s, entry, position),
      {answer.excluded(), kPlain ? INT32_MAX : answer.last()},
      kPlain ? kInfinity<Real> : squared_limit<Real>(s, entry),
      static_cast<bool>(s.counts),
      kept(tree.cloud.coordinates + lane),
      kept(tree.boxes + lane),
      kept(tree.cloud.indices + lane),
      kept(tree.lowest + lane)};
  descent.selection.start(s.width, {descent.limit, kNoIndex},
                          shared_memory<Candidate<Real>>() + warp * Selection::capacity(s.width));
  if (descent.home.begin < descent.home.end) {
    descent.visit_leaf(descent.home.leaf, true);
    descent.template visit<Tree<Real, kDim>::kMaxLevels - 1>(0);
  }
  descent.selection.write(answer);
  if (kPlain) return;
  const int within = warp_sum(descent.within);
  if (lane == 0) answer.write_count(within);
}

template <class Real, int kDim, class Selection, bool kPlain>
__global__ void __launch_bounds__(128)
    descent_kernel(const __grid_constant__ Search s,
                   const __grid_constant__ Located<Real, kDim> located,
                   const __grid_constant__ Cloud<Real> all_queries, const Divisor blocks) {
  int entry = blockIdx.x;
  const int warp = shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  const int position = blocks.divide(entry) * (blockDim.x / kWarpSize) + warp;
  if (position < s.query_count)
    descend<Selection, kPlain>(s, located, all_queries, entry, position);
}

}  // namespace jaxknn::gpu
