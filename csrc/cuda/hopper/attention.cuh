// What a team does with a tile: in the forward pass, and in the backward pass by query and by key.
//
// `start_dots` and `start_sums` start the products before and after `weigh`. A team waits for each:
// the other teams fill the gaps better than overlapping its own steps did.
#pragma once

#include "cuda/hopper/masks.cuh"

namespace jaxknn::gpu {

// Where this lane's two rows of the results go.
struct Task {
  const Problem& p;
  int entry, head;
  int token[2];

  template <class T>
  __device__ __forceinline__ HeadRows<T> rows(const Operand& result, int dim) const {
    return {result.at<T>(entry), head, result.token_bytes, dim};
  }
  template <class Number = float>
  __device__ __forceinline__ Number& number(const Operand& result, int query) const {
    char* const first = reinterpret_cast<char*>(result.at<Number>(entry) + head);
    return *reinterpret_cast<Number*>(advance(first, query, result.token_bytes));
  }
};

template <class T, int kDimension, int kTileTokens, int kTeamCount>
struct TileShape {
  using Element = T;
  static constexpr int kDim = kDimension, kWidth = kTileTokens, kTeams = kTeamCount;

  __device__ __forceinline__ static void send_own_terms(const Problem&, const Brief&, int, Shared) {
  }
};

template <class Shape>
class TileForward : public Shape {
  using T = typename Shape::Element;

 public:
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kOwnArrays = 1;
  static constexpr bool kDotsUseSecond = false, kSumsUseFirst = false, kSumsUseSecond = true;

  __device__ __forceinline__ TileForward(const Problem&, float scale, Shared own,
                                         const RowTerms<float>*)
      : queries_(own),
        scale_(scale),
        // The shuffle keeps the assembler from deriving it afresh for every pair.
        factor_(shuffle_xor(magnitude() * kLog2E, 1)),
        flips_(warp_ballot(scale <= 0)) {}

  __device__ __forceinline__ void start_dots(Shared keys, Shared) {
    x_.template start_dots<T, Shape::kDim>(queries_, keys);
  }

  __device__ __forceinline__ void weigh(const Mask& mask, const RowTerms<float>*) {
    pin(x_.at);
    // The scale's sign goes into the scores, so that the largest has the largest logit.
    seldom(flips_, [&] {
#pragma unroll
      for (int i = 0; i < x_.kSize; ++i) x_[i] *= scale_ == 0 ? 0 : -1;
    });
    if (mask.hides) mask.hide(x_, kMinusInfinity<float>);
    float top[2] = {x_[0], x_[2]};
#pragma unroll
    for (int i = 0; i < x_.kSize; ++i) top[Tile::row(i)] = fmax(top[Tile::row(i)], x_[i]);
    // Logits may pass the peak by a little before it moves, so that rescaling is rare.
    const float rise = fmax(top[0] - peak_[0], top[1] - peak_[1]) * fmax(factor_, 1e-30f);
    if (warp_any(!(rise < slack_))) move_peaks(top);
    // In a wide tile of a small window, a warp meets only some of the lines.
    constexpr bool kSkips = Shape::kWidth == 112;
    const uint32_t met = kSkips ? warp_or(mask.bits[0] | mask.bits[1]) : ~0u;
#pragma unroll
    for (int step = 0; step < Shape::kWidth / 16; ++step) {
      uint32_t (&words)[4] = weights_.words[step];
      words[0] = words[1] = words[2] = words[3] = 0;
      if (!(met >> 4 * step & 15)) continue;
#pragma unroll
      for (int i = 8 * step; i < 8 * step + 8; ++i) {
        x_[i] = power_of_two(fma(x_[i], factor_, offset_[Tile::row(i)]));
        total_[Tile::row(i)] += x_[i];
      }
      weights_.take(x_, step);
    }
  }

  __device__ __forceinline__ void start_sums(Shared, Shared values) {
    weights_.start_adding(output_, values);
  }
  __device__ __forceinline__ void pin_sums() { pin(output_.sum), pin(weights_.words); }

