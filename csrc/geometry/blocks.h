// Blocks of queries that list blocks of keys, with a list for each key head.
//
// The gather kernels know no such thing, so here a token is a (token, key head): the features
// [tokens, key_heads * group, dim] are read as [tokens * key_heads, group, dim].
#pragma once

#include "geometry/table.h"

namespace jaxknn {

// Every stored index is checked as it is read, so no content can lead out of bounds.
struct Blocks {
  static constexpr int kNoLastKey = 1 << 30;

  // Its queries are the (query block, list), and its keys the (key block, list). Only the indices
  // count key blocks alone.
  Table table;
  Operand last_keys;  // [query blocks]: if causal, the last key that a block's first query sees
  Divisor lists;      // of a query block
  Divisor query_block, key_block;
  // Entries that share their keys lie end to end, and each of these runs begins a new block.
  Divisor run_queries, run_blocks;
  int query_blocks, key_blocks, keys;

  template <Side>
  static constexpr bool kRagged = false;

  // A table is blocks of one token, with one list for all key heads.
  static Blocks of(const Table& table, int queries) {
    const Divisor run(queries);
    return {table, {}, {}, {}, {}, run, run, queries, table.keys, table.keys};
  }

  JAXKNN_PORTABLE Range queries_in(int block) const {
    const int first = run_blocks.divide(block) * query_block.value();
    return {block * run_queries.value() + first,
            smaller(query_block.value(), run_queries.value() - first)};
  }

  JAXKNN_PORTABLE static int last_key(const int* last_keys, int block) {
    return last_keys ? last_keys[block] : kNoLastKey;
  }

  // Negative if there is none.
  JAXKNN_PORTABLE int key_at(int index, int offset) const {
    const uint32_t key = static_cast<uint32_t>(index) * key_block.value() + offset;
    return in_range(index, key_blocks) && in_range(key, keys) ? static_cast<int>(key) : -1;
  }

  struct KeysOfQuery {
    const Blocks* blocks;
    const int* indices;
    int size, list, last;

    JAXKNN_PORTABLE int fetch(int slot) const { return indices[blocks->key_block.quotient(slot)]; }
    JAXKNN_PORTABLE Link link(int index, int slot) const {
      int whole = slot;
      const int key = blocks->key_at(index, blocks->key_block.divide(whole));
      return {key < 0 || key > last ? -1 : key * blocks->lists.value() + list, slot};
    }
  };

  struct QueriesOfKey {
    const Blocks* blocks;
    const int *order, *last_keys;
    int size, list, key, offset;

    JAXKNN_PORTABLE int fetch(int position) const {
      return order[blocks->query_block.quotient(position)];
    }
    JAXKNN_PORTABLE Link link(int pair, int position) const {
      const Blocks& b = *blocks;
      if (!in_range(pair, b.table.pairs)) return {-1, 0};
      const int slot = b.table.slots.divide(pair), block = b.lists.quotient(pair);
      const int place = b.query_block.divide(position);
      const Range queries = b.queries_in(block);
      const bool sees = place < queries.size && key - place <= last_key(last_keys, block);
      return {sees ? (queries.begin + place) * b.lists.value() + list : -1,
              slot * b.key_block.value() + offset};
    }
  };

  JAXKNN_PORTABLE auto keys_of(const Batch& batch, int entry) const {
    const int* indices = table.indices.at<const int>(batch, entry);
    return [this, indices, lasts = last_keys.at<const int>(batch, entry)](int query) {
      const int list = lists.divide(query), slots = table.slots.value();
      int in_run = run_queries.divide(query);
      const int place = query_block.divide(in_run), block = query * run_blocks.value() + in_run;
      return KeysOfQuery{this, indices + (block * lists.value() + list) * slots,
                         slots * key_block.value(), list, last_key(lasts, block) + place};
    };
  }

  JAXKNN_PORTABLE auto queries_of(const Batch& batch, int entry) const {
    const int* order = table.key_order.at<const int>(batch, entry);
    const int* lasts = last_keys.at<const int>(batch, entry);
    return [this, order, lasts, all = table.ranges(Side::kKeys, batch, entry)](int key) {
      const int list = lists.divide(key);
      int block = key;
      const int offset = key_block.divide(block);
      const Range range = all.of(block * lists.value() + list);
      return QueriesOfKey{
          this, order + range.begin, lasts, range.size * query_block.value(), list, key, offset};
    };
  }
};

}  // namespace jaxknn
