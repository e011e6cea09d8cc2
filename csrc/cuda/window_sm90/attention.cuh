// What a consumer does with a tile: in the forward pass, and in the backward pass by query and by
// key.
//
// `start_dots` and `start_sums` start the products before and after `weigh`. A consumer waits for
// each: the other consumers fill the gaps better than overlapping its own steps did.
#pragma once

#include "cuda/device/column.cuh"
#include "cuda/mma/softmax.cuh"
#include "cuda/window_sm90/masks.cuh"

namespace jaxknn::gpu {

// Where this lane's two rows lie in global memory.
struct Task {
  const Problem& p;
  int entry, head;
  int token[2];

  template <class T>
  JAXKNN_DEVICE HeadRows<T> rows(const Operand& result, int dim) const {
    return {result.at<T>(entry), head, result.token_bytes, dim};
  }
  template <class T, int kDim>
  JAXKNN_DEVICE void store(const PatchSums<T, kDim>& sums, const Operand& result, int dim) const {
    sums.store(rows<T>(result, dim), token, p.leak_flag);
  }
  template <class Number = float>
  JAXKNN_DEVICE Number& number(const Operand& result, int query) const {
    return Column(result.at<Number>(entry), head, result.token_bytes)[query];
  }
};

template <class T, int kDimension, int kTileTokens, int kConsumerCount>
struct TileShape {
  using Element = T;
  static constexpr int kDim = kDimension, kWidth = kTileTokens, kConsumers = kConsumerCount;

  JAXKNN_DEVICE static void send_own_terms(const Problem&, const WorkTileParams&, int, Shared) {}
};

template <class Shape>
class TileForward : public Shape {
  using T = typename Shape::Element;

 public:
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kOwnArrays = 1;
  static constexpr bool kDotsUseSecond = false, kSumsUseFirst = false, kSumsUseSecond = true;

  JAXKNN_DEVICE TileForward(const Task&, float scale, Shared own, const RowTerms<float>*)
      : queries_(own),
        scale_(scale),
        // The shuffle keeps the assembler from deriving it afresh for every pair.
        softmaxes_(shuffle_xor(magnitude() * kLog2E, 1)),
        flips_(warp_ballot(scale <= 0)) {}

  JAXKNN_DEVICE void start_dots(Shared keys, Shared) {
    x_.template start_dots<T, Shape::kDim>(queries_, keys);
  }

  JAXKNN_DEVICE void weigh(const Mask& mask, const StagedTerms<2>&) {
    pin(x_.at);
    // The scale's sign goes into the scores, so that the largest has the largest logit.
    seldom(flips_, [&] {
#pragma unroll
      for (int i = 0; i < x_.kSize; ++i) x_[i] *= scale_ == 0 ? 0 : -1;
    });
    if (mask.hides) mask.hide(x_, kMinusInfinity<float>);
    softmaxes_.follow(x_, output_);
    // In a wide tile of a small window, a warp meets only some of the lines.
    constexpr bool kSkips = Shape::kWidth == 112;
    const uint32_t met = kSkips ? warp_or(mask.bits[0] | mask.bits[1]) : ~0u;
#pragma unroll
    for (int step = 0; step < Shape::kWidth / 16; ++step) {
      uint32_t (&words)[4] = weights_.words[step];
      words[0] = words[1] = words[2] = words[3] = 0;
      if (!(met >> 4 * step & 15)) continue;
#pragma unroll
      for (int i = 8 * step; i < 8 * step + 8; ++i) softmaxes_.weigh(x_, i);
      weights_.take(x_, step);
    }
  }

  JAXKNN_DEVICE void start_sums(Shared, Shared values) { weights_.start_adding(output_, values); }
  JAXKNN_DEVICE void pin_sums() { pin(output_.sum), pin(weights_.words); }

  JAXKNN_DEVICE void store(const Task& task) {
    softmaxes_.normalize(output_);
    task.store(output_, task.p.output, task.p.value_dim);
    softmaxes_.for_own_row(task.token, [&](int query, auto softmax) {
      softmax.row_max = product(magnitude(), softmax.row_max);
      task.number(task.p.logsumexp, query) = softmax.logsumexp();
      if (task.p.lse_lo) task.number(task.p.lse_lo, query) = softmax.lse_lo();
    });
  }