  __device__ __forceinline__ void store(const Task& task) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      total_[h] = sum_in_quad(total_[h]);
      output_.scale(h, total_[h] == 0 ? 0 : reciprocal(total_[h]));
    }
    output_.store(task.rows<T>(task.p.output, task.p.value_dim), task.token);
    // The first two lanes of a quad take a row each.
    const bool second = threadIdx.x % 4 == 1;
    const int query = second ? task.token[1] : task.token[0];
    if (threadIdx.x % 4 >= 2 || query < 0) return;
    task.number(task.p.logsumexp, query) = product(magnitude(), second ? peak_[1] : peak_[0]) +
                                           logarithm(second ? total_[1] : total_[0]);
  }

 private:
  __device__ __forceinline__ float magnitude() const { return scale_ == 0 ? 1 : fabs(scale_); }

  __device__ __forceinline__ void move_peaks(float (&top)[2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      top[h] = fmax(top[h], shuffle_xor(top[h], 1));
      top[h] = fmax(top[h], shuffle_xor(top[h], 2));
      const float peak = fmax(top[h], peak_[h]);
      const float decay = power_of_two((peak_[h] - peak) * factor_);
      total_[h] *= decay, output_.scale(h, decay), peak_[h] = peak;
      offset_[h] = peak == kLowest<float> ? 0 : -peak * factor_;
    }
    // The rounding error of a huge offset would show in the weights. Every later tile comes here
    // too.
    seldom(warp_ballot(fmax(fabs(offset_[0]), fabs(offset_[1])) > kHugeLogit), [&] {
#pragma unroll
      for (int i = 0; i < x_.kSize; ++i) x_[i] -= peak_[Tile::row(i)];
      offset_[0] = offset_[1] = 0, slack_ = kMinusInfinity<float>;
    });
  }

  const Shared queries_;
  const float scale_, factor_;
  const uint32_t flips_;
  float slack_ = 7;
  float peak_[2] = {kLowest<float>, kLowest<float>};  // of the scores
  float offset_[2] = {}, total_[2] = {};
  PairNumbers<Shape::kWidth> x_;
  PairWeights<T, Shape::kWidth> weights_;
  PatchSums<T, Shape::kDim> output_;
};

// The backward pass keeps a log-sum-exp in base 2, and a weight is 2^(score * factor - that). This
// gives the factor. It rounds huge logits as their log-sum-exp was, so a lone key's weight is 1.
template <int kWidth>
__device__ __forceinline__ float factor_for(PairNumbers<kWidth>& scores, float scale,
                                            float largest) {
  float factor = scale * kLog2E;
  seldom(warp_ballot(largest > kHugeLogit), [&] {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] = product(product(scale, scores[i]), kLog2E);
    factor = 1;
  });
  return factor;
}

template <class Shape>
class TileBackwardByQuery : public Shape {
  using T = typename Shape::Element;
  using Own = Panels<Shape::kDim, kTeamTokens>;

 public:
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kOwnArrays = 3;
  static constexpr bool kDotsUseSecond = true, kSumsUseFirst = true, kSumsUseSecond = false;

  // In place of delta comes the log-sum-exp's cotangent.
  __device__ __forceinline__ static void send_own_terms(const Problem& p, const Brief& brief,
                                                        int query, Shared to) {
    const auto send = [&](Shared into, const Operand& from) {
      char* const first =
          reinterpret_cast<char*>(from.at<float>(p.batch, brief.entry) + brief.head);
      copy_async<sizeof(float)>(into, advance(first, query, from.token_bytes));
    };
    send(to, p.logsumexp);
    if (p.d_logsumexp) return send(to + sizeof(float), p.d_logsumexp);
    shared_at<float>(to + sizeof(float)) = 0;
  }

  __device__ __forceinline__ TileBackwardByQuery(const Problem& p, float scale, Shared own,
                                                 const RowTerms<float>* given)
      : queries_(own),
        d_outputs_(own + Own::kBytes),
        scale_(scale),
        wants_scale_(static_cast<bool>(p.d_scale)) {
    const TeamRows<Shape::kDim> d_outputs(own + Own::kBytes), outputs(own + 2 * Own::kBytes);
    float dots[2] = {};
#pragma unroll
    for (int i = 0; i < Shape::kDim / 2; ++i) {
      const int step = i / 8, word = i / 2 % 4;
      dots[word % 2] += unpack(T{}, d_outputs.words[step][word], i % 2) *
                        unpack(T{}, outputs.words[step][word], i % 2);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      terms_[h] = {product(given[8 * h].logsumexp, kLog2E),
                   sum_in_quad(dots[h]) - given[8 * h].delta};
      if (threadIdx.x % 4 == 0) d_scale_[h].excess = -given[8 * h].delta;
    }
  }

  __device__ __forceinline__ void start_dots(Shared keys, Shared values) {
    score_.template start_dots<T, Shape::kDim>(queries_, keys),
        d_logit_.template start_dots<T, Shape::kDim>(d_outputs_, values);
  }

  __device__ __forceinline__ void weigh(const Mask& mask, const RowTerms<float>*) {
    pin(score_.at), pin(d_logit_.at);
    const float largest = fmax(fabs(terms_[0].logsumexp), fabs(terms_[1].logsumexp));
    seldom(wants_scale_, [&] {
#pragma unroll
      for (int i = 0; i < score_.kSize; ++i) {
        const RowTerms<float>& terms = terms_[Tile::row(i)];
        const float weight =
            power_of_two(product(product(scale_, score_[i]), kLog2E) - terms.logsumexp);
        if (mask.sees(i))
          d_scale_[Tile::row(i)].add(weight, weight * (d_logit_[i] - terms.delta), score_[i]);
      }
    });
    const float factor = factor_for(score_, scale_, largest);
#pragma unroll
    for (int i = 0; i < score_.kSize; ++i) {
      const RowTerms<float>& terms = terms_[Tile::row(i)];
      d_logit_[i] =
          power_of_two(fma(score_[i], factor, -terms.logsumexp)) * (d_logit_[i] - terms.delta);
    }
    if (mask.hides) mask.hide(d_logit_, 0);
    d_logits_.take(d_logit_);
  }

