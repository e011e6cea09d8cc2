// C = A B for each problem of a chunk, with `mma`. An operand's rows are gathered as they are
// copied, and are either *along* the depth (K-major), or *across* it, one for each of its places.
//
//   block:  128 x 128 of C  | warp 0 | warp 1 |   each warp sums 64 x 64 in registers
//                           | warp 2 | warp 3 |
//
// The depth comes in stages of 64, through two buffers. A stage has one block barrier: after it,
// its copies have landed and no warp still reads the stage before.
#pragma once

#include "cuda/mma/sums.cuh"
#include "cuda/table_gemm/matrix.h"

namespace jaxknn::gpu {

inline constexpr int kGemmTile = 128, kGemmWarpTile = 64, kGemmDepth = 64, kGemmThreads = 128;

struct Gemm {
  Matrix a, b, c;
  int depth, columns;
  Operand factor;  // of C, or absent
  int* leak_flag;
  Divisor column_tiles = Divisor(ceil_div(columns, kGemmTile));
  Divisor row_tiles = Divisor(ceil_div(c.rows, kGemmTile));
};

// One operand's part of each stage.
template <bool kAcross>
class GemmOperand {
 public:
  static constexpr int kRows = kAcross ? kGemmDepth : kGemmTile;
  static constexpr int kRowBytes = 2 * (kAcross ? kGemmTile : kGemmDepth);
  static constexpr int kPitch = kRowBytes + 16, kBytes = kRows * kPitch;

  // `first` is the block's first row or column of C.
  JAXKNN_DEVICE GemmOperand(const Chunk& chunk, const GemmProblem& own, const Matrix& matrix,
                            int first)
      : chunk_(chunk),
        own_(own),
        matrix_(matrix),
        start_(matrix.start(chunk, own)),
        first_(first),
        fetched_(matrix.fetch(own, (kAcross ? 0 : first) + own_row())) {}

  JAXKNN_DEVICE void send(Shared to, int depth) {
    constexpr int kLanes = kRowBytes / 16, kAtOnce = kWarpSize / kLanes;
    const int rows = matrix_.locate(chunk_, own_, fetched_), lane = threadIdx.x % kWarpSize;
    if (kAcross) fetched_ = matrix_.fetch(own_, depth + kGemmDepth + own_row());
    const int at = 2 * (kAcross ? first_ : depth) + lane % kLanes * 16;
    const int bytes = matrix_.array.token_bytes;
    to += (threadIdx.x / kWarpSize * kWarpRows + lane / kLanes) * kPitch + lane % kLanes * 16;
#pragma unroll
    for (int i = 0; i < kWarpRows; i += kAtOnce) {
      const int row = shuffle(rows, i + lane / kLanes);
      copy_or_clear<16, true>(to + i * kPitch, advance(start_ + at, larger(row, 0), bytes),
                              row >= 0 && at < bytes);
    }
  }

  // 16 x 16 numbers, from a row or column of the block's tile, as the left or right operand.
  template <bool kLeft>
  JAXKNN_DEVICE static Words load(Shared stage, int place, int depth) {
    const int lane = threadIdx.x % kWarpSize, low = lane / 8 % 2 * 8, high = lane / 16 * 8;
    place += kLeft ? low : high, depth += kLeft ? high : low;
    if (kAcross) return load_matrices_transposed(stage + (depth + lane % 8) * kPitch + 2 * place);
    return load_matrices(stage + (place + lane % 8) * kPitch + 2 * depth);
  }

 private:
  static constexpr int kWarpRows = kRows * kWarpSize / kGemmThreads;

  // The row of a stage whose number this lane keeps.
  JAXKNN_DEVICE static int own_row() {
    return threadIdx.x / kWarpSize * kWarpRows + threadIdx.x % kWarpRows;
  }

  const Chunk& chunk_;
  const GemmProblem& own_;
  const Matrix& matrix_;
  char* const start_;
  const int first_;
  int fetched_;
};

// Dot products, for which both are along the depth, are stored in float32.
template <class T, class A, class B>
__global__ void __launch_bounds__(kGemmThreads, 2)
    gemm_kernel(const __grid_constant__ Chunk chunk, const __grid_constant__ Gemm gemm) {
  constexpr int kStageBytes = A::kBytes + B::kBytes, kPatches = kGemmWarpTile / kPatchTokens;
  int digits = blockIdx.x;
  const int first_column = gemm.column_tiles.divide(digits) * kGemmTile;
  const int first_row = gemm.row_tiles.divide(digits) * kGemmTile;
  const GemmProblem own(chunk, digits);
  A a(chunk, own, gemm.a, first_row);
  B b(chunk, own, gemm.b, first_column);
  const int warp = shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  const int row = warp / 2 * kGemmWarpTile, column = warp % 2 * kGemmWarpTile;
  const bool works = first_row + row < gemm.c.rows && first_column + column < gemm.columns;

  PatchSums<T, kGemmWarpTile> sums[kPatches];
  Shared stage = shared_start();
  a.send(stage, 0), b.send(stage + A::kBytes, 0);
#pragma unroll 1
  for (int next = kGemmDepth; next < gemm.depth + kGemmDepth; next += kGemmDepth) {
    const Shared other = 2 * shared_start() + kStageBytes - stage;
    wait_for_copies();
    sync_block();
    if (next < gemm.depth) a.send(other, next), b.send(other + A::kBytes, next);
#pragma unroll
    for (int depth = 0; depth < kGemmDepth && works; depth += kStepTokens) {
      Words left[kPatches];
#pragma unroll
      for (int m = 0; m < kPatches; ++m)
        left[m] = A::template load<true>(stage, row + m * kPatchTokens, depth);
#pragma unroll
      for (int n = 0; n < kGemmWarpTile / 8; n += 2) {
        const Words right = B::template load<false>(stage + A::kBytes, column + 8 * n, depth);
#pragma unroll
        for (int m = 0; m < kPatches; ++m) sums[m].add(n, left[m].word, right);
      }
    }
    stage = other;
  }

  const float factor = gemm.factor ? *gemm.factor.at<const float>(chunk.batch, own.entry) : 1;
  constexpr bool kAreDots = std::is_same_v<B, GemmOperand<false>>;
  const int bytes = gemm.c.array.token_bytes;
  const int before = (first_column + column) * (kAreDots ? sizeof(float) : sizeof(T));
  HeadRows<T> result(reinterpret_cast<T*>(gemm.c.start(chunk, own) + before), 0, bytes, 0);
  result.bytes = bytes - before;
#pragma unroll
  for (int m = 0; m < kPatches && works; ++m) {
    const int upper = first_row + row + m * kPatchTokens + threadIdx.x % kWarpSize / 4;
    const int rows[2] = {gemm.c.locate(chunk, own, upper), gemm.c.locate(chunk, own, upper + 8)};
    if constexpr (kAreDots) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const RowPart part(result, rows[h], threadIdx.x % 4 * 8);
#pragma unroll
        for (int n = 0; n < kGemmWarpTile / 8; ++n) {
          const float two[2] = {sums[m].sum[n][2 * h], sums[m].sum[n][2 * h + 1]};
          if (32 * n < part.bytes) store_words(part.first + 32 * n, bit_cast<WordsOf<8>>(two));
        }
      }
    } else {
      sums[m].scale(0, factor), sums[m].scale(1, factor);
      sums[m].store(result, rows, gemm.leak_flag);
    }
  }
}

}  // namespace jaxknn::gpu
