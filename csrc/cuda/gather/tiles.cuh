// Shares the (token, head) pairs of a problem out among blocks, and launches one gather kernel.
#pragma once

#include <numeric>

#include "cuda/device/launch.cuh"
#include "cuda/gather/links.cuh"
#include "cuda/gather/place.cuh"
#include "cuda/gather/reordering.cuh"
#include "cuda/gather/splits.cuh"

namespace jaxknn::gpu {

struct TileWishes {
  int heads;  // at most
  int threads;
  int rounds;  // at most
};

// A block takes some heads of a run of consecutive tokens, so that L1 serves the rows that they
// share. It works on `round_tokens` of them at a time. A second launch takes the splits of long
// rows in place of tokens.
struct Tiles {
  static constexpr int kMaxThreads = 256;

  int threads;
  int tokens;
  int tile_tokens;
  int round_tokens;
  bool on_splits;
  bool is_reordered = false;
  bool fill_rows;
  Divisor tile_heads;
  Divisor token_tiles;
  Divisor head_tiles;
  int lane_bits, lane_count;
  int dim_splits;

  Tiles(const Problem& p, int tokens, int heads, const Lanes& lanes, const TileWishes& wishes,
        bool on_splits)
      : tokens(tokens),
        on_splits(on_splits),
        fill_rows(lanes.fill_rows),
        lane_bits(0),
        lane_count(lanes.count),
        dim_splits(lanes.dim_splits) {
    while ((1 << lane_bits) < lane_count) ++lane_bits;
    choose_block(heads, wishes);
    head_tiles = Divisor(heads / tile_heads.value());
    round_tokens = threads / (lane_count * tile_heads.value());
    // More rounds spread the cost of setting a thread up, while there are blocks to spare.
    const int64_t strips = int64_t{p.batch.size} * head_tiles.value();
    const int64_t spare = strips * tokens / round_tokens / (32 * this_device().multiprocessors) *
                          smaller(threads, 128) / 128;
    tile_tokens =
        round_tokens * static_cast<int>(clamp<int64_t>(spare, 1, on_splits ? 1 : wishes.rounds));
    token_tiles = Divisor((tokens - 1) / tile_tokens + 1);
  }

