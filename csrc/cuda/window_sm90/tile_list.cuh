// For blocks and tiled tables: which tiles a work tile meets. The loading warps each work it out
// for themselves. An empty list has one tile of nothing, so that zeros are stored.
#pragma once

#include "cuda/window_sm90/work_tile.cuh"

namespace jaxknn::gpu {

template <class Kernel, class List = typename Kernel::List>
class TileList;

// Blocks are multiples of work tiles and of tiles, so only causality and the ends need a mask.
template <class Kernel>
class TileList<Kernel, Blocks> {
 public:
  static constexpr bool kByQuery = Kernel::kSide == Side::kQueries;

  JAXKNN_DEVICE TileList(const Problem& p, const Blocks& b, const WorkTile& work)
      : b_(b), others_(kByQuery ? p.keys : p.queries) {
    const int first = work.axes[kAxes - 1].begin, lists = b.lists.value();
    offset_ = Blocks::last_key(b.last_keys.at<const int>(p.batch, work.entry), 0);
    met_ = reach(kByQuery ? first + kSm90Block - 1 : first);
    if (kByQuery) {
      size_ = b.table.slots.value();
      const int list = b.query_block.quotient(first) * lists + p.group.quotient(work.head);
      items_ = b.table.indices.at<const int>(p.batch, work.entry) + list * size_;
    } else {
      const Range range = b.table.ranges(Side::kKeys, p.batch, work.entry)
                              .of(b.key_block.quotient(first) * lists + work.head);
      items_ = b.table.key_order.at<const int>(p.batch, work.entry) + range.begin;
      size_ = range.size;
    }
  }

  // The other side's tokens that one of this side's may meet.
  JAXKNN_DEVICE Interval reach(int token) const {
    if (kByQuery) return {0, clamp(token + smaller(offset_, others_) + 1, 0, others_)};
    return {clamp(token - offset_, 0, others_), others_};
  }

  // These two are for whole warps.
  JAXKNN_DEVICE int count() const {
    int own = 0;
#pragma unroll 1
    for (int item = threadIdx.x % kWarpSize; item < size_; item += kWarpSize)
      own += ceil_div(tokens_of(item).size(), Kernel::kWidth);
    return larger(warp_sum(own), 1);
  }

  // Calls `body` with the first token of each tile.
  template <class Body>
  JAXKNN_DEVICE void for_each(Body body) const {
    Interval own = {}, left = {};
    int item = 0;
#pragma unroll 1
    for (bool is_first = true;; is_first = false, left.begin += Kernel::kWidth) {
#pragma unroll 1
      for (; left.begin >= left.end && item < size_; ++item) {
        if (item % kWarpSize == 0) own = tokens_of(item + threadIdx.x % kWarpSize);
        left = {shuffle(own.begin, item % kWarpSize), shuffle(own.end, item % kWarpSize)};
      }
      if (left.begin >= left.end && !is_first) return;
      body(left.begin < left.end ? left.begin : others_);
    }
  }

 private:
  // They begin at a tile's edge.
  JAXKNN_DEVICE Interval tokens_of(int item) const {
    const int stored = item < size_ ? items_[item] : -1;
    if (!in_range(stored, kByQuery ? b_.key_blocks : b_.table.pairs)) return {0, 0};
    const int size = (kByQuery ? b_.key_block : b_.query_block).value();
    const int first =
        size * (kByQuery ? stored : b_.lists.quotient(b_.table.slots.quotient(stored)));
    const int begin = larger(first, met_.begin), end = smaller(first + size, met_.end);
    return begin < end ? Interval{begin / Kernel::kWidth * Kernel::kWidth, end} : Interval{0, 0};
  }

  const Blocks& b_;
  const int others_;
  int offset_;  // query i sees the keys up to i + offset_
  Interval met_;
  const int* items_;
  int size_;
};

template <class Kernel>
class TileList<Kernel, Unions> {
 public:
  JAXKNN_DEVICE TileList(const Problem& p, const Unions& unions, const WorkTile& work)
      : pairs_(unions.pairs) {
    const auto side = unions.of(Kernel::kSide, p.batch, work.entry);
    const Range range = side.ranges.of(work.axes[kAxes - 1].begin / kSm90Block);
    tokens_ = side.tokens + range.begin, size_ = range.size;
  }

  JAXKNN_DEVICE int count() const { return larger<int>(size_ - 1, 0) / Kernel::kWidth + 1; }
  JAXKNN_DEVICE int token(uint32_t item) const { return item < size_ ? tokens_[item] : -1; }
  JAXKNN_DEVICE const int* mask(uint32_t item, int word) const {
    return tokens_ + int64_t{pairs_} * (1 + word) + item;
  }

 private:
  const int pairs_;
  const int* tokens_;
  uint32_t size_;
};

}  // namespace jaxknn::gpu
