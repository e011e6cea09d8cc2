// The three loaders of plan.h: a warp's own rows, and its block's list of the other side's.
//
// A list is *items*, which are stored, and each stands for `span` rows. All rows are numbered
// through their whole array, heads included.
#pragma once

#include "cuda/mma/dim_splits.cuh"
#include "cuda/table_sm80/plan.h"

namespace jaxknn::gpu {

struct ListPlace {
  int item, offset;
};

// What is stored for an item.
struct Fetched {
  int item, mask;
};

struct ListedRow {
  int row;  // negative for none
  // These give its mask. The first may still be on its way from memory.
  int stored, shift;
};

// Which of the splits within its block a warp takes.
struct ListSplit {
  int index = 0, count = 1;
};

template <Side kSide>
class WorkTile {
 public:
  static constexpr bool kByQuery = kSide == Side::kQueries;

  int entry, result_entry;
  int token[2], result[2];  // this lane's two rows, and where their results go; negative for none
  Range items;

  JAXKNN_DEVICE WorkTile(const Problem& p, const ListPlan& plan, const DimSplit& dim_split,
                         const ListSplit& own_split)
      : plan_(plan), l_(plan.listing), b_(plan.listing.blocks) {
    int digits = blockIdx.x;
    const int part = plan.parts.divide(digits), fast_head = plan.fast_heads.divide(digits);
    const int set = plan.first_set + plan.sets.divide(digits), split = plan.splits.divide(digits);
    head_ = fast_head + plan.slow_heads.divide(digits);
    entry = plan.first_entry + digits, result_entry = digits * plan.splits.value() + split;
    first_ = (part * plan.warps + shuffle(dim_split.warp(), 0)) * kPatchTokens;
    if (plan.loader == Loader::kUnions) {
      take_union(p, set);
    } else if (kByQuery) {
      take_query_block(p, set);
    } else if (plan.loader == Loader::kBlocks) {
      take_key_block(p, set);
    } else {
      take_pairs(p, set);
    }
    keep_split(split, plan.splits.quotient(larger(items.size - 1, 0)) + 1);
    if (own_split.count > 1) {
      const int most = ceil_div<uint32_t>(items.size, own_split.count);
      keep_split(own_split.index, most);
      items.size = most;  // so that all pass the same barriers
    }
    if (plan.loader == Loader::kUnions)
      items.size = ceil_div<uint32_t>(stored_, kWarpSize) * kWarpSize;
    const int own = threadIdx.x % kWarpSize / 4;
    real_rows_ = warp_or((token[0] >= 0) << own | (token[1] >= 0) << (own + 8));
  }

  JAXKNN_DEVICE ListPlace after(ListPlace place, int rows) const {
    int whole = place.offset + rows;
    const int offset = plan_.span.divide(whole);
    return {place.item + whole, offset};
  }

  // Only starts its loads.
  JAXKNN_DEVICE Fetched fetch(ListPlace place) const {
    uint32_t item = place.item;
    // A union is in the order of its warps, so taking its halves in turn keeps more of them busy.
    if (plan_.loader == Loader::kUnions)
      item = item / kWarpSize * kStepTokens + item % kStepTokens +
             (item & kStepTokens ? items.size / 2 : 0);
    if (place.item >= items.size || item >= stored_) return {-1, 0};
    const int at = items.begin + item;
    if (!kByQuery && plan_.loader == Loader::kPairs) return {base_, 0};
    return {list_[at], plan_.loader == Loader::kUnions ? beside_[at] : 0};
  }

  JAXKNN_DEVICE ListedRow decode(Fetched fetched, ListPlace place) const {
    const int group = l_.group.value();
    if (plan_.loader == Loader::kUnions) {
      const int other = fetched.item;
      if (!in_range(other, kByQuery ? b_.keys : l_.queries)) return {-1, 0, 0};
      const int row = kByQuery ? other * l_.key_heads + l_.group.quotient(head_)
                               : (other * l_.key_heads + head_) * group + place.offset;
      return {row, fetched.mask, 0};
    }
    if constexpr (kByQuery) {
      const int key = b_.key_at(fetched.item, place.offset);
      // The queries before the first that sees it.
      const int blind = key <= base_ ? 0 : key - base_;
      if (key < 0 || blind >= queries_) return {-1, 0, 0};
      return {key * l_.key_heads + head_, blind * group, -first_};
    } else {
      if (!in_range(fetched.item, b_.table.pairs)) return {-1, 0, 0};
      const int block = b_.lists.quotient(b_.table.slots.quotient(fetched.item));
      const Range queries = b_.queries_in(block);
      int query = place.offset;
      const int member = l_.group.divide(query);
      if (query >= queries.size) return {-1, 0, 0};
      const int row = ((queries.begin + query) * l_.key_heads + head_) * group + member;
      if (!beside_) return {row, kPatchTokens, 0};
      return {row, beside_[block], query + 1 - base_};
    }
  }

