// A patch's rows and sums as tensor-core fragments, and their products with 16 rows of a KV tile.
//
// Lane 4g + t holds parts of the patch's rows g and g + 8.
#pragma once

#include "common/problem.h"
#include "cuda/device/element.cuh"
#include "cuda/device/grid.h"
#include "cuda/gather/leaks.h"

namespace jaxknn::gpu {

// A number for each pair of a step. at[2h + c] in half n is that of row g + 8h and of the step's
// token 8n + 2t + c.
struct Tile {
  static constexpr int kSize = 8;
  float at[2][4] = {};

  JAXKNN_DEVICE float& operator[](int i) { return at[i / 4][i % 4]; }
  JAXKNN_DEVICE float operator[](int i) const { return at[i / 4][i % 4]; }
  // Which of this lane's two rows, and of its four tokens, a number belongs to.
  __device__ static constexpr int row(int i) { return i / 2 % 2; }
  __device__ static constexpr int column(int i) { return i / 4 * 2 + i % 2; }
};

// A tile rounded to 16 bits, as a product's left operand.
template <class T>
struct RoundedTile {
  uint32_t words[4];

  JAXKNN_DEVICE RoundedTile(const Tile& x)
      : words{pack(T{}, x[0], x[1]), pack(T{}, x[2], x[3]), pack(T{}, x[4], x[5]),
              pack(T{}, x[6], x[7])} {}
};

// Adds the sum of this lane's row h of such a tile to sums[2h], in every lane of its quad.
template <class T>
JAXKNN_DEVICE void add_row_sums(const uint32_t (&words)[4], float (&sums)[4]) {
  mma(T{}, sums, words, kOnes<T>, kOnes<T>);
}

// Where a step's rows lie in shared memory.
struct StepRows {
  // What this lane names to ldmatrix, for dot products and for weighted sums.
  Shared for_dots, for_sums;
  Shared columns[4];  // those of this lane's four tokens

  JAXKNN_DEVICE StepRows shifted(int bytes) const {
    return {for_dots + bytes,
            for_sums + bytes,
            {columns[0] + bytes, columns[1] + bytes, columns[2] + bytes, columns[3] + bytes}};
  }
};

// Word i of lane t trades places with word t of lane i, so that global memory sees 16-byte
// accesses.
JAXKNN_DEVICE void transpose_in_quad(Words& words) {
#pragma unroll
  for (int mask = 1; mask <= 2; mask *= 2) {
    const bool upper = threadIdx.x & mask;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & mask) continue;
      uint32_t &a = words.word[low], &b = words.word[low + mask];
      const uint32_t got = shuffle_xor(upper ? a : b, mask);
      a = upper ? got : a, b = upper ? b : got;
    }
  }
}

JAXKNN_DEVICE float sum_in_quad(float value) {
  value += shuffle_xor(value, 1);
  return value + shuffle_xor(value, 2);
}

JAXKNN_DEVICE LogitSums<float> sum_in_quad(const LogitSums<float>& own) {
  return {sum_in_quad(own.excess), sum_in_quad(own.by_score), sum_in_quad(own.mean_score)};
}

// A float32 as two numbers that TF32 holds almost exactly.
struct Tf32Pair {
  uint32_t high, low;

  JAXKNN_DEVICE Tf32Pair(uint32_t bits)
      : high((bits + 0x1000) & 0xffffe000u),
        low(bit_cast<uint32_t>(bit_cast<float>(bits) - bit_cast<float>(high))) {}
};

// c += a b at float32 accuracy. With kSwapped, the transposed product gives the same bits.
template <bool kSwapped = false>
JAXKNN_DEVICE void mma_3xtf32(float (&c)[4], const Tf32Pair (&a)[4], Tf32Pair b0, Tf32Pair b1) {
  const uint32_t high[4] = {a[0].high, a[1].high, a[2].high, a[3].high};
  const uint32_t low[4] = {a[0].low, a[1].low, a[2].low, a[3].low};
  if (kSwapped) mma_tf32(c, high, b0.low, b1.low);
  mma_tf32(c, low, b0.high, b1.high);
  if (!kSwapped) mma_tf32(c, high, b0.low, b1.low);
  mma_tf32(c, high, b0.high, b1.high);
}

// One head's rows in global memory.
template <class T>
struct HeadRows {
  char* first;
  int stride, bytes;

  JAXKNN_DEVICE HeadRows(T* array, int head, int stride, int dim)
      : first(reinterpret_cast<char*>(array + head * dim)),
        stride(stride),
        bytes(dim * sizeof(T)) {}

