// The forward pass: see kernel.cuh and task.cuh.
#pragma once

#include "cuda/window_sm90/task.cuh"

namespace jaxknn::gpu {

template <class Shape>
class TileForward : public Shape {
  using T = typename Shape::Element;

 public:
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kOwnArrays = 1;
  static constexpr bool kDotsUseSecond = false, kSumsUseFirst = false, kSumsUseSecond = true;

  JAXKNN_DEVICE TileForward(const Task& task, float scale, Shared own, const RowTerms<float>*)
      : queries_(own),
        scale_(scale),
        softmaxes_(Shape::kIsBare ? magnitude_of(scale)
                                  : Logits<TileForward>::magnitude(task.p, scale)),
        flips_(warp_ballot(scale <= 0)) {}

  JAXKNN_DEVICE void start_dots(Shared keys, Shared) {
    x_.template start_dots<T, Shape::kDim>(queries_, keys);
  }

  template <class Logits>
  JAXKNN_DEVICE void weigh(const Mask& mask, const StagedTerms<2>&, Logits& logits) {
    pin(x_.at);
    if constexpr (Shape::kIsBare) {
      seldom(flips_, [&] {
#pragma unroll
        for (int i = 0; i < x_.kSize; ++i) x_[i] *= sign_of(scale_);
      });
      if (mask.hides) mask.hide(x_);
    } else {
      logits.for_each(x_, mask, false, [&](int i, bool seen, float number, float, Path) {
        return x_[i] = BareHooks::masked(seen, number);
      });
    }
    softmaxes_.follow(x_, output_);
    mask.for_each_step(
        [&](int step) {
          if (step < kEarlySteps) take(step);
        },
        weights_);
  }

  JAXKNN_DEVICE void start_sums(const StagedTile& tile) {
    weights_.start_adding(output_, tile.second, {0, kEarlySteps});
    if constexpr (kEarlySteps < kSteps) {
#pragma unroll
      for (int step = kEarlySteps; step < kSteps; ++step) take(step), pin(weights_.words[step]);
      begin_products();
      weights_.start_adding(output_, tile.second, {kEarlySteps, kSteps});
    }
  }
  JAXKNN_DEVICE void pin_sums() { pin(output_.sum), pin(weights_.words); }

  JAXKNN_DEVICE void store(const Task& task) {
    softmaxes_.normalize(output_);
    task.store(output_, task.p.output, task.p.value_dim);
    softmaxes_.for_own_row(task.token, [&](int query, const auto& softmax) {
      task.number(task.p.logsumexp, query) = softmax.logsumexp();
      if (task.p.lse_lo) task.number(task.p.lse_lo, query) = softmax.lse_lo();
    });
  }

 private:
  // With wide rows, it pays to weigh a tile's second half while the first is added up.
  static constexpr int kSteps = Shape::kWidth / 16,
                       kEarlySteps = Shape::kDim == 128 ? kSteps / 2 : kSteps;

  JAXKNN_DEVICE void take(int step) {
#pragma unroll
    for (int i = 8 * step; i < 8 * step + 8; ++i) softmaxes_.weigh(x_, i);
    weights_.take(x_, step);
  }

  const Shared queries_;
  const float scale_;
  RowSoftmaxes softmaxes_;
  const uint32_t flips_;
  PairNumbers<Shape::kWidth> x_;
  PairWeights<T, Shape::kWidth> weights_;
  PatchSums<T, Shape::kDim> output_;
};

}  // namespace jaxknn::gpu
