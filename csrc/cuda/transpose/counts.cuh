// Counts each piece's slots by digit, and sums those counts down the pieces of each segment.
#pragma once

#include "cuda/transpose/level.cuh"

namespace jaxknn::gpu {

__global__ void __launch_bounds__(SortPlan::kThreads)
    count_digits_kernel(const __grid_constant__ Level level) {
  const Piece piece = Piece::of_block(level);
  if (piece.segment.pieces == 1) return;
  const int* const keys = level.keys + piece.first(level);
  int key[SortPlan::kRounds];
#pragma unroll
  for (int i = 0; i < SortPlan::kRounds; ++i) {
    const int at = i * blockDim.x + threadIdx.x;
    key[i] = at < piece.size ? keys[at] : 0;
  }
  int* const counts = shared_memory<int>();
  for (int d = threadIdx.x; d < level.digits; d += blockDim.x) counts[d] = 0;
  sync_block();
#pragma unroll
  for (int i = 0; i < SortPlan::kRounds; ++i) {
    if (static_cast<int>(i * blockDim.x + threadIdx.x) < piece.size)
      atomic_add(counts + level.digit_of(sort_key(key[i], level.t.keys)), 1);
  }
  sync_block();
  int* const row = piece.counts(level, piece.number);
  for (int d = threadIdx.x; d < level.digits; d += blockDim.x) row[d] = counts[d];
}

// A block takes `width` digits of a segment, and each of its rows of threads a run of the pieces.
__global__ void __launch_bounds__(1024)
    sum_counts_kernel(const __grid_constant__ Level level, const int width) {
  constexpr int kAhead = 16;
  const Segment segment(level, blockIdx.x / level.segments, blockIdx.x % level.segments);
  if (segment.pieces == 1) return;
  const int row = threadIdx.x / width, rows = blockDim.x / width;
  const int digit = blockIdx.y * width + threadIdx.x % width;
  const int each = ceil_div(segment.pieces, rows), begin = row * each;
  const int end = digit < level.digits ? smaller(begin + each, segment.pieces) : 0;
  const auto count = [&](int piece) -> int& {
    return segment.counts[int64_t{piece} * level.digits + digit];
  };
  const auto for_each_piece = [&](auto visit) {
    for (int first = begin; first < end; first += kAhead) {
      int found[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) found[i] = first + i < end ? count(first + i) : 0;
#pragma unroll
      for (int i = 0; i < kAhead; ++i) visit(first + i, found[i]);
    }
  };

  int sum = 0;
  if (rows > 1) {
    int* const sums = shared_memory<int>();
    int own = 0;
    for_each_piece([&](int, int found) { own += found; });
    sums[threadIdx.x] = own;
    sync_block();
    for (int before = 1; before <= row; ++before) sum += sums[threadIdx.x - before * width];
  }
  for_each_piece([&](int piece, int found) {
    if (piece < end) count(piece) = sum += found;
  });
}

}  // namespace jaxknn::gpu