 private:
  JAXKNN_DEVICE float magnitude() const { return scale_ == 0 ? 1 : fabs(scale_); }

  const Shared queries_;
  const float scale_;
  RowSoftmaxes softmaxes_;  // of the scores
  const uint32_t flips_;
  PairNumbers<Shape::kWidth> x_;
  PairWeights<T, Shape::kWidth> weights_;
  PatchSums<T, Shape::kDim> output_;
};

// In the backward pass a weight is 2^(score * factor - folded), where `folded` is the log-sum-exp
// in base 2. A huge one would not cancel, so there it is 0, and each score becomes its exponent
// first.
JAXKNN_DEVICE bool is_huge(float logsumexp) { return fabs(logsumexp) > kHugeLogit; }

JAXKNN_DEVICE float folded(float logsumexp) {
  return is_huge(logsumexp) ? 0 : product(logsumexp, kLog2E);
}

JAXKNN_DEVICE float exponent(float scale, float score, float logsumexp, float lse_lo) {
  const float logit = BareHooks{{}, scale}.logit(score);
  return (is_huge(logsumexp) ? logit - logsumexp - lse_lo : logit) * kLog2E;
}

template <class Shape>
class TileBackwardByQuery : public Shape {
  using T = typename Shape::Element;
  using Own = Panels<Shape::kDim, kConsumerTokens>;

 public:
  static constexpr Side kSide = Side::kQueries;
  // Wide rows leave no room for the output in shared memory.
  static constexpr int kOwnArrays = Shape::kDim <= 128 ? 3 : 2;
  static constexpr bool kDotsUseSecond = true, kSumsUseFirst = true, kSumsUseSecond = false;
  // If not, a forward pass with the keys as values has left P K in d_query.
  static constexpr bool kSumsMeanKey = Shape::kDim <= kSm90MaxDimForTwoSums;
  // A third consumer would wait too long for the tensor cores.
  static constexpr bool kSumsRowsByMma = Shape::kConsumers == 2;

  // In place of delta comes the log-sum-exp's cotangent.
  JAXKNN_DEVICE static void send_own_terms(const Problem& p, const WorkTileParams& params,
                                           int query, Shared to) {
    const auto send = [&](Shared into, const Operand& from) {
      const Column numbers(from.at<float>(p.batch, params.entry), params.head, from.token_bytes);
      copy_async<sizeof(float)>(into, &numbers[query]);
    };
    send(to, p.logsumexp);
    if (p.d_logsumexp) return send(to + sizeof(float), p.d_logsumexp);
    shared_at<float>(to + sizeof(float)) = 0;
  }

  JAXKNN_DEVICE TileBackwardByQuery(const Task& task, float scale, Shared own,
                                    const RowTerms<float>* given)
      : task_(task),
        queries_(own),
        d_outputs_(own + Own::kBytes),
        scale_(scale),
        wants_scale_(static_cast<bool>(task.p.d_scale)) {
    float dots[2] = {};
    dot_outputs(task, dots);
#pragma unroll
    for (int h = 0; h < 2; ++h)
      terms_[h] = RowTerms<float>::of(given[8 * h].logsumexp, dots[h], given[8 * h].delta);
  }

  JAXKNN_DEVICE void start_dots(Shared keys, Shared values) {
    score_.template start_dots<T, Shape::kDim>(queries_, keys),
        d_logit_.template start_dots<T, Shape::kDim>(d_outputs_, values);
  }

