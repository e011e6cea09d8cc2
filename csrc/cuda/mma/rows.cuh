// A patch's own rows, from global memory to their dot products with a step's rows.
#pragma once

#include "cuda/mma/fragments.cuh"

namespace jaxknn::gpu {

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

}  // namespace jaxknn::gpu