  __device__ __forceinline__ void start_sums(Shared keys, Shared) {
    d_logits_.start_adding(d_query_, keys);
  }
  __device__ __forceinline__ void pin_sums() { pin(d_query_.sum), pin(d_logits_.words); }

  __device__ __forceinline__ void store(const Task& task) {
    const Problem& p = task.p;
    d_query_.scale(0, scale_), d_query_.scale(1, scale_);
    d_query_.store(task.rows<T>(p.d_query, p.dim), task.token);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (p.d_scale) d_scale_[h] = sum_in_quad(d_scale_[h]);
      if (threadIdx.x % 4 != 0 || task.token[h] < 0) continue;
      task.number<RowTerms<float>>(p.row_terms, task.token[h]) = terms_[h];
      if (p.d_scale) task.number(p.d_scale, task.token[h]) = d_scale_[h].total();
    }
  }

 private:
  const Shared queries_, d_outputs_;
  const float scale_;
  const uint32_t wants_scale_;
  RowTerms<float> terms_[2];
  ScaleShare<float> d_scale_[2];
  PairNumbers<Shape::kWidth> score_, d_logit_;
  PairWeights<T, Shape::kWidth> d_logits_;
  PatchSums<T, Shape::kDim> d_query_;
};

template <class Shape>
class TileBackwardByKey : public Shape {
  using T = typename Shape::Element;

 public:
  static constexpr Side kSide = Side::kKeys;
  static constexpr int kOwnArrays = 2;
  static constexpr bool kDotsUseSecond = true, kSumsUseFirst = true, kSumsUseSecond = true;

  __device__ __forceinline__ TileBackwardByKey(const Problem&, float scale, Shared own,
                                               const RowTerms<float>*)
      : keys_(own), values_(own + Panels<Shape::kDim, kTeamTokens>::kBytes), scale_(scale) {}

  __device__ __forceinline__ void start_dots(Shared queries, Shared d_outputs) {
    weight_.template start_dots<T, Shape::kDim>(keys_, queries),
        d_logit_.template start_dots<T, Shape::kDim>(values_, d_outputs);
  }

  __device__ __forceinline__ void weigh(const Mask& mask, const RowTerms<float>* terms) {
    pin(weight_.at), pin(d_logit_.at);
    float largest = 0;
#pragma unroll
    for (int run = 0; run < Shape::kWidth; run += kWarpSize)
      largest = fmax(
          largest,
          fabs(terms[smaller(run, Shape::kWidth - kWarpSize) + threadIdx.x % kWarpSize].logsumexp));
    const float factor = factor_for(weight_, scale_, largest);
    mask.hides ? weigh<true>(mask, terms, factor) : weigh<false>(mask, terms, factor);
    weights_.take(weight_), d_logits_.take(d_logit_);
  }

  __device__ __forceinline__ void start_sums(Shared queries, Shared d_outputs) {
    d_logits_.start_adding(d_key_, queries), weights_.start_adding(d_value_, d_outputs);
  }
  __device__ __forceinline__ void pin_sums() {
    pin(d_key_.sum), pin(d_value_.sum), pin(weights_.words), pin(d_logits_.words);
  }

  __device__ __forceinline__ void store(const Task& task) {
    d_key_.scale(0, scale_), d_key_.scale(1, scale_);
    d_key_.store(task.rows<T>(task.p.d_key, task.p.dim), task.token);
    d_value_.store(task.rows<T>(task.p.d_value, task.p.value_dim), task.token);
  }

 private:
  template <bool kMasks>
  __device__ __forceinline__ void weigh(const Mask& mask, const RowTerms<float>* terms,
                                        float factor) {
    struct alignas(16) Two {
      RowTerms<float> at[2];
    };
#pragma unroll
    for (int n = 0; n < Shape::kWidth / 8; ++n) {
      const Two two = reinterpret_cast<const Two*>(terms)[4 * n + threadIdx.x % 4];
#pragma unroll
      for (int i = 4 * n; i < 4 * n + 4; ++i) {
        const float weight = power_of_two(fma(weight_[i], factor, -two.at[i % 2].logsumexp));
        weight_[i] = !kMasks || mask.sees(i) ? weight : 0;
        d_logit_[i] = weight_[i] * (d_logit_[i] - two.at[i % 2].delta);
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