  JAXKNN_DEVICE void weigh(const Mask& mask, const StagedTerms<2>&) {
    pin(score_.at), pin(d_logit_.at);
    const float shift[2] = {folded(terms_[0].logsumexp), folded(terms_[1].logsumexp)};
    seldom(wants_scale_, [&] {
      const float low[2] = {lse_lo(0), lse_lo(1)};
#pragma unroll
      for (int i = 0; i < score_.kSize; ++i) {
        const int h = Tile::row(i);
        const float weight =
            BareHooks::weight(BareHooks{{}, scale_}.logit(score_[i]), terms_[h].logsumexp, low[h]);
        if (mask.sees(i))
          row_sums_[h].add(weight, BareHooks::d_logit(weight, d_logit_[i], terms_[h].delta),
                           score_[i]);
      }
    });
    float factor = scale_ * kLog2E;
    seldom(warp_ballot(is_huge(terms_[0].logsumexp) || is_huge(terms_[1].logsumexp)), [&] {
      const float low[2] = {lse_lo(0), lse_lo(1)};
#pragma unroll
      for (int i = 0; i < score_.kSize; ++i)
        score_[i] = exponent(scale_, score_[i], terms_[Tile::row(i)].logsumexp, low[Tile::row(i)]);
      factor = 1;
    });
#pragma unroll
    for (int i = 0; i < score_.kSize; ++i) {
      score_[i] = BareHooks::folded_weight(score_[i], factor, shift[Tile::row(i)]);
      d_logit_[i] = BareHooks::d_logit(score_[i], d_logit_[i], terms_[Tile::row(i)].delta);
    }
    if (mask.hides) {
      mask.hide(d_logit_, 0);
      if constexpr (kSumsMeanKey) mask.hide(score_, 0);
    }
    if constexpr (kSumsMeanKey) weights_.take(score_);
    d_logits_.take(d_logit_);
    d_logits_.template add_rows<kSumsRowsByMma>(rounded_sums_);
  }

  JAXKNN_DEVICE void start_sums(Shared keys, Shared) {
    d_logits_.start_adding(d_query_, keys);
    if constexpr (kSumsMeanKey) weights_.start_adding(mean_key_, keys);
  }
  JAXKNN_DEVICE void pin_sums() {
    pin(d_query_.sum), pin(d_logits_.words);
    if constexpr (kSumsMeanKey) pin(mean_key_.sum), pin(weights_.words);
  }

  JAXKNN_DEVICE void store(const Task& task) {
    const Problem& p = task.p;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float own = rounded_sums_[2 * h], rounded = kSumsRowsByMma ? own : sum_in_quad(own);
      const float logsumexp = terms_[h].logsumexp;
      LogitSums<float> sums = {rounded};
      if (p.d_scale) sums = sum_in_quad(row_sums_[h]);
      if (task.token[h] < 0) continue;
      float rest = 0;
      complete_excess(p, task.entry, task.token[h], task.head, logsumexp, rest);
      correct(h, rounded + rest);
      sums.excess += rest;
      if (threadIdx.x % 4 != 0) continue;
      task.number<TileTerms>(p.row_terms, task.token[h]) = {logsumexp, lse_lo(h), folded(logsumexp),
                                                            terms_[h].delta + sums.excess};
      save_sums<float>(p, task.entry, task.token[h], task.head, sums);
    }
    d_query_.scale(0, scale_), d_query_.scale(1, scale_);
    task.store(d_query_, p.d_query, p.dim);
  }

 private:
  // d_output . output, for each of the lane's rows.
  JAXKNN_DEVICE void dot_outputs(const Task& task, float (&dots)[2]) const {
    if constexpr (kOwnArrays == 2) {
      const auto load = [&](const Operand& array) {
        return LoadedRows<T, Shape::kDim>(
            {array.at<T>(task.p.batch, task.entry), task.head, array.token_bytes, task.p.value_dim},
            task.token);
      };
      const auto d_outputs = load(task.p.d_output), outputs = load(task.p.output);
      dots[0] = d_outputs.dot(outputs, 0), dots[1] = d_outputs.dot(outputs, 1);
    } else {
      const ConsumerRows<Shape::kDim> d_outputs(d_outputs_), outputs(d_outputs_ + Own::kBytes);
#pragma unroll
      for (int i = 0; i < Shape::kDim / 2; ++i) {
        const int step = i / 8, word = i / 2 % 4;
        dots[word % 2] += unpack(T{}, d_outputs.words[step][word], i % 2) *
                          unpack(T{}, outputs.words[step][word], i % 2);
      }
      dots[0] = sum_in_quad(dots[0]), dots[1] = sum_in_quad(dots[1]);
    }
  }

