// Runs a pass of mma/attention.cuh on one work tile of a tiled table, of grouped heads or of
// blocks.
//
//   block:  | head-dim split 0: warp 0, warp 1, ... | head-dim split 1: ... |
//
// Each warp owns 16 of the tile's rows, and all share the list: see plan.h and pipeline.cuh. The
// Problem comes with every (token, head) as a token, so that the rows of a patch may be any mix.
//
// A pass by query cannot leave its splits' results in the workspace, because it corrects the whole
// row's gradient before rounding it. So where work tiles are few, *list splits* take the place of
// head-dim splits in a block, and add up their sums in shared memory.
#pragma once

#include "cuda/mma/attention.cuh"
#include "cuda/table_sm80/pipeline.cuh"

namespace jaxknn::gpu {

// There is no bias or dropout.
template <class T, Build kBuild, bool kListSplits>
struct ListAssignment : Assignment<T, kBuild> {
  using Base = Assignment<T, kBuild>;
  using Base::p;

  int result_entry;
  ListSplit list_split;

  JAXKNN_DEVICE auto hooks() const {
    auto found = Base::hooks();
    found.mods.weight.applies = false;
    return found;
  }
  // A soft cap takes the build for head-dim splits, also with just one.
  template <class... Tiles>
  JAXKNN_DEVICE void complete_dots(Tiles&... tiles) const {
    if (this->warps.dim_splits > 1) Base::complete_dots(tiles...);
  }
  // Returns whether this warp now has the whole list's sums. Each is a struct of floats, and those
  // of a split fit into its stages.
  template <class... Sums>
  JAXKNN_DEVICE bool complete_sums(Sums&... sums) const {
    const DimSplit& own = this->dim_split;
    const auto add_up = [&](auto& sum) {
      constexpr int kCount = sizeof(sum) / sizeof(float);
      const auto for_each = [&](int split, auto body) {
        Shared at = own.memory + split * this->warps.split_bytes + own.thread * sizeof(float);
#pragma unroll
        for (int i = 0; i < kCount; ++i, at += own.threads * sizeof(float))
          body(reinterpret_cast<float*>(&sum)[i], shared_at<float>(at));
      };
      sync_block();
      for_each(0, [](float x, float& stored) { stored = x; });
      sync_block();
#pragma unroll 1
      for (int other = 1; list_split.index == 0 && other < list_split.count; ++other)
        for_each(other, [](float& x, float stored) { x += stored; });
    };
    if constexpr (kListSplits) (add_up(sums), ...);
    return list_split.index == 0;
  }
  // clang-format off
  template <class... Any> JAXKNN_DEVICE void drop(const Any&...) const {}
  template <class... Any> JAXKNN_DEVICE uint32_t slot(const Any&...) const { return 0; }
  JAXKNN_DEVICE uint32_t dropout_seed(int) const { return 0; }
  JAXKNN_DEVICE auto bias_adder(const ListSource<T>&) const { return [](const auto&...) {}; }
  // clang-format on

  template <int kDim, Side kSide>
  JAXKNN_DEVICE void store(const PatchSums<T, kDim>& sums, const Operand& array, int dim,
                           const WorkTile<kSide>& tile) const {
    const HeadRows<T> whole(array.at<T>(result_entry), 0, array.token_bytes, dim);
    sums.store(this->own_columns(whole), tile.result, p.leak_flag);
  }
  JAXKNN_DEVICE float& result(const Operand& array, int row) const {
    return array.at<float>(result_entry)[row];
  }

  JAXKNN_DEVICE ListSource<T> keys_and_values(bool) const {
    return {this->rows(p.key, p.dim, 0), this->rows(p.value, p.value_dim, 0), nullptr};
  }
  JAXKNN_DEVICE ListSource<T> queries_and_d_outputs(int) const {
    return {this->rows(p.query, p.dim, 0), this->rows(p.d_output, p.value_dim, 0),
            p.row_terms.template at<const RowTail>(this->entry)};
  }
};

// The bound on threads is what limits the registers.
template <class Kernel, class T, int kDim, Build kBuild, bool kListSplits>
__global__ void __launch_bounds__(threads_for(Kernel::kRegisters), 1)
    list_kernel(const __grid_constant__ Problem p, const __grid_constant__ ListPlan plan) {
  DimSplit dim_split =
      kBuild == Build::kDimSplits || kListSplits ? DimSplit::one_of(plan) : DimSplit::whole();
  ListSplit list_split;
  if (kListSplits) list_split = {dim_split.index, plan.list_splits}, dim_split.index = 0;
  const WorkTile<Kernel::kSide> tile(p, plan, dim_split, list_split);
  Pipeline<T, kDim, Kernel::kSide> pipeline(plan, tile, dim_split);
  const ListAssignment<T, kBuild, kListSplits> at = {
      {p, plan, dim_split, tile.entry, 0}, tile.result_entry, list_split};
  Kernel::run(at, tile, pipeline);
}

}  // namespace jaxknn::gpu
