// The partial results that table_sm80 and table_gemm leave in the workspace.
//
// With short key blocks, going by key would read each query's heads once for each slot. So each
// slot gets a partial gradient, a *chunk* of query blocks at a time, and partials.cu adds those up
// by key. It also adds up the *splits* of the lists, where these are long and the work tiles few.
//
// The decoder sizes the workspace by this file, so nothing in it depends on the device.
#pragma once

#include "cuda/device/stream.h"
#include "cuda/table_sm80/plan.h"

namespace jaxknn::gpu {

inline constexpr int64_t kMostPartials = int64_t{3} << 29;  // bytes

// Whole batch entries, or some query blocks of one.
struct Chunk {
  Listing listing;
  Batch batch;
  int first_entry, entries, first_block;
  Divisor blocks, key_heads;
};

// The workspace holds the sums, the partial results and the matrices, in that order.
struct Partials {
  int splits = 1;
  int chunk_entries = 0, chunk_blocks = 0;
  int64_t rows = 0;  // in each array of partial results
  // Float32 sums carry a batch entry's gradients from one of its chunks to the next.
  int64_t sums_bytes = 0, matrices_bytes = 0, bytes = 0;

  Partials(const Listing& l, const Problem& p, Pass pass, int64_t most_bytes) {
    const bool is_forward = pass == Pass::kForward;
    const int columns = is_forward ? p.value_dim : p.dim + p.value_dim;
    const int64_t row_bytes = columns * size_of(p.dtype) + (is_forward ? 2 * sizeof(float) : 0);
    const int64_t results =
        is_forward ? int64_t{p.queries} * p.heads : int64_t{p.keys} * p.key_heads;
    if (p.batch.size == 0 || results == 0) return;
    const Sets sets(l, is_forward ? Side::kQueries : Side::kKeys, true);
    const int64_t block_rows = p.d_key ? int64_t{l.block_slots()} * l.key_heads : 0;
    const auto cut_chunks = [&](int64_t block_matrices) {
      const int blocks = l.blocks.query_blocks;
      const int64_t fitting = most_bytes / (block_rows * row_bytes + block_matrices);
      chunk_blocks = static_cast<int>(smaller<int64_t>(fitting, blocks));
      chunk_entries = static_cast<int>(clamp<int64_t>(fitting / blocks, 1, p.batch.size));
      if (p.d_key && 0 < fitting && fitting < blocks)
        sums_bytes = results * columns * sizeof(float);
      rows = block_rows * chunk_blocks * chunk_entries;
      matrices_bytes = block_matrices * chunk_blocks * chunk_entries;
    };
    // Each pair has a float32 and a 16-bit number, or in the backward pass two of each.
    if (suits_gemm(l, p)) cut_chunks(matrix_columns(l) * p.heads * (is_forward ? 6 : 12));
    if (matrices_bytes == 0 && p.d_key && sets.loader == Loader::kPairs) {
      cut_chunks(0);
    } else if (matrices_bytes == 0 && (is_forward || p.d_key)) {
      // The batch enters only through the memory, so that `vmap` seldom changes the rounding.
      const int64_t warps = int64_t{sets.count} * sets.heads * ceil_div(sets.rows, kPatchTokens);
      // The keys that many queries see would otherwise end long after the others.
      const int64_t wanted = larger(2048 / warps, is_forward ? 0 : sets.listed / 4096);
      const int64_t worthwhile = sets.listed / larger(64, 4 * smaller(sets.rows, 128));
      const int64_t fitting = most_bytes / (p.batch.size * results * row_bytes);
      splits =
          static_cast<int>(clamp<int64_t>(smaller(smaller(wanted, worthwhile), fitting), 1, 64));
      rows = splits > 1 ? splits * p.batch.size * results : 0;
    }
    bytes = sums_bytes + rows * row_bytes + matrices_bytes;
  }

  static int64_t matrix_columns(const Listing& l) { return ceil_div(l.block_slots(), 8) * 8; }

  template <class Body>
  void for_each_chunk(const Listing& l, const Batch& batch, Body body) const {
    const int blocks = l.blocks.query_blocks;
    for (int entry = 0, entries = 0; entry < batch.size; entry += entries) {
      entries = smaller(chunk_entries, batch.size - entry);
      for (int block = 0; block < blocks; block += chunk_blocks) {
        body(Chunk{l, batch, entry, entries, block, Divisor(smaller(chunk_blocks, blocks - block)),
                   Divisor(l.key_heads)});
      }
    }
  }

  // `p` with its results in the workspace. A split is a batch entry of those arrays.
  Problem redirected(Problem p, Pass pass, char* workspace) const;

 private:
  // Such rows would need head-dim splits, which leave registers for only a few heads in a block.
  static bool suits_gemm(const Listing& l, const Problem& p) {
    const Blocks& b = l.blocks;
    return !l.unions.words && b.query_block.value() == 1 && b.key_block.value() == 1 &&
           b.table.pairs > 0 && p.keys > 0 && l.group.value() > 32 && size_of(p.dtype) == 2 &&
           2 * larger(p.dim, p.value_dim) > kListedRowBytes;
  }
};

// These and `redirected` take problems whose heads are tokens: see Problem::make_heads_tokens.
void add_up_splits(Pass pass, const Problem& whole, const Problem& partial, int splits,
                   Stream stream);
void add_up_pairs(const Problem& whole, const Problem& partial, const Chunk& chunk, char* workspace,
                  Stream stream);

}  // namespace jaxknn::gpu
