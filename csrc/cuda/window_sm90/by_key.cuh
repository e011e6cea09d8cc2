// The backward pass by key: see kernel.cuh and task.cuh.
#pragma once

#include "cuda/window_sm90/task.cuh"

namespace jaxknn::gpu {

// Wide rows leave registers for the sums of only one gradient.
enum class Gradients { kBoth, kKeys, kValues };

template <class Shape, Gradients kGradients = Gradients::kBoth>
class TileBackwardByKey : public Shape {
  using T = typename Shape::Element;
  static constexpr bool kKeys = kGradients != Gradients::kValues,
                        kValues = kGradients != Gradients::kKeys;

 public:
  static constexpr Side kSide = Side::kKeys;
  static constexpr int kOwnArrays = kKeys ? 2 : 1;
  // The queries' terms come and go with the second array.
  static constexpr bool kDotsUseSecond = true, kSumsUseFirst = kKeys, kSumsUseSecond = true;

  JAXKNN_DEVICE TileBackwardByKey(const Task&, float scale, Shared own, const RowTerms<float>*)
      : keys_(own), values_(own + Panels<Shape::kDim, kConsumerTokens>::kBytes), scale_(scale) {}

  JAXKNN_DEVICE void start_dots(Shared queries, Shared d_outputs) {
    weight_.template start_dots<T, Shape::kDim>(keys_, queries);
    if constexpr (kKeys) d_logit_.template start_dots<T, Shape::kDim>(values_, d_outputs);
  }

  // Before `weigh`.
  JAXKNN_DEVICE void look_at(const StagedTerms<Shape::kWidth>& terms) {
    float largest = 0;
#pragma unroll
    for (int run = 0; run < Shape::kWidth; run += kWarpSize) {
      const int column = smaller(run, Shape::kWidth - kWarpSize) + threadIdx.x % kWarpSize;
      largest = fmax(largest, fabs(terms.exact[column].logsumexp));
    }
    huge_ = warp_ballot(is_huge(largest));
  }

  template <class Logits>
  JAXKNN_DEVICE void weigh(const Mask& mask, const StagedTerms<Shape::kWidth>& terms,
                           Logits& logits) {
    pin(weight_.at);
    if constexpr (kKeys) pin(d_logit_.at);
    if constexpr (Shape::kIsBare) {
      weigh_bare(mask, terms);
    } else {
      TwoTerms two;
      const auto weigh_pair = [&](int i, bool seen, float number, float slope, Path path) {
        if (i % 4 == 0) two = usual_terms(terms, i);
        const auto& usual = two.at[i % 2];
        const float weight = logits.weight(number, path, terms.exact[column_of(i)], usual.folded);
        weight_[i] = seen || path == Path::kBias ? weight : 0;  // a NaN is only a leak
        d_logit_[i] = slope * BareHooks::d_logit(weight_[i], d_logit_[i], usual.delta);
        if (i % 8 == 7) take(i / 8);
        return 0.0f;
      };
      logits.for_each(weight_, mask, huge_, weigh_pair);
    }
  }

  JAXKNN_DEVICE void start_sums(const StagedTile& tile) {
    if constexpr (kKeys) d_logits_.start_adding(d_key_, tile.first);
    if constexpr (kValues) weights_.start_adding(d_value_, tile.second);
  }
  JAXKNN_DEVICE void pin_sums() {
    if constexpr (kKeys) pin(d_key_.sum), pin(d_logits_.words);
    if constexpr (kValues) pin(d_value_.sum), pin(weights_.words);
  }

  JAXKNN_DEVICE void store(const Task& task) {
    d_key_.scale(0, scale_), d_key_.scale(1, scale_);
    if constexpr (kKeys) task.store(d_key_, task.p.d_key, task.p.dim);
    if constexpr (kValues) task.store(d_value_, task.p.d_value, task.p.value_dim);
  }

 private:
  JAXKNN_DEVICE static int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  struct alignas(16) TwoTerms {
    TileTerms::Usual at[2];
  };
  // Those of the four pairs from i on, in one load.
  JAXKNN_DEVICE static TwoTerms usual_terms(const StagedTerms<Shape::kWidth>& terms, int i) {
    return reinterpret_cast<const TwoTerms*>(terms.usual)[i + threadIdx.x % 4];
  }

  JAXKNN_DEVICE void weigh_bare(const Mask& mask, const StagedTerms<Shape::kWidth>& terms) {
    float factor = scale_ * kLog2E;
    seldom(huge_, [&] {
#pragma unroll
      for (int i = 0; i < weight_.kSize; ++i) {
        const auto exact = terms.exact[column_of(i)];
        weight_[i] = exponent(scale_, weight_[i], exact.logsumexp, exact.lse_lo);
      }
      factor = 1;
    });
    const auto weigh_step = [&](int step, bool hides) {
#pragma unroll
      for (int n = 2 * step; n < 2 * step + 2; ++n) {
        const TwoTerms two = usual_terms(terms, 4 * n);
#pragma unroll
        for (int i = 4 * n; i < 4 * n + 4; ++i) {
          const float weight = BareHooks::folded_weight(weight_[i], factor, two.at[i % 2].folded);
          weight_[i] = !hides || mask.sees(i) ? weight : 0;
          if constexpr (kKeys)
            d_logit_[i] = BareHooks::d_logit(weight_[i], d_logit_[i], two.at[i % 2].delta);
        }
      }
      take(step);
    };
    mask.for_each_masked_step(weigh_step, weights_, d_logits_);
  }

  JAXKNN_DEVICE void take(int step) {
    if constexpr (kValues) weights_.take(weight_, step);
    if constexpr (kKeys) d_logits_.take(d_logit_, step);
  }

  const Shared keys_, values_;
  const float scale_;
  uint32_t huge_;  // votes that a query of the tile has a huge log-sum-exp
  PairNumbers<Shape::kWidth> weight_, d_logit_;
  PairWeights<T, Shape::kWidth> weights_, d_logits_;
  PatchSums<T, Shape::kDim> d_key_, d_value_;
};

}  // namespace jaxknn::gpu
