// A patch's weighted sums of rows, from the tensor cores to global memory.
#pragma once

#include "cuda/gather/leaks.h"
#include "cuda/mma/rows.cuh"

namespace jaxknn::gpu {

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
    const RowPart row(rows, token, threadIdx.x % 4 * 4);
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      const uint32_t word =
          16 * n < row.bytes ? *reinterpret_cast<uint32_t*>(row.first + 16 * n) : 0;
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
