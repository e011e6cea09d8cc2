// The steps between table_gemm's products. A warp takes one (query, head), and reads its row twice:
// for its sums, and for the results. There is no barrier.
#pragma once

#include "cuda/device/element.cuh"
#include "cuda/device/grid.h"
#include "cuda/table_gemm/matrix.h"

namespace jaxknn::gpu {

inline constexpr int kSoftmaxThreads = 256;

// The dot products are float32, and the others are stored like the features.
struct PairMatrices {
  Matrix scores, d_weights, weights, d_scores;
  int rows = 0;
};

template <class T>
class PairRow {
 public:
  static constexpr int kAtOnce = 4;  // slots of a lane
  struct alignas(16) Numbers {
    float at[kAtOnce];
  };

  int entry, query_row;
  Hooks<Math, float> hooks;

  JAXKNN_DEVICE static int number() {
    return blockIdx.x * (kSoftmaxThreads / kWarpSize) + threadIdx.x / kWarpSize;
  }

  JAXKNN_DEVICE PairRow(const Problem& p, const Chunk& chunk, const PairMatrices& pairs)
      : slots_(chunk.listing.block_slots()),
        length_(pairs.scores.array.token_bytes / sizeof(float)) {
    int problem = number();
    const Divisor& group = chunk.listing.group;
    const int member = group.divide(problem);
    const GemmProblem own(chunk, problem);
    entry = own.entry, indices_ = own.indices, keys_ = own.keys;
    query_row = (own.query * chunk.key_heads.value() + own.head) * group.value() + member;
    hooks = {p.mods, *p.scale.at<const float>(p.batch, entry)};
  }

  // Calls `body(first slot, whether each is filled)` for this lane's slots.
  template <class Body>
  JAXKNN_DEVICE void for_each(Body body) const {
#pragma unroll 4
    for (int first = threadIdx.x % kWarpSize * kAtOnce; first < length_;
         first += kWarpSize * kAtOnce) {
      bool filled[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        filled[i] = first + i < slots_ && in_range(indices_[first + i], keys_);
      body(first, filled);
    }
  }

  JAXKNN_DEVICE static Numbers load(const Matrix& from, int first) {
    return bit_cast<Numbers>(load_words(start(from) + first * sizeof(float)));
  }
  JAXKNN_DEVICE static void store(const Matrix& to, int first, const Numbers& x) {
    store_words(start(to) + first * sizeof(T),
                WordsOf<8>{{pack(T{}, x.at[0], x.at[1]), pack(T{}, x.at[2], x.at[3])}});
  }

 private:
  JAXKNN_DEVICE static char* start(const Matrix& matrix) {
    return advance(matrix.array.data, number(), matrix.array.token_bytes);
  }

  const int slots_, length_;
  const int* indices_;
  int keys_;
};

JAXKNN_DEVICE float sum_in_warp(float value) {
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

template <class T>
__global__ void __launch_bounds__(kSoftmaxThreads)
    weights_kernel(const __grid_constant__ Problem p, const __grid_constant__ Chunk chunk,
                   const __grid_constant__ PairMatrices pairs) {
  if (PairRow<T>::number() >= pairs.rows) return;
  const PairRow<T> row(p, chunk, pairs);
  RowSoftmax<Math, float> softmax = {kLowest<float>, 0};
  row.hooks.specialized([&](const auto& hooks) {
    const auto logits = [&](int first, const auto& filled) {
      auto x = row.load(pairs.scores, first);
#pragma unroll
      for (int i = 0; i < row.kAtOnce; ++i) x.at[i] = hooks.masked(filled[i], hooks.logit(x.at[i]));
      return x;
    };
    const auto raise_to = [&](float top) {
      softmax.row_sum *= hooks.weight(softmax.row_max, top), softmax.row_max = top;
    };
    row.for_each([&](int first, const auto& filled) {
      const auto x = logits(first, filled);
      raise_to(fmax(fmax(fmax(x.at[0], x.at[1]), fmax(x.at[2], x.at[3])), softmax.row_max));
#pragma unroll
      for (float logit : x.at) softmax.row_sum += hooks.weight(logit, softmax.row_max);
    });
    float top = softmax.row_max;
#pragma unroll
    for (int mask = 1; mask < kWarpSize; mask *= 2) top = fmax(top, shuffle_xor(top, mask));
    raise_to(top);
    softmax.row_sum = sum_in_warp(softmax.row_sum);
    const float normalizer = softmax.normalizer();
    row.for_each([&](int first, const auto& filled) {
      auto x = logits(first, filled);
#pragma unroll
      for (float& number : x.at) number = hooks.weight(number, top) * normalizer;
      row.store(pairs.weights, first, x);
    });
  });
  if (threadIdx.x % kWarpSize != 0) return;
  p.logsumexp.at<float>(row.entry)[row.query_row] = softmax.logsumexp();
  if (p.lse_lo) p.lse_lo.at<float>(row.entry)[row.query_row] = softmax.lse_lo();
}

// With the whole row at hand, delta is the mean of d_weights, and needs no correction.
template <class T>
__global__ void __launch_bounds__(kSoftmaxThreads)
    d_scores_kernel(const __grid_constant__ Problem p, const __grid_constant__ Chunk chunk,
                    const __grid_constant__ PairMatrices pairs) {
  if (PairRow<T>::number() >= pairs.rows) return;
  const PairRow<T> row(p, chunk, pairs);
  const auto given = [&](const Operand& array) {
    return array ? array.at<const float>(p.batch, row.entry)[row.query_row] : 0;
  };
  const TileTerms::Exact exact = {given(p.logsumexp), given(p.lse_lo)};
  float total = 0, delta = 0, d_scale = 0;
  row.hooks.specialized([&](const auto& hooks) {
    const auto weight = [&](float score) {
      return hooks.weight(hooks.logit(score), exact.logsumexp, exact.lse_lo);
    };
    row.for_each([&](int first, const auto& filled) {
      const auto scores = row.load(pairs.scores, first), d = row.load(pairs.d_weights, first);
#pragma unroll
      for (int i = 0; i < row.kAtOnce; ++i) {
        const float own = weight(scores.at[i]);
        if (filled[i]) total += own, delta += own * d.at[i];
      }
    });
    delta = sum_in_warp(delta) / sum_in_warp(total) - given(p.d_logsumexp);
    row.for_each([&](int first, const auto& filled) {
      auto x = row.load(pairs.scores, first), d = row.load(pairs.d_weights, first);
#pragma unroll
      for (int i = 0; i < row.kAtOnce; ++i) {
        const float score = x.at[i];
        x.at[i] = filled[i] ? weight(score) : 0;
        d.at[i] = filled[i] ? hooks.slope(score)(hooks.d_logit(x.at[i], d.at[i], delta)) : 0;
        d_scale += filled[i] ? d.at[i] * score : 0;
      }
      row.store(pairs.weights, first, x), row.store(pairs.d_scores, first, d);
    });
  });
  d_scale = sum_in_warp(d_scale);
  if (threadIdx.x % kWarpSize != 0) return;
  p.row_terms.at<TileTerms>(row.entry)[row.query_row] = {exact, {0, delta}};
  if (p.d_scale) p.d_scale.at<float>(row.entry)[row.query_row] = d_scale;
}

}  // namespace jaxknn::gpu
