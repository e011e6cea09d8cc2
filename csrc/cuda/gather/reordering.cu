// A counting sort by least neighbor. Its first kernel decides whether the others have any work.
//
// Threads stride over tokens and count with integer atomics. The four launches are the only
// barriers, but for the first block's two votes.
#include "cuda/gather/reordering.h"

#include "cuda/device/launch.cuh"
#include "cuda/device/warp.cuh"

namespace jaxknn::gpu {
namespace {

constexpr int kThreads = 256;

struct Grouping {
  Operand reordering;
  Batch batch;
  int tokens;
  int far;         // least neighbors this far apart come from rows that outgrow L2
  bool is_square;  // whether a neighbor has a row too

  JAXKNN_DEVICE Reordering own() const { return {reordering.at<int>(blockIdx.y), tokens}; }

  // Shares them out among the blocks from `first_block` on.
  template <class Body>
  JAXKNN_DEVICE void for_each_token(int first_block, Body body) const {
    for (int token = (blockIdx.x - first_block) * kThreads + threadIdx.x; token < tokens;
         token += (gridDim.x - first_block) * kThreads) {
      body(token);
    }
  }
};

// The tokens of some links of a row, whose last one repeats. An empty slot's is larger than any.
struct SomeLinks {
  static constexpr int kCount = 16;
  static constexpr uint32_t kEmpty = ~0u;
  uint32_t tokens[kCount];

  template <class Row>
  JAXKNN_DEVICE SomeLinks(const Row& row, int first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      tokens[i] = row.size ? link_at(row, smaller(first + i, row.size - 1)).token : kEmpty;
  }
};

// Among a row's first links. A row with none gives the token itself.
template <class RowOf>
JAXKNN_DEVICE int least_neighbor(RowOf row_of, int token) {
  const auto row = row_of(token);
  uint32_t least = SomeLinks::kEmpty;
#pragma unroll 1
  for (int first = 0; first < smaller(row.size, 64); first += SomeLinks::kCount) {
    for (uint32_t other : SomeLinks(row, first).tokens) least = smaller(least, other);
  }
  return least == SomeLinks::kEmpty ? token : least;
}

template <class RowOf>
JAXKNN_DEVICE bool share_a_third(RowOf row_of, uint32_t a, uint32_t b) {
  const SomeLinks of_a(row_of(a), 0), of_b(row_of(b), 0);
  bool found = false;
  for (uint32_t x : of_a.tokens) {
    for (uint32_t y : of_b.tokens) found |= x == y && x != a && x != b && x != SomeLinks::kEmpty;
  }
  return found;
}

// The first block samples pairs of consecutive tokens.
template <Side kSide, class G>
__global__ void decide_kernel(const __grid_constant__ Grouping g, const __grid_constant__ G rows) {
  const Reordering reordering = g.own();
  if (blockIdx.x > 0)
    return g.for_each_token(1, [&](int group) { reordering.counts()[group] = 0; });
  const auto row_of = rows_by<kSide>(rows, g.batch, blockIdx.y);
  const int token = int64_t{g.tokens - 1} * (threadIdx.x / 2) / (kThreads / 2) + threadIdx.x % 2;
  const int least = least_neighbor(row_of, token);
  bool pays = block_count(abs(least - shuffle_xor(least, 1)) > g.far) > kThreads / 2;
  // No order helps a random graph.
  if (pays && g.is_square) pays = block_count(share_a_third(row_of, token, least)) > kThreads / 4;
  if (threadIdx.x == 0) reordering.are_grouped() = pays, reordering.placed() = 0;
}

template <Side kSide, class G>
__global__ void count_kernel(const __grid_constant__ Grouping g, const __grid_constant__ G rows) {
  const Reordering reordering = g.own();
  if (!reordering.are_grouped()) return;
  const auto row_of = rows_by<kSide>(rows, g.batch, blockIdx.y);
  g.for_each_token(0, [&](int token) {
    const int group = least_neighbor(row_of, token) % g.tokens;
    reordering.group_of()[token] = group;
    atomic_add(reordering.counts() + group, 1);
  });
}

// Each warp claims room for a run of groups.
__global__ void start_kernel(const __grid_constant__ Grouping g) {
  constexpr int kRun = 4 * kWarpSize, kWarps = kThreads / kWarpSize;
  const Reordering reordering = g.own();
  if (!reordering.are_grouped()) return;
  const int lane = threadIdx.x % kWarpSize;
  for (int first = (blockIdx.x * kWarps + threadIdx.x / kWarpSize) * kRun; first < g.tokens;
       first += gridDim.x * kWarps * kRun) {
    int* const counts = reordering.counts() + first;
    const int groups = smaller(kRun, g.tokens - first);
    int members = 0;
    for (int i = lane; i < groups; i += kWarpSize) members += counts[i];
    members = warp_sum(members);
    exclusive_scan(counts, groups,
                   shuffle(lane ? 0 : atomic_add(&reordering.placed(), members), 0));
  }
}

__global__ void place_kernel(const __grid_constant__ Grouping g) {
  const Reordering reordering = g.own();
  if (!reordering.are_grouped()) return;
  g.for_each_token(0, [&](int token) {
    reordering.order()[atomic_add(reordering.counts() + reordering.group_of()[token], 1)] = token;
  });
}

}  // namespace

template <Side kSide, class G>
bool plan_reordering(const Problem& p, const G& geometry, Stream stream) {
  constexpr bool kByQuery = kSide == Side::kQueries;
  const int tokens = kByQuery ? p.queries : p.keys, others = kByQuery ? p.keys : p.queries;
  const double row_bytes = 1.0 * (kByQuery ? p.key_heads : p.heads) * size_of(p.dtype) *
                           (p.dim + (p.value ? p.value_dim : 0));
  if (!p.reordering || p.reordering_words < Reordering::words_for(tokens) || tokens < 2 ||
      p.batch.size > Grid::kMaxY)
    return false;
  const DeviceInfo device = this_device();
  if (others * row_bytes <= device.l2_bytes) return false;

  // The least of n neighbors varies about 1/n as widely as they do.
  const double far = device.l2_bytes / 4 / row_bytes * tokens / geometry.pairs;
  const Grouping g = {p.reordering, p.batch, tokens, static_cast<int>(far), tokens == others};
  const int blocks = ceil_div(2 * device.multiprocessors, p.batch.size);
  const Grid grid(smaller(blocks, ceil_div(tokens, kThreads)) + 1, p.batch.size, kThreads);
  launch(decide_kernel<kSide, G>, grid, stream, g, geometry);
  launch(count_kernel<kSide, G>, grid, stream, g, geometry);
  launch(start_kernel, grid, stream, g);
  launch(place_kernel, grid, stream, g);
  return true;
}

template bool plan_reordering<Side::kQueries>(const Problem&, const Table&, Stream);
template bool plan_reordering<Side::kKeys>(const Problem&, const Table&, Stream);
template bool plan_reordering<Side::kQueries>(const Problem&, const Edges&, Stream);
template bool plan_reordering<Side::kKeys>(const Problem&, const Edges&, Stream);

}  // namespace jaxknn::gpu
