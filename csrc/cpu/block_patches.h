// The patches of blocks are runs of one block's tokens. See patches.h for what the members do.
//
// The heads of a group share their keys, so here each (query, head) is a query of its own.
#pragma once

#include "cpu/met.h"

namespace jaxknn::cpu {

struct BlockPatching {
  const Blocks& blocks;
  int group;
  int runs;  // of a block
  int count, slots;

  BlockPatching(const Blocks& blocks, Problem& p, Side side, int lanes)
      : blocks(blocks), group(p.heads) {
    const bool by_query = side == Side::kQueries;
    const int size = by_query ? blocks.query_block.value() * group
                              : smaller(blocks.key_block.value(), blocks.keys);
    runs = ceil_div(size, lanes);
    count = (by_query ? blocks.query_blocks : blocks.key_blocks) * blocks.lists.value() * runs;
    slots = blocks.table.slots.value() * blocks.key_block.value();
    p.make_heads_tokens();
  }
};

template <class M, Side kSide>
class BlockPatch {
 public:
  using Real = typename M::Real;
  using V = typename M::V;
  using Ints = typename M::Ints;
  static constexpr bool kByQuery = kSide == Side::kQueries;
  static constexpr int kLanes = M::kWidth;

  BlockPatch(const BlockPatching& patching, const Batch& batch, int entry, int number, int* token)
      : blocks_(patching.blocks),
        group_(patching.group),
        last_keys_(blocks_.last_keys.at<const int>(batch, entry)),
        first_(number % patching.runs * kLanes),
        block_(number / patching.runs) {
    const Table& table = blocks_.table;
    const Range pairs = kByQuery ? Range{block_ * table.slots.value(), table.slots.value()}
                                 : table.ranges(kSide, batch, entry).of(block_);
    listed_ = (kByQuery ? table.indices : table.key_order).template at<const int>(batch, entry) +
              pairs.begin;
    size_ = pairs.size, list_ = blocks_.lists.divide(block_);
    for (int lane = 0; lane < kLanes; ++lane) {
      const int own = first_ + lane;
      if constexpr (kByQuery) {
        const Range queries = blocks_.queries_in(block_);
        token[lane] = own / group_ < queries.size ? query_token(queries, own) : -1;
        place_[lane] = own / group_;
      } else {
        const int key = own < blocks_.key_block.value() ? blocks_.key_at(block_, own) : -1;
        token[lane] = key < 0 ? -1 : key_token(key);
        place_[lane] = key;
      }
      absent_[lane] = token[lane] < 0 ? -1 : 0;
    }
  }

  template <class IsVisible>
  void find_more(Met<M>& met, const Real*, IsVisible is_visible) const {
    // The margin is negative in the lanes that miss.
    const auto add = [&](int other, int slot_part, const Ints& margin) {
      if (!is_visible(other)) return;
      met.token[met.count] = other, met.place[met.count][0] = slot_part;
      met.bias[met.count++] = (margin | absent_) < 0 ? kMinusInfinity<Real> + V{} : V{};
    };
    const int key_block = blocks_.key_block.value();
    for (int &position = met.next[0], &i = met.next[1]; position < size_; ++position, i = 0) {
      if constexpr (kByQuery) {
        const int last = last_key(block_);
        for (; i < key_block && met.count < kBlock; ++i) {
          const int key = blocks_.key_at(listed_[position], i);
          if (key < 0 || key > last + place_[kLanes - 1]) break;
          add(key_token(key), position * key_block + i, place_ + (last - key));
        }
      } else {
        int pair = listed_[position];
        if (!in_range(pair, blocks_.table.pairs)) continue;
        const int slot = blocks_.table.slots.divide(pair), block = blocks_.lists.quotient(pair);
        const Range queries = blocks_.queries_in(block);
        for (; i < queries.size * group_ && met.count < kBlock; ++i) {
          const int last = last_key(block) + i / group_;
          if (last >= place_[0]) add(query_token(queries, i), slot * key_block, last - place_);
        }
      }
      if (met.count == kBlock) return;
    }
  }

  typename M::Words own_slot_parts() const {
    typename M::Words parts = {};
    for (int lane = 0; !kByQuery && lane < kLanes; ++lane) parts[lane] = first_ + lane;
    return parts;
  }
  typename M::Words slot_parts(const Met<M>& met, int i) const {
    return typename M::Words{} + static_cast<uint32_t>(met.place[i][0]);
  }

 private:
  int query_token(const Range& queries, int i) const {
    return ((queries.begin + i / group_) * blocks_.lists.value() + list_) * group_ + i % group_;
  }
  int key_token(int key) const { return key * blocks_.lists.value() + list_; }
  // Clamped, so that no content can overflow a margin.
  int last_key(int block) const {
    return clamp(Blocks::last_key(last_keys_, block), -blocks_.query_block.value(), blocks_.keys);
  }

  const Blocks& blocks_;
  const int group_;
  const int *last_keys_, *listed_;
  int first_, block_, list_, size_;
  Ints place_;   // of a query in its block, or of a key among all
  Ints absent_;  // all ones past the block's end
};

}  // namespace jaxknn::cpu