 private:
  // Prefers few idle lanes, then whole rows of heads, then the wished threads.
  void choose_block(int heads, const TileWishes& wishes) {
    double best = 0;
    for (int some = smaller(wishes.heads, kMaxThreads / lane_count); some > 0; --some) {
      if (heads % some != 0) continue;
      for (int size : {wishes.threads, 128, 96, 160, 192, 224, kMaxThreads}) {
        const int busy = size - size % (some * lane_count);
        const double merit =
            1.0 * busy / size * (some == heads ? 1 : 1 - 0.5 / (some * lane_count));
        if (merit > best) best = merit, threads = size, tile_heads = Divisor(some);
      }
    }
  }
};

// A graph's rows are often read in no order. If they outgrow L2, but a cache line's worth of heads
// does not by much, a pass for each such set of heads misses less.
inline int heads_at_once(const Problem& p, Side side) {
  const bool by_query = side == Side::kQueries;
  const int heads = by_query ? p.heads : p.key_heads, bytes = size_of(p.dtype);
  const bool are_long = smaller(p.dim, p.value_dim) * bytes > 256;  // and share few of their lines
  const int few = are_long ? 1 : 128 / std::gcd(128, std::gcd(p.dim, p.value_dim) * bytes);
  const double of_one_head = 1.0 * (by_query ? p.keys : p.queries) * (p.dim + p.value_dim) * bytes;
  const double share = of_one_head / this_device().l2_bytes;
  return heads % few == 0 && heads * share > 1 && few * share < 4 ? few : heads;
}

template <class Kernel, class L, class G>
TileWishes wishes_for(const Problem& p, const G& geometry, int tokens, int heads,
                      const Lanes& lanes) {
  constexpr bool kByQuery = Kernel::kSide == Side::kQueries;
  const RowSums sums = Kernel::results(p);
  const bool is_one_round = std::is_same_v<G, Window> && sums.dims[0] == 0;  // its scores
  const bool is_light = !kByQuery && std::is_base_of_v<OneBuild, Kernel>;    // it waits more for L2
  TileWishes wishes = {heads, 128,
                       is_one_round                                    ? 1
                       : sizeof(typename L::Element) == 2 && !is_light ? 4
                                                                       : 2};
  // Smaller blocks wait less for their last warp, but must hold enough tokens to share rows.
  if (kByQuery && sizeof(typename L::Element) == 4 && heads * lanes.count <= 16)
    wishes.threads = 64;
  // Wide tokens would leave a block too few of them to share rows.
  const int row_bytes = larger(p.dim, p.value_dim) * size_of(p.dtype);
  const int threads = L::kIsWide ? 128 : Tiles::kMaxThreads;  // so that several blocks fit
  if (heads * row_bytes > 1280) wishes = {clamp(768 / row_bytes, 1, heads), threads, 4};
  // So would many short rows in a forward pass, which waits the most for L2.
  if (const int few = 256 / row_bytes;
      sums.numbers == RowSums::Numbers::kSoftmax && few >= 4 && heads > 2 * few && heads % few == 0)
    wishes.heads = few;
  if constexpr (L::kTerms != TermKind::kNone) {
    // These take so many registers that large blocks wait for their last warp. Rounds pay for short
    // rows, and spread long ones over more of L2.
    const int64_t rounds =
        int64_t{L::kTerms == TermKind::kRows ? 16 : 32} * tokens / larger(geometry.pairs, 1);
    wishes = {clamp(128 / lanes.count, 1, heads), 128,
              static_cast<int>(clamp<int64_t>(rounds, 1, 16))};
  }
  // Arrays with a row for each pair are best read whole.
  if (std::is_same_v<G, Edges> && !p.pair_key && !p.pair_value && !p.has_columns())
    wishes.heads = smaller(wishes.heads, heads_at_once(p, Kernel::kSide));
  return wishes;
}

// The leanest builds gain from more warps.
template <class Kernel, class L, bool kPlain>
inline constexpr int kRegistersOf = std::is_base_of_v<OneBuild, Kernel> ? Kernel::kLeanRegisters
                                    : kPlain ? L::registers(Kernel::kLeanRegisters)
                                             : L::registers();

template <class Kernel, class L, bool kPlain, class G>
__global__ void JAXKNN_REGISTERS((kRegistersOf<Kernel, L, kPlain>))
    gather_kernel(const __grid_constant__ Problem problem, const __grid_constant__ G geometry,
                  const __grid_constant__ Tiles tiles, const __grid_constant__ Splits splits) {
  constexpr Side kSide = Kernel::kSide;
  constexpr bool kRagged = G::template kRagged<kSide>;
  const int strip = tiles.token_tiles.quotient(blockIdx.x);
  const int tile = blockIdx.x - strip * tiles.token_tiles.value();
  const int entry = tiles.head_tiles.quotient(strip);
  const int first_head = (strip - entry * tiles.head_tiles.value()) * tiles.tile_heads.value();
  const TokenOrder order(problem, entry, tiles.tokens, kMayReorder<G> && tiles.is_reordered);
  const bool on_splits = kRagged && !kPlain && tiles.on_splits;
  const int first = tile * tiles.tile_tokens,
            count = smaller(tiles.tile_tokens, tiles.tokens - first);
  if constexpr (kRagged && !kPlain) {
    if (on_splits && !splits.any_long(geometry, kSide, problem, entry)) {
      if (first_head == 0 && static_cast<int>(threadIdx.x) < count)
        splits.leads[entry * splits.count + first + threadIdx.x] = {};
      return;
    }
  }

  const int lane_count = L::kMinLanes == L::kMaxLanes ? L::kMinLanes : tiles.lane_count;
  const Lanes lanes = {lane_count, static_cast<int>(threadIdx.x) & (lane_count - 1),
                       tiles.dim_splits, L::kDimSplits ? static_cast<int>(blockIdx.y) : 0,
                       tiles.fill_rows};
  const int unit = threadIdx.x >> tiles.lane_bits;
  const int position = tiles.tile_heads.quotient(unit);
  const int head = first_head + unit - position * tiles.tile_heads.value();
  const auto row_of = rows_by<kSide>(geometry, problem.batch, entry);

  Kernel::run(Place<L, kPlain>{problem, entry, head, lanes}, [&](auto work) {
#pragma unroll 1
    for (int done = 0; done < count; done += tiles.round_tokens) {
      Job<L> job = {lanes, position < smaller(tiles.round_tokens, count - done), nullptr};
      int token = first + smaller(done + position, count - 1);
      Range links = {};
      if constexpr (kRagged && !kPlain) {
        if (on_splits) {
          const int index = token;
          const Split split(splits, geometry, kSide, problem.batch, entry, index);
          if (job.active && head == 0 && lanes.leads())
            splits.leads[entry * splits.count + index] = split.lead;
          token = split.token, links = split.links;
          job.active &= links.size > 0;
          if (!warp_any(job.active)) return;
          job.record = splits.record<typename L::Real>(entry, index, head);
        }
      }
      if (!on_splits) token = reordered_token(geometry, kSide, token);
      token = order[token];
      const auto row = row_of(token);
      // A long row's own job writes the results of an empty one, which the merge replaces.
      if (!on_splits) {
        if (kRagged && splits.is_long(row.size)) {
          splits.witnesses[entry] = token;
        } else {
          links.size = row.size;
        }
      }
      work(token, Span<decltype(row)>{row, links.begin, links.size}, job);
    }
  });
}

// `General` is the kernel for the layout's general build. Each thread gets `thread_bytes` of shared
// memory.
template <class Kernel, class L, class General = Kernel, class G>
void launch_gather(const Problem& p, const G& geometry, Stream stream, int thread_bytes = 0) {
  constexpr bool kByQuery = Kernel::kSide == Side::kQueries;
  const int tokens = kByQuery ? p.queries : p.keys;
  const int heads = kByQuery ? p.heads : p.key_heads;
  if (tokens == 0) return;

  const RowSums sums = Kernel::results(p);
  Splits splits{};
  if constexpr (G::template kRagged<Kernel::kSide>) {
    splits = Splits::plan(p, sums, heads, geometry.pairs);
  }
  const int for_columns =
      ceil_div(larger(p.key_columns.count, p.value_columns.count), 2) * L::kChunkSize;
  const Lanes lanes =
      L::lanes(larger(larger(p.dim, p.value_dim), for_columns), smaller(p.dim, p.value_dim));
  const TileWishes wishes = wishes_for<Kernel, L>(p, geometry, tokens, heads, lanes);
  const auto run = [&](auto kernel, int count, bool on_splits) {
    Tiles tiles(p, count, heads, lanes, wishes, on_splits);
    if constexpr (kMayReorder<G>)
      tiles.is_reordered = !on_splits && plan_reordering<Kernel::kSide>(p, geometry, stream);
    const int64_t blocks =
        int64_t{p.batch.size} * tiles.head_tiles.value() * tiles.token_tiles.value();
    launch(kernel,
           Grid(blocks, sums.dims[0] > 0 ? tiles.dim_splits : 1, tiles.threads,
                tiles.threads * thread_bytes),
           stream, p, geometry, tiles, splits);
  };
  constexpr bool kHasPlain = L::kHasPlain && !std::is_base_of_v<OneBuild, Kernel>;
  const bool plain = kHasPlain && p.options == L::kOption && (kByQuery || p.group.value() == 1);
  const auto general = gather_kernel<General, typename L::General, false, G>;
  run(plain ? gather_kernel<Kernel, L, kHasPlain, G> : general, tokens, false);
  if (splits.count > 0) run(general, splits.count, true);
  merge_splits(p, splits, sums, stream);
}

}  // namespace jaxknn::gpu
