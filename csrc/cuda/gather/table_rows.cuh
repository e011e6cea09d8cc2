// `aggregate` and a pool's maximum on a table, with a thread for each chunk of the result. Rows are
// equally long and need no dot product, so no lane idles and none exchanges anything.
//
// A thread keeps its chunk of the result in registers, with up to 8 rows in flight and no barrier.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/gather/pool.cuh"
#include "cuda/gather/reordering.cuh"

namespace jaxknn::gpu {

// A block takes some columns of consecutive tokens, so that L1 serves the rows that they share.
struct RowTiles {
  static constexpr int kThreads = 256, kMostChunks = 32;

  int chunks;  // of a token
  Divisor head_chunks, tile_chunks, column_tiles, token_tiles;
  int round_tokens;
  bool is_reordered;
};

// One query's slots, of which kPlain can read four at a time.
template <bool kPlain>
struct TableSlots {
  const int* keys;
  int count;

  JAXKNN_DEVICE int key(int first, int i) const {
    return kPlain ? load_words(keys + first + i / 4 * 4).word[i % 4] : keys[first + i];
  }

  // Calls `body(first, count)` with counts that are constants once it is inlined.
  template <class Body>
  JAXKNN_DEVICE void in_runs(Body body) const {
    int first = 0;
#pragma unroll 1
    for (; count - first >= 8; first += 8) body(first, 8);
    if (count & 4) body(first, 4), first += 4;
#pragma unroll 1
    for (; !kPlain && first < count; ++first) body(first, 1);
  }
};

template <class L, bool kIsPlain>
struct TableSums {
  using T = typename L::Element;
  static constexpr bool kPlain = kIsPlain;
  static constexpr int kTokens = 1, kBlocks = 6;

  JAXKNN_DEVICE static void run(const Place<L, kPlain>& at, const Table& table,
                                const int (&tokens)[1]) {
    const Problem& p = at.p;
    const auto values = at.rows(p.key, p.dim, p.group.quotient(at.head)).hot();
    const TableSlots<kPlain> slots = {table.keys_of(p.batch, at.entry)(tokens[0]).indices,
                                      table.slots.value()};
    Sum<L> sum;
    const auto add_all = [&](auto weight_type) {
      const auto weights = at.template pairs_of<decltype(weight_type)>(tokens[0]);
      slots.in_runs([&](int first, int count) {
        float weight[8];
        Fragment<L> rows[8] = {};
#pragma unroll
        for (int i = 0; i < count; ++i) {
          const int key = slots.key(first, i);
          const float stored = widen(weights[first + i]);
          const bool counts = in_range(key, p.keys) & (stored != 0);
          weight[i] = counts ? stored : 0;
          if (counts) rows[i] = values.load_filled(key);
        }
#pragma unroll
        for (int i = 0; i < count; ++i) sum.add(weight[i], rows[i]);
      });
    };
    sizeof(T) == 2 && p.pairs.narrow ? add_all(T{}) : add_all(float{});
    at.rows(p.query, p.dim, at.head).store(tokens[0], sum);
  }
};

// With one slot, as `gather` has, the rows in flight are those of several tokens.
template <class L>
struct TableCopies {
  static constexpr bool kPlain = false;
  static constexpr int kTokens = 4, kBlocks = 4;

  JAXKNN_DEVICE static void run(const Place<L, false>& at, const Table& table,
                                const int (&tokens)[kTokens]) {
    const Problem& p = at.p;
    const auto values = at.rows(p.key, p.dim, p.group.quotient(at.head));
    const auto results = at.rows(p.query, p.dim, at.head);
    const auto weights = at.pairs(at.head);
    const int* const keys = table.indices.at<const int>(p.batch, at.entry);
    float weight[kTokens];
    Fragment<L> rows[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int key = tokens[i] < 0 ? -1 : keys[tokens[i]];
      const float stored = weights.number(weights.template fetch<Side::kKeys>({tokens[i], 0}));
      const bool counts = in_range(key, p.keys) & (stored != 0);
      weight[i] = counts ? stored : 0, rows[i] = values.load(counts ? key : -1);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      Sum<L> sum;
      sum.add(weight[i], rows[i]);
      if (tokens[i] >= 0) results.store(tokens[i], sum);
    }
  }
};

template <class L, bool kIsPlain, bool kHasWinners>
struct TableMaxima {
  static constexpr bool kPlain = kIsPlain;
  static constexpr int kTokens = 2, kBlocks = kHasWinners ? 4 : 5;

  JAXKNN_DEVICE static void run(const Place<L, kPlain>& at, const Table& table,
                                const int (&tokens)[2]) {
    const auto values = at.rows(at.p.key, at.p.dim, 0).hot();
#pragma unroll 1
    for (int i = 0, token = tokens[0]; i < 2 && token >= 0; ++i, token = tokens[1]) {
      if (kHasWinners) {
        reduce(at, table, values, token, at.p.sign);
      } else {  // a constant sign costs no instruction
        at.p.sign > 0 ? reduce(at, table, values, token, 1) : reduce(at, table, values, token, -1);
      }
    }
  }

