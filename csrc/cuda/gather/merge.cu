// Adds up the records of each long row's splits, and writes the row's results.
//
// In a softmax, a split's sums count times exp(its row_max - the row's). A block takes one row at a
// time: its threads stride over the splits, and combine in shared memory between two block
// barriers.
#include "common/pooling.h"
#include "cuda/device/launch.cuh"
#include "cuda/gather/splits.cuh"

namespace jaxknn::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kSharedBytes = kThreads * (sizeof(double) + sizeof(SplitLead));

// Combines the values of the threads that are a multiple of `width` apart, in a fixed order.
template <class Real, class Combine>
__device__ Real over_block(Real value, int width, Combine combine) {
  Real* const parts = shared_memory<Real>();
  for (int mask = width; mask < kWarpSize; mask *= 2)
    value = combine(value, shuffle_xor(value, mask));
  sync_block();
  parts[threadIdx.x] = value;
  sync_block();
  const int lane = threadIdx.x % kWarpSize;
  value = parts[lane];
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, parts[warp * kWarpSize + lane]);
  return value;
}

// A thread takes a column through all the splits, in their order.
template <class T>
__device__ void merge_maxima(const Problem& p, const Splits& splits, int entry, int first,
                             const SplitLead& lead) {
  using Real = RealOf<T>;
  for (int column = threadIdx.x; column < p.dim; column += kThreads) {
    Real best = 0;
    int winner = -1;
#pragma unroll 8
    for (int i = 0; i < lead.splits; ++i) {
      const Real* const own = splits.record<Real>(entry, first + i, 0) + RowSums::kNumbers + column;
      const Real x = own[0];
      const int slot = slot_in(own[p.dim]);
      if (slot >= 0 && (winner < 0 || beats(x, best))) best = x, winner = slot;
    }
    const int64_t at = int64_t{lead.token} * p.dim + column;
    p.query.at<T>(entry)[at] = narrow<T>(winner < 0 ? 0 : p.sign * best);
    if (p.winners) p.winners.at<int>(entry)[at] = winner;
  }
}

template <class T>
__device__ void merge_row(const Problem& p, const Splits& splits, const RowSums& sums, int entry,
                          int first, const SplitLead& lead, int head) {
  using Real = RealOf<T>;
  const Real* const records = splits.record<Real>(entry, first, head);
  const int64_t stride = int64_t{splits.heads} * splits.record_size;
  const int64_t row = int64_t{lead.token} * splits.heads + head;

  const bool is_softmax = sums.numbers == RowSums::Numbers::kSoftmax;
  const bool is_by_query = sums.numbers == RowSums::Numbers::kLogitSums;

  Real row_max = kLowest<Real>;
  if (is_softmax) {
    for (int i = threadIdx.x; i < lead.splits; i += kThreads)
      row_max = fmax(row_max, records[i * stride + 1]);
    row_max = over_block(row_max, 1, [](Real a, Real b) { return fmax(a, b); });
  }
  // The sum of one column of the records, for each `width` threads.
  const auto sum_of = [&](int column, int width) {
    Real sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x / width; i < lead.splits; i += kThreads / width) {
      const Real* record = records + i * stride;
      sum += record[column] * (is_softmax ? exponential(record[1] - row_max) : 1);
    }
    return over_block(sum, width, [](Real a, Real b) { return a + b; });
  };

  Real factor = 1;
  LogitSums<Real> whole;
  if (is_softmax) {
    const RowSoftmax<Math, Real> softmax = {row_max, sum_of(0, 1)};
    factor = softmax.normalizer();
    if (threadIdx.x == 0) p.logsumexp.at<Real>(entry)[row] = softmax.logsumexp();
    if (p.lse_lo && threadIdx.x == 0) p.lse_lo.at<Real>(entry)[row] = softmax.lse_lo();
  } else if (is_by_query && (kCorrectsDelta<T> || p.d_scale)) {
    whole = {sum_of(0, 1), sum_of(1, 1), sum_of(2, 1)};
    const Real logsumexp = p.logsumexp.at<const Real>(p.batch, entry)[row];
    complete_excess(p, entry, lead.token, head, logsumexp, whole.excess);
    if (threadIdx.x == 0) save_sums<Real>(p, entry, lead.token, head, whole);
    if (kCorrectsDelta<T> && threadIdx.x == 0)
      p.row_terms.at<RowTerms<Real>>(entry)[row].delta += whole.excess;
  }

  const int columns = sums.columns();
  const int width = columns <= 8 ? 8 : columns <= 16 ? 16 : kWarpSize;
  for (int base = 0; base < columns; base += width) {
    const int column = base + threadIdx.x % width;
    const int at = RowSums::kNumbers + smaller(column, columns - 1);
    Real sum = factor * sum_of(at, width);
    if (kCorrectsDelta<T> && sums.has_means) sum -= whole.excess * sum_of(at + columns, width);
    if (static_cast<int>(threadIdx.x) >= width || column >= columns) continue;
    int which = 0, own = column;
    while (own >= sums.dims[which]) own -= sums.dims[which++];
    if (which == 1 && sums.has_columns) {
      const int64_t at = (int64_t{head} * p.queries + lead.token) * sums.dims[1] + own;
      sums.features[1].at<ColumnOf<T>>(entry)[at] = narrow<ColumnOf<T>>(sum);
    } else {
      sums.features[which].at<T>(entry)[row * sums.dims[which] + own] = narrow<T>(sum);
    }
  }
}

// A block looks at splits that lie far apart, since long rows tend to come together.
template <class T, bool kMaxima>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ Problem p, const __grid_constant__ Splits splits,
                 const __grid_constant__ RowSums sums, const int all_splits) {
  SplitLead* const leads = reinterpret_cast<SplitLead*>(shared_memory<double>() + kThreads);
  const int own = threadIdx.x * gridDim.x + blockIdx.x;
  leads[threadIdx.x] = own < all_splits ? splits.leads[own] : SplitLead{};
  if (!block_any(leads[threadIdx.x].splits > 0)) return;
  for (int i = 0, split = blockIdx.x; split < all_splits; ++i, split += gridDim.x) {
    if (leads[i].splits == 0) continue;
    for (int head = blockIdx.y; head < splits.heads; head += gridDim.y) {
      if constexpr (kMaxima) {
        merge_maxima<T>(p, splits, split / splits.count, split % splits.count, leads[i]);
      } else {
        merge_row<T>(p, splits, sums, split / splits.count, split % splits.count, leads[i], head);
      }
    }
  }
}

}  // namespace

void merge_splits(const Problem& p, const Splits& splits, const RowSums& sums, Stream stream) {
  const int all_splits = p.batch.size * splits.count;
  if (all_splits == 0 || sums.dims[0] == 0) return;
  const int heads = smaller(splits.heads, 16);
  const int blocks = clamp(ceil_div(4 * this_device().multiprocessors, heads),
                           ceil_div(all_splits, kThreads), all_splits);
  with_float_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    const bool maxima = sums.numbers == RowSums::Numbers::kMaximum;
    launch(maxima ? merge_kernel<T, true> : merge_kernel<T, false>,
           Grid(blocks, heads, kThreads, kSharedBytes), stream, p, splits, sums, all_splits);
  });
}

}  // namespace jaxknn::gpu
