// A consumer's rows and their matrix products with a tile.
//
// Lane 4g + t of a warp holds parts of its rows g and g + 8, and of columns 8n + 2t + c.
#pragma once

#include "cuda/mma/sums.cuh"
#include "cuda/window_sm90/memory.cuh"

namespace jaxknn::gpu {

template <class Part, int kCount>
JAXKNN_DEVICE void pin(Part (&parts)[kCount]) {
#pragma unroll
  for (Part& part : parts) pin(part);
}

// Names panels to `wgmma`: their start, the steps between panels and between groups of 8 rows, and
// their swizzle.
template <class Panels>
JAXKNN_DEVICE uint64_t descriptor(Shared start, int offset,
                                  uint32_t panel_bytes = Panels::kPanelBytes) {
  constexpr uint32_t kSwizzle = 1;  // over 128 bytes
  constexpr uint32_t kHigh = kSwizzle << 30 | 8 * Panels::kRowBytes / 16;
  // Outside a cluster, an address has no bits beyond its field.
  return join(start / 16 + (offset / 16 + panel_bytes * (65536 / 16)), kHigh);
}

// A consumer's rows of one array, in registers.
template <int kDim>
struct ConsumerRows {
  uint32_t words[kDim / 16][4];

  JAXKNN_DEVICE explicit ConsumerRows(Shared start) {
    using Own = Panels<kDim, kConsumerTokens>;
    const int row = threadIdx.x % kWarpgroupThreads / kWarpSize * 16 + threadIdx.x % 16;
    const int first = row * Own::kRowBytes + threadIdx.x / 16 % 2 * 16;
    const int swizzled = first ^ (first / 128 % (Own::kRowBytes / 16) * 16);
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const int offset = Own::step_offset(step), within = offset % Own::kRowBytes;
      const Words loaded = load_matrices(start + (swizzled ^ within) + (offset - within));
#pragma unroll
      for (int i = 0; i < 4; ++i) words[step][i] = loaded.word[i];
    }
  }
};

// A number for each pair of a consumer's row and a tile's token.
template <int kWidth>
struct PairNumbers {
  static constexpr int kSize = kWidth / 2;
  float at[kWidth / 8][4];

  JAXKNN_DEVICE float& operator[](int i) { return at[i / 4][i % 4]; }

  // The own rows stay in shared memory. ptxas 13.0 can overwrite a register operand that a loop
  // keeps, and gives wrong results.
  template <class T, int kDim>
  JAXKNN_DEVICE void start_dots(Shared own, Shared tile) {
    using Own = Panels<kDim, kConsumerTokens>;
    using Other = Panels<kDim, kWidth>;
    wgmma<false>(T{}, at, descriptor<Own>(own, 0), descriptor<Other>(tile, 0));
#pragma unroll
    for (int step = 1; step < kDim / 16; ++step) {
      wgmma<true>(T{}, at, descriptor<Own>(own, Own::step_offset(step)),
                  descriptor<Other>(tile, Other::step_offset(step)));
    }
  }
};

// Sums of one panel's rows, and those of their weights.
template <class T>
struct SumsAndTotals : PatchSums<T, MapShape::kRowElements> {
  float totals[4] = {};  // twice for each of the lane's rows
};

// PairNumbers, rounded to be a product's left operand.
template <class T, int kWidth>
struct PairWeights {
  uint32_t words[kWidth / 16][4];

  // These three are for a *step* of 16 columns.
  JAXKNN_DEVICE void take(PairNumbers<kWidth>& numbers, int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words[step][i] = pack(T{}, numbers[8 * step + 2 * i], numbers[8 * step + 2 * i + 1]);
  }
  JAXKNN_DEVICE void clear(int step) {
    words[step][0] = words[step][1] = words[step][2] = words[step][3] = 0;
  }
  // Adds this lane's part of its row h to sums[h]. A product of its own would take longer.
  JAXKNN_DEVICE void add_rows(float (&sums)[2], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[i % 2] += unpack(T{}, words[step][i], 0) + unpack(T{}, words[step][i], 1);
  }

  template <int kDim>
  JAXKNN_DEVICE void start_adding(PatchSums<T, kDim>& sums, Shared tile,
                                  Interval steps = {0, kWidth / 16}) const {
    using Other = Panels<kDim, kWidth>;
#pragma unroll
    for (int step = steps.begin; step < steps.end; ++step) {
      // One instruction takes up to two panels.
      const auto add = [&](auto& columns, int panel) {
        wgmma(T{}, columns, words[step],
              descriptor<Other>(tile, panel * Other::kPanelBytes + 16 * step * Other::kRowBytes));
      };
      constexpr int kFirst = smaller(kDim, 128) / 8, kRest = kDim / 8 - kFirst;
      add(reinterpret_cast<float (&)[kFirst][4]>(sums.sum), 0);
      if constexpr (kRest > 0) add(reinterpret_cast<float (&)[kRest][4]>(sums.sum[kFirst]), 2);
    }
  }

  // The totals are 8 more columns, from a second panel of `ones` that lies after the tile.
  JAXKNN_DEVICE void start_adding(SumsAndTotals<T>& sums, Shared tile, Shared ones) const {
    using Other = Panels<MapShape::kRowElements, kWidth>;
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      const int offset = 16 * step * Other::kRowBytes;
      wgmma(T{}, reinterpret_cast<float (&)[9][4]>(sums), words[step],
            descriptor<Other>(tile, offset, ones - tile - offset));
    }
  }
};

}  // namespace jaxknn::gpu
