// Neighbors from the tree. A warp takes one query, and its lanes a node's children or a leaf's points.
#pragma once

#include "cuda/search/selection.cuh"

namespace jaxknn::gpu {

template <class Real, int kDim, class Selection>
struct Descent {
  const Tree<Real, kDim>& layout;  // the batch's, whose levels stay in constant memory
  const Tree<Real, kDim> tree;
  const Query<Real, kDim> query;
  const Answer<Real> answer;
  const Real limit;
  Selection selection;
  int within = 0;  // this lane's share

  // Goes through the children, on `kLevel`, of one parent: the most promising first.
  template <int kLevel>
  __device__ __forceinline__ void visit(int parent) {
    const int child = parent * kFan + lane_index();
    if constexpr (kLevel < 0) {
      const Candidate<Real> point = {query.squared_to(tree.cloud, child), tree.cloud.indices[child]};
      const bool counts = (tree.cloud.segments[child] == query.segment) & (point.squared <= limit);
      within += counts;
      selection.offer(counts && !answer.excludes(point.index) ? point : Candidate<Real>{});
    } else {
      // A level above the tree has one node, which is always visited.
      Prospect<Real> own = {{}, 0, lane_index() == 0, 0};
      if (kLevel < layout.levels) {
        own = Prospect<Real>::of(tree, layout.starts[kLevel] + child, query, limit, static_cast<bool>(answer.s.counts));
      }
      const uint32_t turn = own.turn(lane_index());
#pragma unroll 1
      for (;;) {
        const uint32_t next = warp_min(own.must_visit | (own.best < selection.worst) ? turn : ~0u);
        if (next >> 31) break;
        if (next == turn) own = {{}, 0, false, 0};
        visit<kLevel - 1>(parent * kFan + next % kFan);
        if (kLevel >= layout.levels) break;
      }
      within += own.within;
    }
  }
};

template <class Real, int kDim, class Selection>
__global__ void __launch_bounds__(128)
    descent_kernel(const __grid_constant__ Search s, const __grid_constant__ Tree<Real, kDim> trees,
                   const __grid_constant__ Cloud<Real> all_queries, const Divisor blocks) {
  int entry = blockIdx.x;
  const int warp = shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  const int position = blocks.divide(entry) * (blockDim.x / kWarpSize) + warp;
  if (position >= s.query_count) return;
  const Cloud<Real> queries = all_queries[s.has_queries ? entry : s.cloud_of(entry)];
  Descent<Real, kDim, Selection> descent = {trees,
                                            trees[s.cloud_of(entry)],
                                            {queries, position, Space<Real>(s, entry)},
                                            {s, entry, queries.index(position)},
                                            squared_limit<Real>(s, entry)};
  descent.selection.start(s.width, shared_memory<Candidate<Real>>() + warp * s.width);
  if (descent.query.segment != kNoSegment) descent.template visit<Tree<Real, kDim>::kMaxLevels - 1>(0);
  descent.selection.write(descent.answer);
  const int within = warp_sum(descent.within);
  if (lane_index() == 0) descent.answer.write_count(within);
}

}  // namespace jaxknn::gpu