  JAXKNN_DEVICE float lse_lo(int h) const {
    if (!has_lse_lo(terms_[h].logsumexp) || task_.token[h] < 0) return 0;
    const Operand& lows = task_.p.lse_lo;
    return Column(lows.at<float>(task_.p.batch, task_.entry), task_.head,
                  lows.token_bytes)[task_.token[h]];
  }

  // Takes the excess times P K from this lane's row h.
  JAXKNN_DEVICE void correct(int h, float excess) {
    if constexpr (kSumsMeanKey) return d_query_.take_away(h, excess, mean_key_);
    const Problem& p = task_.p;
    const float own = task_.number(p.own_logsumexp, task_.token[h]);
    const float share = fmin(Math::exp(own - terms_[h].logsumexp), 1.0f);
    d_query_.take_away(h, share * excess, task_.rows<T>(p.d_query, p.dim), task_.token[h]);
  }

  const Task& task_;
  const Shared queries_, d_outputs_;
  const float scale_;
  const uint32_t wants_scale_;
  RowTerms<float> terms_[2];
  LogitSums<float> row_sums_[2];  // only for d_scale
  float rounded_sums_[4] = {};
  PairNumbers<Shape::kWidth> score_, d_logit_;
  PairWeights<T, Shape::kWidth> weights_, d_logits_;
  PatchSums<T, Shape::kDim> d_query_, mean_key_;
};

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

  JAXKNN_DEVICE void weigh(const Mask& mask, const StagedTerms<Shape::kWidth>& terms) {
    pin(weight_.at);
    if constexpr (kKeys) pin(d_logit_.at);
    float largest = 0, factor = scale_ * kLog2E;
#pragma unroll
    for (int run = 0; run < Shape::kWidth; run += kWarpSize) {
      const int column = smaller(run, Shape::kWidth - kWarpSize) + threadIdx.x % kWarpSize;
      largest = fmax(largest, fabs(terms.exact[column].logsumexp));
    }
    seldom(warp_ballot(is_huge(largest)), [&] {
#pragma unroll
      for (int i = 0; i < weight_.kSize; ++i) {
        const auto exact = terms.exact[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
        weight_[i] = exponent(scale_, weight_[i], exact.logsumexp, exact.lse_lo);
      }
      factor = 1;
    });
    mask.hides ? weigh<true>(mask, terms, factor) : weigh<false>(mask, terms, factor);
    if constexpr (kValues) weights_.take(weight_);
    if constexpr (kKeys) d_logits_.take(d_logit_);
  }

  JAXKNN_DEVICE void start_sums(Shared queries, Shared d_outputs) {
    if constexpr (kKeys) d_logits_.start_adding(d_key_, queries);
    if constexpr (kValues) weights_.start_adding(d_value_, d_outputs);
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
  template <bool kMasks>
  JAXKNN_DEVICE void weigh(const Mask& mask, const StagedTerms<Shape::kWidth>& terms,
                           float factor) {
    struct alignas(16) Two {
      typename StagedTerms<Shape::kWidth>::Usual at[2];
    };
#pragma unroll
    for (int n = 0; n < Shape::kWidth / 8; ++n) {
      const Two two = reinterpret_cast<const Two*>(terms.usual)[4 * n + threadIdx.x % 4];
#pragma unroll
      for (int i = 4 * n; i < 4 * n + 4; ++i) {
        const float weight = BareHooks::folded_weight(weight_[i], factor, two.at[i % 2].folded);
        weight_[i] = !kMasks || mask.sees(i) ? weight : 0;
        if constexpr (kKeys)
          d_logit_[i] = BareHooks::d_logit(weight_[i], d_logit_[i], two.at[i % 2].delta);
      }
    }
  }

  const Shared keys_, values_;
  const float scale_;
  PairNumbers<Shape::kWidth> weight_, d_logit_;
  PairWeights<T, Shape::kWidth> weights_, d_logits_;
  PatchSums<T, Shape::kDim> d_key_, d_value_;
};

}  // namespace jaxknn::gpu
