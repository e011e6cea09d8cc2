// The shapes of table_sm80's work tiles, and the partial results that they leave in the workspace.
//
// A work tile is some rows of one side and a list of the other's. A *loader* says which:
//
//   loader    own rows                                 list
//   unions    consecutive tokens of one head           a tiled table's union
//   blocks    a query block's queries x grouped heads  the keys of its slots
//             or by key, a key block's keys            the query blocks that name it, x heads
//   pairs     by key, the keys of a query block's slots  that block's queries x heads
//
// Grouped heads over a plain table are blocks of one token. Going by key would then read each
// query's heads once for each slot. So `pairs` leaves a partial gradient for each slot, a chunk of
// query blocks at a time, and partials.cu adds those up by key. It also adds up the *splits* of the
// lists, where these are long and the work tiles few.
//
// The decoder sizes the workspace by this file, so nothing in it depends on the device.
#pragma once

#include "cuda/mma/warps.h"
#include "geometry/geometry.h"

namespace jaxknn::gpu {

enum class Loader { kUnions, kBlocks, kPairs };

inline constexpr int kListedRowBytes = 256;  // the most in a head-dim split
inline constexpr int kMaxListedDimSplits = 5;
inline constexpr int64_t kMostPartials = int64_t{3} << 29;  // bytes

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
  int block_slots() const { return blocks.table.slots.value() * blocks.key_block.value(); }
  JAXKNN_PORTABLE int list_of(int key_head) const {
    return blocks.lists.value() > 1 ? key_head : 0;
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

// How a pass's results go through the workspace: those of the forward pass, or the keys' gradients.
struct Partials {
  int splits = 1;
  // For `pairs`. A chunk is whole batch entries, or a part of one, which then needs float32 sums.
  int chunk_entries = 0, chunk_blocks = 0;
  int64_t rows = 0;  // in each array of partial results
  int64_t sums_bytes = 0, bytes = 0;

  Partials(const Listing& l, const Problem& p, Pass pass, int64_t most_bytes) {
    const bool is_forward = pass == Pass::kForward;
    if (p.batch.size == 0 || !(is_forward || p.d_key)) return;
    const int columns = is_forward ? p.value_dim : p.dim + p.value_dim;
    const int64_t row_bytes = columns * size_of(p.dtype) + (is_forward ? 2 * sizeof(float) : 0);
    const int64_t results =
        is_forward ? int64_t{p.queries} * p.heads : int64_t{p.keys} * p.key_heads;
    const Sets sets(l, is_forward ? Side::kQueries : Side::kKeys, true);
    if (results == 0) return;
    if (sets.loader == Loader::kPairs) {
      const int64_t block_rows = int64_t{sets.rows} * sets.heads;
      const int64_t fitting = most_bytes / (block_rows * row_bytes);
      chunk_blocks = static_cast<int>(smaller<int64_t>(fitting, sets.count));
      chunk_entries = static_cast<int>(clamp<int64_t>(fitting / sets.count, 1, p.batch.size));
      if (0 < fitting && fitting < sets.count) sums_bytes = results * columns * sizeof(float);
      rows = block_rows * chunk_blocks * chunk_entries;
    } else {
      // The batch enters only through the memory, so that `vmap` seldom changes the rounding.
      const int64_t warps = int64_t{sets.count} * sets.heads * ceil_div(sets.rows, kPatchTokens);
      // The keys that many queries see would otherwise end long after the others.
      const int64_t wanted = larger(2048 / warps, is_forward ? 0 : sets.listed / 4096);
      const int64_t worthwhile = sets.listed / larger(128, 4 * smaller(sets.rows, 128));
      const int64_t fitting = most_bytes / (p.batch.size * results * row_bytes);
      splits =
          static_cast<int>(clamp<int64_t>(smaller(smaller(wanted, worthwhile), fitting), 1, 64));
      rows = splits > 1 ? splits * p.batch.size * results : 0;
    }
    bytes = sums_bytes + rows * row_bytes;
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
};

}  // namespace jaxknn::gpu