  // A bit for each of the warp's rows that meets it.
  JAXKNN_DEVICE uint32_t mask(const ListedRow& listed) const {
    if (listed.row < 0) return 0;
    if (plan_.loader == Loader::kUnions)
      return static_cast<uint32_t>(listed.stored) >> first_ % Unions::kWordBits & real_rows_;
    const uint32_t first_rows = (1u << clamp(listed.stored + listed.shift, 0, kPatchTokens)) - 1;
    return (kByQuery ? ~first_rows : first_rows) & real_rows_;
  }

 private:
  JAXKNN_DEVICE void keep_split(uint32_t split, int most) {
    const int before = smaller<uint32_t>(split * most, items.size);
    items = {items.begin + before, smaller(most, items.size - before)};
    stored_ = items.size;
  }

  // `row_of` gives the row at a place in the set.
  template <class RowOf>
  JAXKNN_DEVICE void own(int count, RowOf row_of) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int place = first_ + threadIdx.x % kWarpSize / 4 + 8 * h;
      result[h] = token[h] = place < count ? row_of(place) : -1;
    }
  }

  JAXKNN_DEVICE void take_union(const Problem& p, int set) {
    const auto side = l_.unions.of(kSide, p.batch, entry);
    items = side.ranges.of(set), list_ = side.tokens;
    beside_ = list_ + int64_t{l_.unions.pairs} * (1 + first_ / Unions::kWordBits);
    const int first = set * plan_.set_rows, heads = plan_.fast_heads.value();
    own((kByQuery ? l_.queries : b_.keys) - first,
        [&](int place) { return (first + place) * heads + head_; });
  }

  JAXKNN_DEVICE void take_query_block(const Problem& p, int block) {
    const Range queries = b_.queries_in(block);
    items = {l_.first_pair(block, head_), b_.table.slots.value()}, queries_ = queries.size;
    list_ = b_.table.indices.at<const int>(p.batch, entry);
    base_ = Blocks::last_key(b_.last_keys.at<const int>(p.batch, entry), block);
    own(queries.size * l_.group.value(), [&](int query) {
      const int member = l_.group.divide(query);
      return ((queries.begin + query) * l_.key_heads + head_) * l_.group.value() + member;
    });
  }

  JAXKNN_DEVICE void take_key_block(const Problem& p, int block) {
    const int first = block * b_.key_block.value();
    items = b_.table.ranges(kSide, p.batch, entry).of(block * b_.lists.value() + l_.list_of(head_));
    list_ = b_.table.key_order.at<const int>(p.batch, entry);
    beside_ = b_.last_keys.at<const int>(p.batch, entry), base_ = first + first_;
    own(smaller(plan_.set_rows, b_.keys - first),
        [&](int place) { return (first + place) * l_.key_heads + head_; });
  }

  // If causal, the block has one query. A key that it does not see gets zeros.
  JAXKNN_DEVICE void take_pairs(const Problem& p, int block) {
    items = {0, 1}, base_ = l_.first_pair(block, head_), beside_ = nullptr;
    const int* const indices = b_.table.indices.at<const int>(p.batch, entry) + base_;
    const int last = Blocks::last_key(b_.last_keys.at<const int>(p.batch, entry), block);
    own(plan_.set_rows, [&](int slot) {
      const int offset = b_.key_block.divide(slot);
      return b_.key_at(indices[slot], offset);
    });
    const int first =
        (result_entry * plan_.sets.value() + block - plan_.first_set) * plan_.set_rows;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int key = token[h], place = first_ + threadIdx.x % kWarpSize / 4 + 8 * h;
      result[h] = key < 0 ? -1 : (first + place) * l_.key_heads + head_;
      token[h] = key < 0 || key > last ? -1 : key * l_.key_heads + head_;
    }
    result_entry = 0;
  }

  const ListPlan& plan_;
  const Listing& l_;
  const Blocks& b_;
  int head_, first_;             // the latter is the place of the warp's first row in its set
  uint32_t real_rows_, stored_;  // the latter counts the items, less any padding
  const int *list_, *beside_;    // the items; and their masks, or each query block's last key
  // For blocks by query, the last key that the first of `queries_` sees. By key, the warp's first
  // key, or for pairs the one item.
  int base_, queries_;
};

}  // namespace jaxknn::gpu
