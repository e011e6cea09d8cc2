// The shapes of table_sm80's work tiles.
//
// A work tile is some rows of one side and a list of the other's. A *loader* says which:
//
//   loader    own rows                                 list
//   unions    consecutive tokens of one head           a tiled table's union
//   blocks    a query block's queries x grouped heads  the keys of its slots
//             or by key, a key block's keys            the query blocks that name it, x heads
//   pairs     by key, the keys of a query block's slots  that block's queries x heads
//
// Grouped heads over a plain table are blocks of one token. See partials.h for `pairs`.
#pragma once

#include "cuda/mma/warps.h"
#include "geometry/geometry.h"

namespace jaxknn::gpu {

enum class Loader { kUnions, kBlocks, kPairs };

inline constexpr int kListedRowBytes = 256;  // the most in a head-dim split
inline constexpr int kMaxListedDimSplits = 5;

// Which rows meet. A row of the query is (query * key_heads + key head) * group + member.
struct Listing {
  Blocks blocks;
  Unions unions;
  int queries, key_heads;
  Divisor group;

  explicit Listing(const AttentionTask& task) : unions(task.unions), group(task.problem.group) {
    const Problem& p = task.problem;
    const Table* table = std::get_if<Table>(&task.geometry);
    blocks = table ? Blocks::of(*table, p.queries) : std::get<Blocks>(task.geometry);
    queries = p.queries, key_heads = p.key_heads;
  }

  int block_rows() const { return blocks.query_block.value() * group.value(); }
  int block_keys() const { return clamp(blocks.keys, 1, blocks.key_block.value()); }
  JAXKNN_PORTABLE int block_slots() const {
    return blocks.table.slots.value() * blocks.key_block.value();
  }
  JAXKNN_PORTABLE int list_of(int key_head) const {
    return blocks.lists.value() > 1 ? key_head : 0;
  }
  JAXKNN_PORTABLE int first_pair(int query_block, int key_head) const {
    return (query_block * blocks.lists.value() + list_of(key_head)) * blocks.table.slots.value();
  }
};

// The work of one batch entry, on one side. Each of the sets has `rows` own rows in each head.
struct Sets {
  Loader loader;
  int count, heads, rows;
  int64_t listed;  // rows in a typical list, at least

  Sets(const Listing& l, Side side, bool may_take_pairs) {
    const Blocks& b = l.blocks;
    const bool by_query = side == Side::kQueries;
    const int64_t per_key_block = b.table.pairs / b.lists.value() / larger(b.key_blocks, 1);
    listed = by_query ? l.block_slots() : per_key_block * l.block_rows();
    heads = l.key_heads;
    if (l.unions.words) {
      loader = Loader::kUnions, count = l.unions.tiles[static_cast<int>(side)];
      rows = l.unions.mask_words * Unions::kWordBits, heads *= by_query ? l.group.value() : 1;
    } else if (by_query) {
      loader = Loader::kBlocks, count = b.query_blocks, rows = l.block_rows();
    } else if (may_take_pairs && b.key_block.value() < 8 && l.block_slots() > 0 &&
               b.query_blocks > 0 && !(b.last_keys && b.query_block.value() > 1)) {
      loader = Loader::kPairs, count = b.query_blocks, rows = l.block_slots();
    } else {
      loader = Loader::kBlocks, count = b.key_blocks, rows = l.block_keys();
    }
  }
};

// What a launch needs beside its Problem.
struct ListPlan : WarpPlan {
  Listing listing;
  Loader loader;
  int set_rows;
  // A block's number has these digits, the fastest first, and then its batch entry.
  Divisor parts = {}, fast_heads = {}, sets = {}, splits = {}, slow_heads = {};
  int first_entry = 0, first_set = 0;  // of a chunk
  Divisor span = {};                   // rows for each item of a list
  int stage_rows = 0;
  int list_splits = 1;  // within a block: see kernel.cuh
};

}  // namespace jaxknn::gpu
