// Shares the (token, head) pairs of a problem out among blocks, and launches one gather kernel.
#pragma once

#include <numeric>

#include "cuda/device/launch.cuh"
#include "cuda/gather/links.cuh"

namespace jaxknn::gpu {

#ifndef MAX_THREADS
#define MAX_THREADS 256
#endif
#ifndef MIN_BLOCKS
#define MIN_BLOCKS 2
#endif
inline int knob(const char* name, int fallback) {
  const char* v = getenv(name);
  return v ? atoi(v) : fallback;
}

// A block takes some heads of a run of consecutive tokens, so that L1 serves the rows that they
// share. It works on `round_tokens` of them at a time.
struct Tiles {
  int tokens;
  int tile_tokens;
  int round_tokens;
  Divisor tile_heads;
  Divisor token_tiles;
  Divisor head_tiles;
  int lane_bits;
  int slabs;
};

template <class Kernel, class L, class G>
__global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS)
    gather_kernel(const __grid_constant__ Problem problem, const __grid_constant__ G geometry,
                  const __grid_constant__ Tiles tiles) {
  const int strip = tiles.token_tiles.quotient(blockIdx.x);
  const int first_token = (blockIdx.x - strip * tiles.token_tiles.value()) * tiles.tile_tokens;
  const int entry = tiles.head_tiles.quotient(strip);
  const int first_head = (strip - entry * tiles.head_tiles.value()) * tiles.tile_heads.value();
  const int count = smaller(tiles.tile_tokens, tiles.tokens - first_token);

  const int lane_count = 1 << tiles.lane_bits;
  const Lanes lanes = {lane_count, static_cast<int>(threadIdx.x) & (lane_count - 1), tiles.slabs,
                       L::kSlabs ? static_cast<int>(blockIdx.y) : 0};
  const int unit = threadIdx.x >> tiles.lane_bits;
  const int position = tiles.tile_heads.quotient(unit);
  const int head = first_head + unit - position * tiles.tile_heads.value();
  const auto row_of = rows_by<Kernel::kSide>(geometry, problem.batch, entry);

  Kernel::run(Place<L>{problem, entry, head, lanes}, [&](auto ahead, auto work) {
#pragma unroll 1
    for (int done = 0; done < count; done += tiles.round_tokens) {
      const bool active = position < smaller(tiles.round_tokens, count - done);
      const int token = first_token + smaller(done + position, count - 1);
#ifdef PREFETCH
      if (done + tiles.round_tokens + position < count) {
        ahead(token + tiles.round_tokens);
        if (Kernel::kSide == Side::kQueries) prefetch(row_of(token + tiles.round_tokens).next);
      }
#endif
      work(token, row_of(token), active);
    }
  });
}

template <class Kernel, class L, class G>
void launch_gather(const Problem& p, const G& geometry, Stream stream) {
  constexpr bool kByQuery = Kernel::kSide == Side::kQueries;
  const int tokens = kByQuery ? p.queries : p.keys;
  const int heads = kByQuery ? p.heads : p.key_heads;
  if (tokens == 0) return;

  Tiles tiles{};
  const int lanes_needed = larger(ceil_div(larger(p.dim, p.value_dim), L::kSize), L::kMinLanes);
  while ((1 << tiles.lane_bits) < smaller(lanes_needed, kWarpSize)) ++tiles.lane_bits;
  tiles.slabs = ceil_div(lanes_needed, kWarpSize);
  const int threads = knob("THREADS", MAX_THREADS);
  const int tile_heads = std::gcd(heads, knob("HEADS", heads));
  tiles.tokens = tokens;
  tiles.tile_heads = Divisor(tile_heads);
  tiles.head_tiles = Divisor(heads / tile_heads);
  tiles.round_tokens = (threads >> tiles.lane_bits) / tile_heads;
  tiles.tile_tokens = tiles.round_tokens * knob("PASSES", 1);
  tiles.token_tiles = Divisor(ceil_div(tokens, tiles.tile_tokens));
  const int64_t blocks = int64_t{p.batch.size} * tiles.head_tiles.value() * tiles.token_tiles.value();
  launch(gather_kernel<Kernel, L, G>, Grid(blocks, Kernel::kSums ? tiles.slabs : 1, threads), stream,
         p, geometry, tiles);
}

}  // namespace jaxknn::gpu