  JAXKNN_DEVICE char* row(int token) const { return advance(first, token, stride); }
};

// The part of a token's row from some byte on, which is empty if the token is negative.
struct RowPart {
  char* first;
  int bytes;

  template <class T>
  JAXKNN_DEVICE RowPart(const HeadRows<T>& rows, int token, int from)
      : first(kept(advance(rows.first + from, token, rows.stride))),
        bytes(kept(token < 0 ? 0 : rows.bytes - from)) {}
};

// The patch's own rows, as they lie in memory: lane t has chunks t, t + 4, ... of its two rows.
// Zeros stand in for a negative token and for columns past the end.
template <class T, int kDim>
struct LoadedRows {
  static constexpr int kRuns = kDim * sizeof(T) / 64;
  Words chunk[2][kRuns] = {};

  JAXKNN_DEVICE LoadedRows(const HeadRows<T>& rows, const int (&tokens)[2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const RowPart row(rows, tokens[h], threadIdx.x % 4 * 16);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (64 * run < row.bytes) chunk[h][run] = load_words(row.first + 64 * run);
      }
    }
  }

  JAXKNN_DEVICE float dot(const LoadedRows& other, int h) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      const uint32_t a = chunk[h][i / 4].word[i % 4], b = other.chunk[h][i / 4].word[i % 4];
      if constexpr (sizeof(T) == 2) {
        sum += unpack(T{}, a, 0) * unpack(T{}, b, 0);
        sum += unpack(T{}, a, 1) * unpack(T{}, b, 1);
      } else {
        sum += bit_cast<float>(a) * bit_cast<float>(b);
      }
    }
    return sum_in_quad(sum);
  }
};

// The patch's own rows as left operands, one for each 32 bytes of a row.
template <class T, int kDim>
struct OwnRows {
  static constexpr int kCount = kDim * sizeof(T) / 32;
  uint32_t operand[kCount][4];

  JAXKNN_DEVICE void take(LoadedRows<T, kDim> rows) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int run = 0; run < kCount / 2; ++run) {
        transpose_in_quad(rows.chunk[h][run]);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          operand[2 * run + i / 2][i % 2 * 2 + h] = rows.chunk[h][run].word[i];
      }
    }
  }

  // For 16-bit rows, and a factor that rounds nothing.
  JAXKNN_DEVICE void multiply(float factor) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      uint32_t& word = operand[i / 4][i % 4];
      word = pack(T{}, factor * unpack(T{}, word, 0), factor * unpack(T{}, word, 1));
    }
  }

  // The dot product of each own row with each of a step's rows.
  template <bool kSwapped>
  JAXKNN_DEVICE Tile times(const StepRows& step, int dim) const {
    Tile result;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      // Products in float32 are worth a branch around those of the padding. It also saves
      // registers.
      const bool may_end =
          kDim % 32 != 0 ? k == kCount - 1 : kDim >= 64 && (k == kCount - 3 || k == kCount - 2);
      if (sizeof(T) == 4 && may_end && 8 * k >= dim) break;
      const Words b = load_matrices(step.for_dots + 32 * k);
      const uint32_t (&a)[4] = operand[k];
      // Long rows would not fit if they were split once for all steps.
      const uint32_t fresh[4] = {kept(a[0]), kept(a[1]), kept(a[2]), kept(a[3])};
      const auto again = [&](int i) { return kDim > 64 ? fresh[i] : a[i]; };
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        if constexpr (sizeof(T) == 2) {
          mma(T{}, result.at[n], a, b.word[2 * n], b.word[2 * n + 1]);
        } else {
          // The tensor cores truncate their sums, so a long chain of them would drift.
          float part[4] = {};
          mma_3xtf32<kSwapped>(part, {again(0), again(1), again(2), again(3)}, b.word[2 * n],
                               b.word[2 * n + 1]);
#pragma unroll
          for (int i = 0; i < 4; ++i) result.at[n][i] += part[i];
        }
      }
    }
    return result;
  }
};

// A weighted sum of KV tile rows for each of the patch's rows.
template <class T, int kDim>
struct PatchSums {
  // For 16-bit rows, sum[n][2h + c] is column 8n + 2t + c. For float32, sum[4r + i][2h + c] is
  // column 32r + 8t + 4c + i, which lets a lane read 16 bytes at a time. A last run of 16 columns
  // has 32r + 4t + 2c + i.
  float sum[kDim / 8][4] = {};

