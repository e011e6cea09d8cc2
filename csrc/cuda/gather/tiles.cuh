// Shares the (token, head) pairs of a problem out among blocks, and launches one gather kernel.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/gather/links.cuh"
#include "cuda/gather/pieces.cuh"
#include "cuda/gather/place.cuh"
#include "geometry/geometry.h"

namespace jaxknn::gpu {

#ifndef MAX_THREADS
#define MAX_THREADS 512
#endif
inline int knob(const char* name, int fallback) {
  const char* v = getenv(name);
  return v ? atoi(v) : fallback;
}

// A block takes some heads of a run of consecutive tokens, so that L1 serves the rows that they
// share. It works on `round_tokens` of them at a time. The first blocks of each run of heads take
// pieces of long rows in place of tokens.
struct Tiles {
  static constexpr int kMaxThreads = 256;

  int threads;
  int tokens;
  int tile_tokens;
  int round_tokens;
  int piece_tiles;
  Divisor tile_heads;
  Divisor token_tiles;  // those of pieces included
  Divisor head_tiles;
  int lane_bits, lane_count;
  int slabs;

  Tiles(const Problem& p, int tokens, int heads, const Lanes& lanes, int pieces)
      : tokens(tokens), lane_bits(0), lane_count(lanes.count), slabs(lanes.slabs) {
    while ((1 << lane_bits) < lane_count) ++lane_bits;
    choose_block(heads);
    head_tiles = Divisor(heads / tile_heads.value());
    round_tokens = threads / (lane_count * tile_heads.value());
    // More rounds spread the cost of setting a thread up, while there are blocks to spare.
    const int64_t strips = int64_t{p.batch.size} * head_tiles.value();
    const int64_t spare = strips * tokens / round_tokens / (16 * multiprocessor_count());
    const int wanted = size_of(p.dtype) == 2 ? 4 : 2;
    tile_tokens = round_tokens * knob("PASSES", static_cast<int>(clamp<int64_t>(spare, 1, wanted)));
    piece_tiles = ceil_div(pieces, round_tokens);
    token_tiles = Divisor(piece_tiles + (tokens - 1) / tile_tokens + 1);
  }

 private:
  // Prefers few idle lanes, then whole rows of heads, then 128 threads.
  void choose_block(int heads) {
    double best = 0;
    for (int some = smaller(heads, kMaxThreads / lane_count); some > 0; --some) {
      if (heads % some != 0) continue;
      for (int size : {128, 96, 160, 192, 224, kMaxThreads}) {
        const int busy = size - size % (some * lane_count);
        const double merit = 1.0 * busy / size * (some == heads ? 1 : 1 - 0.5 / (some * lane_count));
        if (merit > best) best = merit, threads = size, tile_heads = Divisor(some);
      }
    }
  }
};

template <class Kernel, class L, class G>
__global__ void __launch_bounds__(MAX_THREADS, 1)
    gather_kernel(const __grid_constant__ Problem problem, const __grid_constant__ G geometry,
                  const __grid_constant__ Tiles tiles, const __grid_constant__ Pieces pieces) {
  constexpr Side kSide = Kernel::kSide;
  constexpr bool kRagged = G::template kRagged<kSide>;
  const int strip = tiles.token_tiles.quotient(blockIdx.x);
  const int tile = blockIdx.x - strip * tiles.token_tiles.value();
  const int entry = tiles.head_tiles.quotient(strip);
  const int first_head = (strip - entry * tiles.head_tiles.value()) * tiles.tile_heads.value();
  const bool on_pieces = kRagged && tile < tiles.piece_tiles;
  const int first = on_pieces ? tile * tiles.round_tokens : (tile - tiles.piece_tiles) * tiles.tile_tokens;
  const int count = on_pieces ? smaller(tiles.round_tokens, pieces.count - first)
                              : smaller(tiles.tile_tokens, tiles.tokens - first);

  const Lanes lanes = {tiles.lane_count, static_cast<int>(threadIdx.x) & (tiles.lane_count - 1),
                       tiles.slabs, L::kSlabs ? static_cast<int>(blockIdx.y) : 0};
  const int unit = threadIdx.x >> tiles.lane_bits;
  const int position = tiles.tile_heads.quotient(unit);
  const int head = first_head + unit - position * tiles.tile_heads.value();
  const auto row_of = rows_by<kSide>(geometry, problem.batch, entry);

  Kernel::run(Place<L>{problem, entry, head, lanes}, [&](auto work) {
#pragma unroll 1
    for (int done = 0; done < count; done += tiles.round_tokens) {
      Job<L> job = {lanes, position < smaller(tiles.round_tokens, count - done), nullptr};
      int token = first + smaller(done + position, count - 1);
      Range links = {};
      if constexpr (kRagged) {
        if (on_pieces) {
          const int index = token;
          const Piece piece(pieces, geometry.ranges(kSide, problem.batch, entry), index);
          if (job.active && head == 0 && lanes.leads()) pieces.leads[entry * pieces.count + index] = piece.lead;
          token = piece.token, links = piece.links;
          job.active &= links.size > 0;
          if (!warp_any(job.active)) return;
          job.record = pieces.record<typename L::Real>(entry, index, head);
        }
      }
      const auto row = row_of(token);
      // A long row's own job writes the results of an empty one, which the merge replaces.
      if (!on_pieces && !(kRagged && pieces.is_long(row.size))) links.size = row.size;
      work(token, Span<decltype(row)>{row, links.begin, links.size}, job);
    }
  });
}

template <class Kernel, class L, class G>
void launch_gather(const Problem& p, const G& geometry, Stream stream) {
  constexpr bool kByQuery = Kernel::kSide == Side::kQueries;
  const int tokens = kByQuery ? p.queries : p.keys;
  const int heads = kByQuery ? p.heads : p.key_heads;
  if (tokens == 0) return;

  const RowSums sums = Kernel::results(p);
  Pieces pieces{};
  if constexpr (G::template kRagged<Kernel::kSide>) {
    pieces = Pieces::plan(p, sums, heads, geometry.pairs);
  }
  const Tiles tiles(p, tokens, heads, L::lanes(larger(p.dim, p.value_dim)), pieces.count);
  const int64_t blocks = int64_t{p.batch.size} * tiles.head_tiles.value() * tiles.token_tiles.value();
  const Grid grid(blocks, sums.dims[0] > 0 ? tiles.slabs : 1, tiles.threads);
  launch(gather_kernel<Kernel, L, G>, grid, stream, p, geometry, tiles, pieces);
  merge_pieces(p, pieces, sums, stream);
}

}  // namespace jaxknn::gpu
