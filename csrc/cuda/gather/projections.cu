// Adds a pass's further columns times a Projected's kernel to its rows: see feature_columns.h. XLA
// would write the product out, and read it again to add it.
//
//   rows[q, h] += sum over c of columns[h, q, c] * kernel[c, h]
//
// A thread takes 16 bytes of one head's rows in several queries, and exchanges nothing.
#include "cuda/backend.h"
#include "cuda/device/adjacent.cuh"
#include "cuda/device/launch.cuh"
#include "cuda/gather/layout.cuh"

namespace jaxknn::gpu {
namespace {

// Adjacent threads take adjacent queries of a tile, so that a warp reads few lines of the columns.
constexpr int kThreads = 128, kSideBySide = 4, kEach = 4, kTileQueries = kSideBySide * kEach;

struct Projection {
  Batch batch;
  int queries, dim, count;
  Operand rows, columns, kernel;
  Divisor chunks, heads, blocks;  // of a row, of a query, and of a batch entry
};

template <class T>
__global__ void __launch_bounds__(kThreads, 5)
    projection_kernel(const __grid_constant__ Projection p) {
  using L = OneChunk<T, 16>;
  using Column = ColumnOf<T>;
  int entry = blockIdx.x;
  int item = p.blocks.divide(entry) * kThreads + threadIdx.x;
  const Lanes lanes = {1, p.chunks.divide(item)};
  int tile = item / kSideBySide;
  const int heads = p.heads.value(), head = p.heads.divide(tile);
  if (tile > (p.queries - 1) / kTileQueries) return;
  const int first = tile * kTileQueries + item % kSideBySide;
  if (first >= p.queries) return;

  const Rows<L> rows(p.rows.at<T>(entry), head, p.rows.token_bytes, p.dim, lanes);
  const Column* columns[kEach];
  Fragment<L> old[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int query = first + smaller(i * kSideBySide, p.queries - 1 - first);
    columns[i] = p.columns.at<const Column>(entry) + (int64_t{head} * p.queries + query) * p.count;
    if (query == first + i * kSideBySide) old[i] = rows.load_to_change(query);
  }
  const Column* kernel =
      p.kernel.at<const Column>(p.batch, entry) + head * p.dim + L::first_column(lanes);
  Sum<L> sums[kEach];
  const auto add = [&](int c) {
    const auto row = Adjacent<Column, L::kSize>::from(kernel + c * heads * p.dim);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float factor = widen(columns[i][c]);
#pragma unroll
      for (int at = 0; at < L::kSize; ++at) sums[i].element[at] += factor * widen(row.at[at]);
    }
  };
  constexpr int kAtOnce = 4;  // with one loop, each column would wait for its own loads
  int c = 0;
#pragma unroll 1
  for (; c + kAtOnce <= p.count; c += kAtOnce) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) add(c + i);
  }
#pragma unroll 1
  for (; c < p.count; ++c) add(c);
#pragma unroll
  for (int i = 0; i < kEach && i * kSideBySide < p.queries - first; ++i)
    sums[i].add(1, old[i]), rows.store(first + i * kSideBySide, sums[i]);
}

}  // namespace

void add_projection(Pass pass, const Problem& p, Stream stream) {
  const bool is_forward = pass == Pass::kForward;
  const FeatureColumns& side = is_forward ? p.value_columns : p.key_columns;
  if (!side.kernel) return;
  const int dim = is_forward ? p.value_dim : p.dim, chunks = dim * size_of(p.dtype) / 16;
  const int64_t tiles = ceil_div<int64_t>(p.queries, kTileQueries);
  const int64_t blocks = ceil_div<int64_t>(tiles * p.heads * kSideBySide * chunks, kThreads);
  if (blocks > INT32_MAX / kThreads)
    throw std::length_error("a Projected takes under 128 GiB of queries in one batch entry");
  const Projection task = {p.batch,
                           p.queries,
                           dim,
                           side.count,
                           is_forward ? p.output : p.d_query,
                           is_forward ? side.rows : side.d_rows,
                           side.kernel,
                           Divisor(chunks),
                           Divisor(p.heads),
                           Divisor(static_cast<int>(blocks))};
  with_float_type(p.dtype, [&](auto element) {
    if constexpr (sizeof element <= 4) {
      launch(projection_kernel<decltype(element)>, Grid(p.batch.size * blocks, 1, kThreads), stream,
             task);
    }
  });
}

}  // namespace jaxknn::gpu
