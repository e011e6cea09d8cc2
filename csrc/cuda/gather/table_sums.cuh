// `aggregate` on a table, with a thread for each chunk of the result. Rows are equally long and
// need no dot product, so no lane idles and none exchanges anything.
//
// A thread keeps its chunk of `sum of w v` in registers, with 8 rows in flight and no barrier.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/gather/place.cuh"
#include "cuda/gather/reordering.cuh"

namespace jaxknn::gpu {

// A block takes some columns of consecutive tokens, so that L1 serves the rows that they share.
struct SumTiles {
  static constexpr int kThreads = 256, kMostChunks = 32;

  int chunks;  // of a token
  Divisor head_chunks, tile_chunks, column_tiles, token_tiles;
  int tile_tokens;
  bool is_reordered;
};

// If kPlain, the problem is plain, and the table can be read four keys at a time.
template <class L, bool kPlain>
__global__ void __launch_bounds__(SumTiles::kThreads, 6)
    table_sums_kernel(const __grid_constant__ Problem p, const __grid_constant__ Table table,
                      const __grid_constant__ SumTiles tiles) {
  using T = typename L::Element;
  int entry = blockIdx.x, token = threadIdx.x;
  int chunk = tiles.column_tiles.divide(entry) * tiles.tile_chunks.value();
  const int first = tiles.token_tiles.divide(entry) * tiles.tile_tokens;
  chunk += tiles.tile_chunks.divide(token);
  if (chunk >= tiles.chunks || token >= smaller(tiles.tile_tokens, p.queries - first)) return;
  token = TokenOrder(p, entry, p.queries, tiles.is_reordered)[first + token];

  int head = chunk;
  const Lanes lanes = {1, tiles.head_chunks.divide(head)};
  const Place<L, kPlain> at = {p, entry, head, lanes};
  const auto values = at.rows(p.key, p.dim, p.group.quotient(head)).hot();
  const int* const keys = table.keys_of(p.batch, entry)(token).indices;
  const int slots = table.slots.value();
  Sum<L> sum;
  const auto add_all = [&](auto weight_type) {
    const auto weights = at.template pairs_of<decltype(weight_type)>(token);
    int slot = 0;
    const auto add = [&](int count) {
      float weight[8];
      Fragment<L> rows[8] = {};
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const int key = kPlain ? load_words(keys + slot + i / 4 * 4).word[i % 4] : keys[slot + i];
        const float stored = widen(weights[slot + i]);
        const bool counts = in_range(key, p.keys) & (stored != 0);
        weight[i] = counts ? stored : 0;
        if (counts) rows[i] = values.load_unguarded(key);
      }
#pragma unroll
      for (int i = 0; i < count; ++i) sum.add(weight[i], rows[i]);
      slot += count;
    };
#pragma unroll 1
    while (slots - slot >= 8) add(8);
    if (slots & 4) add(4);
#pragma unroll 1
    while (!kPlain && slot < slots) add(1);
  };
  sizeof(T) == 2 && p.pairs.narrow ? add_all(T{}) : add_all(float{});
  at.rows(p.query, p.dim, head).store(token, sum);
}

template <class L>
void launch_table_sums(const Problem& p, const Table& table, Stream stream) {
  if (p.queries == 0) return;
  SumTiles tiles;
  tiles.head_chunks = Divisor(p.dim / L::kChunkSize);
  tiles.chunks = p.heads * tiles.head_chunks.value();
  const int even = ceil_div(tiles.chunks, ceil_div(tiles.chunks, SumTiles::kMostChunks));
  tiles.tile_chunks = Divisor(smaller(even + even % 2, tiles.chunks));  // whole sectors
  tiles.column_tiles = Divisor(ceil_div(tiles.chunks, tiles.tile_chunks.value()));
  tiles.tile_tokens = SumTiles::kThreads / tiles.tile_chunks.value();
  tiles.token_tiles = Divisor((p.queries - 1) / tiles.tile_tokens + 1);
  tiles.is_reordered = plan_reordering<Side::kQueries>(p, table, stream);
  const int64_t blocks =
      int64_t{p.batch.size} * tiles.token_tiles.value() * tiles.column_tiles.value();
  const bool plain = p.options == Options::kNone && table.slots.value() % 4 == 0 &&
                     reinterpret_cast<uintptr_t>(table.indices.data) % 16 == 0;
  launch(plain ? table_sums_kernel<L, true> : table_sums_kernel<L, false>,
         Grid(blocks, 1, SumTiles::kThreads), stream, p, table, tiles);
}

}  // namespace jaxknn::gpu