  JAXKNN_DEVICE void add(const Tile& weights, const StepRows& step) {
    if constexpr (sizeof(T) == 2) {
      const RoundedTile<T> rounded = weights;
      for_each_columns(step, [&](int n, const Words& rows) { add(n, rounded.words, rows); });
    } else {
#pragma unroll
      for (int run = 0; run < kDim / 32; ++run) add_run<4>(weights, step, run);
      if constexpr (kDim % 32 != 0) add_run<2>(weights, step, kDim / 32);
    }
  }

  // Its part in float32, for 8 * kCount columns.
  template <int kCount>
  JAXKNN_DEVICE void add_run(const Tile& weights, const StepRows& step, int run) {
    using Part = WordsOf<4 * kCount>;
    float part[kCount][4] = {};
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int at = 128 * run + threadIdx.x % kWarpSize / 4 * sizeof(Part);
      const Part first = shared_at<Part>(step.columns[2 * n] + at);
      const Part second = shared_at<Part>(step.columns[2 * n + 1] + at);
      const auto bits = [&](int i) { return bit_cast<uint32_t>(weights.at[n][i]); };
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        mma_3xtf32(part[i], {bits(0), bits(2), bits(1), bits(3)}, first.word[i], second.word[i]);
    }
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) sum[4 * run + i / 4][i % 4] += part[i / 4][i % 4];
  }

  // These two are its parts in 16 bits, for sums that share their rows.
  template <class Body>
  JAXKNN_DEVICE static void for_each_columns(const StepRows& step, Body body) {
#pragma unroll
    for (int n = 0; n < kDim / 8; n += 2) body(n, load_matrices_transposed(step.for_sums + 16 * n));
  }
  JAXKNN_DEVICE void add(int n, const uint32_t (&weights)[4], const Words& rows) {
    mma(T{}, sum[n], weights, rows.word[0], rows.word[1]);
    mma(T{}, sum[n + 1], weights, rows.word[2], rows.word[3]);
  }

  JAXKNN_DEVICE void take_away(int h, float factor, const PatchSums& other) {
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i)
      sum[i / 2][2 * h + i % 2] -= factor * other.sum[i / 2][2 * h + i % 2];
  }

  // The same for a 16-bit row in global memory.
  JAXKNN_DEVICE void take_away(int h, float factor, const HeadRows<T>& rows, int token) {
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      const int at = 16 * n + threadIdx.x % 4 * 4;
      const uint32_t word =
          at < rows.bytes ? *reinterpret_cast<uint32_t*>(rows.row(token) + at) : 0;
      sum[n][2 * h] -= factor * unpack(T{}, word, 0);
      sum[n][2 * h + 1] -= factor * unpack(T{}, word, 1);
    }
  }

  JAXKNN_DEVICE void scale(int h, float factor) {
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) sum[n][2 * h] *= factor, sum[n][2 * h + 1] *= factor;
  }

  JAXKNN_DEVICE void store(const HeadRows<T>& rows, const int (&tokens)[2], int* leak_flag) const {
    // A product passes on what is not finite in either factor. If it overflows, only time is lost.
    float probes[2] = {};
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i)
      probes[i % 2] = fma(sum[i / 2][i % 2 * 2], sum[i / 2][i % 2 * 2 + 1], probes[i % 2]);
    if (!(fabs(select(tokens[0] >= 0, probes[0], 0) + select(tokens[1] >= 0, probes[1], 0)) <=
          FLT_MAX))
      *leak_flag = kLeakFlag;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const RowPart row(rows, tokens[h], threadIdx.x % 4 * 16);
      const auto write = [&](int at, const Words& words) {
        if (at < row.bytes) store_words(row.first + at, words);
      };
#pragma unroll
      for (int run = 0; run < kDim / 32; ++run) {
        Words words[2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = sum[4 * run + i] + 2 * h;
          if constexpr (sizeof(T) == 2) {
            words[0].word[i] = pack(T{}, pair[0], pair[1]);
          } else {
            words[0].word[i] = bit_cast<uint32_t>(pair[0]);
            words[1].word[i] = bit_cast<uint32_t>(pair[1]);
          }
        }
        if constexpr (sizeof(T) == 2) {
          transpose_in_quad(words[0]);
          write(64 * run, words[0]);
        } else {
          write(128 * run + threadIdx.x % 4 * 16, words[0]);
          write(128 * run + threadIdx.x % 4 * 16 + 16, words[1]);
        }
      }
      if constexpr (kDim % 32 != 0) {
        const float *even = sum[kDim / 8 - 2] + 2 * h, *odd = sum[kDim / 8 - 1] + 2 * h;
        const float last[4] = {even[0], odd[0], even[1], odd[1]};
        write(4 * kDim - 64, bit_cast<Words>(last));
      }
    }
  }
};

}  // namespace jaxknn::gpu
