// What the three kernels have in common. Each says what a consumer does with a tile.
//
// `start_dots` and `start_sums` start the products before and after `weigh`. A consumer waits for
// each, and leaves it to the other consumers to fill the gaps: that is faster than overlapping its
// own tiles. A forward pass may leave some of its weighing to `start_sums`.
#pragma once

#include "cuda/device/column.cuh"
#include "cuda/mma/softmax.cuh"
#include "cuda/window_sm90/logits.cuh"

namespace jaxknn::gpu {

// Where this lane's two rows lie in global memory.
struct Task {
  const Problem& p;
  int entry, head;
  int token[2];

  template <class T>
  JAXKNN_DEVICE HeadRows<T> rows(const Operand& result, int dim) const {
    return {result.at<T>(entry), head, result.token_bytes, dim};
  }
  template <class T, int kDim>
  JAXKNN_DEVICE void store(const PatchSums<T, kDim>& sums, const Operand& result, int dim) const {
    sums.store(rows<T>(result, dim), token, p.leak_flag);
  }
  template <class Number = float>
  JAXKNN_DEVICE Number& number(const Operand& result, int query) const {
    return Column(result.at<Number>(entry), head, result.token_bytes)[query];
  }
};

// A tile's two arrays in shared memory, and a panel of ones.
struct StagedTile {
  Shared first, second, ones;
};

// `L` lists a work tile's tiles or tokens: it is NoList, Blocks or Unions.
template <class T, int kDimension, int kTileTokens, int kConsumerCount, class L, Extras kExtras>
struct TileShape {
  using Element = T;
  using List = L;
  static constexpr int kDim = kDimension, kWidth = kTileTokens, kConsumers = kConsumerCount;
  static constexpr bool kSumsOnes = false;
  static constexpr bool kIsBare = kExtras == Extras::kNone;
  static constexpr bool kHasBias = kExtras >= Extras::kBias;
  // A warp's cells, for the bias's gradient. This many suit a cube of 64 tokens, or half of one.
  static constexpr int kCells = kExtras != Extras::kBiasSums ? 0 : kWidth == 64 ? 200 : 104;

  JAXKNN_DEVICE static void send_own_terms(const Problem&, const WorkTile&, int, Shared) {}
};

}  // namespace jaxknn::gpu
