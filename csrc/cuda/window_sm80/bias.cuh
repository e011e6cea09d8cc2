// The part of a position bias that a block meets in one KV tile, and the sums for its gradient.
#pragma once

#include "cuda/window_sm80/boxes.cuh"

namespace jaxknn::gpu {

// The address of a pair's *cell* is the sum of a part from its row and a part from its column.
template <Side kSide>
class StagedBias {
 public:
  JAXKNN_DEVICE StagedBias(const Window& window, const PatchPlan& plan, const Site<kSide>& site,
                           const Box& kv_tile)
      : window_(window), plan_(plan), site_(site), kv_tile_(kv_tile) {}

  JAXKNN_DEVICE void load(const float* bias) const {
    for_each_cell([&](Shared cell, int offset) { copy_async<4>(cell, bias + offset); });
  }

  // The arguments count from the KV tile's corner.
  JAXKNN_DEVICE int column_part(int line, int column) const {
    return kSign * (line * plan_.axes[1].cell_pitch + column * plan_.axes[2].cell_pitch);
  }

  JAXKNN_DEVICE int plane_part(int plane) const {
    return first_cell(plan_, site_.dim_split) + kSign * plane * plan_.axes[0].cell_pitch;
  }

  // That of this lane's row h, along one axis.
  JAXKNN_DEVICE int row_part(int h, int a) const {
    const int distance = kSign * (kv_tile_.along[a].begin - site_.place[h][a]);
    return (distance - distances(a).begin) * plan_.axes[a].cell_pitch;
  }

  // A cell's sums for one warp lie at kBiasCopies * cell plus this.
  JAXKNN_DEVICE static Shared sums_start(const PatchPlan& plan, const DimSplit& dim_split,
                                         int warp) {
    return dim_split.memory + plan.bias_sums_start +
           kBiasCopies * (4 * warp * plan.bias_cells - first_cell(plan, dim_split));
  }

  JAXKNN_DEVICE static void clear_sums(const PatchPlan& plan, const DimSplit& dim_split) {
    for (int i = dim_split.thread; i < plan.warps * plan.bias_cells; i += dim_split.threads) {
      shared_at<Words>(dim_split.memory + plan.bias_sums_start + i * sizeof(Words)) = {};
    }
  }

  // Adds every warp's sums to the block's part of the gradient, and clears them.
  JAXKNN_DEVICE void flush(float* part) const {
    for_each_cell([&](Shared cell, int offset) {
      float sum = 0;
#pragma unroll 1
      for (int warp = 0; warp < plan_.warps; ++warp) {
        Words& copies =
            shared_at<Words>(sums_start(plan_, site_.dim_split, warp) + kBiasCopies * cell);
        const Words words = copies;
#pragma unroll
        for (uint32_t word : words.word) sum += bit_cast<float>(word);
        copies = {};
      }
      add_later(part + offset, sum);
    });
  }

 private:
  static constexpr bool kByQuery = kSide == Side::kQueries;
  static constexpr int kSign = kByQuery ? 1 : -1;

  JAXKNN_DEVICE static Shared first_cell(const PatchPlan& plan, const DimSplit& dim_split) {
    return dim_split.memory + plan.bias_start;
  }

  // The values of key - query that occur along an axis.
  JAXKNN_DEVICE Interval distances(int a) const {
    const Interval keys = kByQuery ? kv_tile_.along[a] : site_.block.along[a];
    const Interval queries = kByQuery ? site_.block.along[a] : kv_tile_.along[a];
    const int size = window_.axes[a].size;
    return Interval{keys.begin - queries.end + 1, keys.end - queries.begin}.within(
        {1 - size, size});
  }

  // Shares the cells out among the head-dim split's threads, each with its entry in the whole bias.
  template <class Body>
  JAXKNN_DEVICE void for_each_cell(Body body) const {
    const Box box = {{distances(0), distances(1), distances(2)}};
    const SmallDivisor height(box.along[1].size()), width(box.along[2].size());
#pragma unroll 1
    for (int i = site_.dim_split.thread; i < box.volume(); i += site_.dim_split.threads) {
      int at[kAxes] = {i}, offset = 0;
      at[2] = width.divide(at[0]), at[1] = height.divide(at[0]);
      Shared cell = first_cell(plan_, site_.dim_split);
#pragma unroll
      for (int a = 0; a < kAxes; ++a) {
        const WindowAxis& axis = window_.axes[a];
        cell += at[a] * plan_.axes[a].cell_pitch;
        offset = offset * axis.offsets() + box.along[a].begin + at[a] + axis.size - 1;
      }
      body(cell, offset);
    }
  }

  const Window& window_;
  const PatchPlan& plan_;
  const Site<kSide>& site_;
  const Box& kv_tile_;
};

}  // namespace jaxknn::gpu
