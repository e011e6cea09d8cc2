// The tensor-core fragments in which a patch meets 16 rows of a KV tile.
//
// Lane 4g + t holds parts of the patch's rows g and g + 8.
#pragma once

#include "common/problem.h"
#include "cuda/device/element.cuh"
#include "cuda/device/grid.h"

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

}  // namespace jaxknn::gpu