  JAXKNN_DEVICE static void reduce(const Place<L, kPlain>& at, const Table& table,
                                   const Rows<L>& values, int token, float sign) {
    const Problem& p = at.p;
    const TableSlots<kPlain> slots = {table.keys_of(p.batch, at.entry)(token).indices,
                                      table.slots.value()};
    Maxima<L, kHasWinners> maxima(sign);
    slots.in_runs([&](int first, int count) {
      int keys[8];
      bool are_filled = true;
#pragma unroll
      for (int i = 0; i < count; ++i) are_filled &= in_range(keys[i] = slots.key(first, i), p.keys);
      if (are_filled) {
        Fragment<L> rows[8];
#pragma unroll
        for (int i = 0; i < count; ++i) rows[i] = values.load_filled(keys[i]);
#pragma unroll
        for (int i = 0; i < count; ++i) maxima.take(rows[i], first + i);
        return;
      }
#pragma unroll 1
      for (int slot = first; slot < first + count; ++slot) {
        const int key = slots.keys[slot];
        if (in_range(key, p.keys)) maxima.take(values.load_filled(key), slot);
      }
    });
    maxima.finish(), maxima.store(at, token);
  }
};

// A kernel gets -1 for the tokens past the last, but never for its first.
template <class Kernel, class L>
__global__ void __launch_bounds__(RowTiles::kThreads, Kernel::kBlocks)
    table_kernel(const __grid_constant__ Problem p, const __grid_constant__ Table table,
                 const __grid_constant__ RowTiles tiles) {
  int entry = blockIdx.x, own = threadIdx.x;
  int chunk = tiles.column_tiles.divide(entry) * tiles.tile_chunks.value();
  const int first = tiles.token_tiles.divide(entry) * tiles.round_tokens * Kernel::kTokens;
  chunk += tiles.tile_chunks.divide(own);
  if (chunk >= tiles.chunks || own >= smaller(tiles.round_tokens, p.queries - first)) return;
  const TokenOrder order(p, entry, p.queries, tiles.is_reordered);
  int tokens[Kernel::kTokens];
#pragma unroll
  for (int i = 0; i < Kernel::kTokens; ++i, own += tiles.round_tokens)
    tokens[i] = i == 0 || own < p.queries - first ? order[first + own] : -1;

  int head = chunk;
  const Lanes lanes = {1, tiles.head_chunks.divide(head)};
  Kernel::run(Place<L, Kernel::kPlain>{p, entry, head, lanes}, table, tokens);
}

template <class Kernel, class L>
void launch_table(const Problem& p, const Table& table, Stream stream) {
  if (p.queries == 0) return;
  RowTiles tiles;
  tiles.head_chunks = Divisor(p.dim / L::kChunkSize);
  tiles.chunks = p.heads * tiles.head_chunks.value();
  const int even = ceil_div(tiles.chunks, ceil_div(tiles.chunks, RowTiles::kMostChunks));
  tiles.tile_chunks = Divisor(smaller(even + even % 2, tiles.chunks));  // whole sectors
  tiles.column_tiles = Divisor(ceil_div(tiles.chunks, tiles.tile_chunks.value()));
  tiles.round_tokens = RowTiles::kThreads / tiles.tile_chunks.value();
  tiles.token_tiles = Divisor(ceil_div(p.queries, tiles.round_tokens * Kernel::kTokens));
  tiles.is_reordered = plan_reordering<Side::kQueries>(p, table, stream);
  const int64_t blocks =
      int64_t{p.batch.size} * tiles.token_tiles.value() * tiles.column_tiles.value();
  launch(table_kernel<Kernel, L>, Grid(blocks, 1, RowTiles::kThreads), stream, p, table, tiles);
}

// Calls `body` with whether the plain builds serve.
template <class Body>
void with_table_build(const Problem& p, const Table& table, Body body) {
  const bool plain = p.options == Options::kNone && table.slots.value() % 4 == 0 &&
                     reinterpret_cast<uintptr_t>(table.indices.data) % 16 == 0;
  plain ? body(std::true_type()) : body(std::false_type());
}

template <class L>
void launch_table_sums(const Problem& p, const Table& table, Stream stream) {
  if (table.slots.value() == 1) return launch_table<TableCopies<L>, L>(p, table, stream);
  with_table_build(p, table,
                   [&](auto plain) { launch_table<TableSums<L, plain>, L>(p, table, stream); });
}

template <class L>
void launch_table_pool(const Problem& p, const Table& table, Stream stream) {
  with_table_build(p, table, [&](auto plain) {
    if (p.winners) return launch_table<TableMaxima<L, plain, true>, L>(p, table, stream);
    launch_table<TableMaxima<L, plain, false>, L>(p, table, stream);
  });
}

}  // namespace jaxknn::gpu
