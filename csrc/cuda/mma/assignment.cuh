// A block's view of the problem that it is at, for the passes of attention.cuh.
#pragma once

#include "cuda/device/column.cuh"
#include "cuda/mma/dim_splits.cuh"
#include "cuda/mma/sums.cuh"

namespace jaxknn::gpu {

// A token's row in a KV tile: its row of two arrays, then these 16 bytes, which also keep
// consecutive rows in different banks.
using RowTail = TileTerms;

template <class T, int kDim>
struct KvRow {
  static constexpr int kSecond = kDim * sizeof(T), kTail = 2 * kSecond;
  static constexpr int kBytes = kTail + sizeof(RowTail);
};

// What a build of a kernel provides for. The first three are for plain problems with one option at
// most, and each later one adds to all before it. The mods would cost the others registers.
enum class Build { kNone, kLabels, kBias, kAll, kMods, kDimSplits };

template <class T, Build kBuild>
struct Assignment {
  static constexpr bool kPlain = kBuild < Build::kAll, kDimSplits = kBuild == Build::kDimSplits;

  const Problem& p;
  const WarpPlan& warps;
  const DimSplit& dim_split;
  int entry, head;

  JAXKNN_DEVICE bool has(const Operand& option) const { return !kPlain && option; }
  JAXKNN_DEVICE HeadRows<T> rows(const Operand& array, int dim, int at) const {
    return own_columns({array.at<T, kPlain>(p.batch, entry), at, array.token_bytes, dim});
  }
  JAXKNN_DEVICE HeadRows<T> own_columns(HeadRows<T> whole) const {
    if (!kDimSplits) return whole;
    const int most = warps.split_columns * sizeof(T), before = dim_split.index * most;
    whole.first += before, whole.bytes = smaller(whole.bytes - before, most);
    return whole;
  }
  // No row of this head-dim split is wider.
  JAXKNN_DEVICE int columns(int dim) const { return kDimSplits ? warps.split_columns : dim; }
  template <class... Tiles>
  JAXKNN_DEVICE void complete_dots(Tiles&... tiles) const {
    if constexpr (kDimSplits) dim_split.add_up(warps, tiles...);
  }
  template <class... Sums>
  JAXKNN_DEVICE bool complete_sums(const Sums&...) const {
    return true;
  }
  template <class Number = float>
  JAXKNN_DEVICE Number& number(const Operand& array, int query, int at) const {
    return Column(array.at<Number, kPlain>(p.batch, entry), at, array.token_bytes)[query];
  }
  JAXKNN_DEVICE Hooks<Math, float, (kBuild < Build::kMods)> hooks() const {
    return {p.mods, *p.scale.at<const float, kPlain>(p.batch, entry)};
  }
};

}  // namespace jaxknn::gpu
