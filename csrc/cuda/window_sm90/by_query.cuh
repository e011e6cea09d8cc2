// The backward pass by query: see kernel.cuh and task.cuh.
#pragma once

#include "cuda/window_sm90/task.cuh"

namespace jaxknn::gpu {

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
  // Whether the product that gives dQ also adds up each row's rounded d_logits.
  static constexpr bool kSumsOnes = Shape::kDim == MapShape::kRowElements;

  // In place of delta comes the log-sum-exp's cotangent.
  JAXKNN_DEVICE static void send_own_terms(const Problem& p, const WorkTile& work, int query,
                                           Shared to) {
    const auto send = [&](Shared into, const Operand& from) {
      const Column numbers(from.at<float>(p.batch, work.entry), work.head, from.token_bytes);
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
    for (int h = 0; h < 2; ++h) {
      terms_[h] = RowTerms<float>::of(given[8 * h].logsumexp, dots[h], given[8 * h].delta);
      if (!Shape::kIsBare) lse_lo_[h] = lse_lo(h);
    }
    huge_ = warp_ballot(is_huge(terms_[0].logsumexp) || is_huge(terms_[1].logsumexp));
  }

  JAXKNN_DEVICE void start_dots(Shared keys, Shared values) {
    score_.template start_dots<T, Shape::kDim>(queries_, keys),
        d_logit_.template start_dots<T, Shape::kDim>(d_outputs_, values);
  }

  template <class Logits>
  JAXKNN_DEVICE void weigh(const Mask& mask, const StagedTerms<2>&, Logits& logits) {
    pin(score_.at), pin(d_logit_.at);
    if constexpr (Shape::kIsBare) {
      weigh_bare(mask);
    } else {
      const auto weigh_pair = [&](int i, bool seen, float number, float slope, Path path) {
        const int h = Tile::row(i);
        const float logsumexp = terms_[h].logsumexp;
        const float weight =
            logits.weight(number, path, {logsumexp, lse_lo_[h]}, folded(logsumexp));
        const float d_logit = seen ? BareHooks::d_logit(weight, d_logit_[i], terms_[h].delta) : 0;
        if (path == Path::kGeneral && seen) row_sums_[h].add(weight, d_logit, slope * score_[i]);
        // A NaN here is only a leak, which is mended later. One in d_logit would reach delta.
        score_[i] = seen || path == Path::kBias ? slope * weight : 0;
        d_logit_[i] = seen ? slope * d_logit : 0;
        if (path != Path::kBias) flattened_[h] += d_logit - d_logit_[i];
        if (i % 8 == 7) take(i / 8);
        return d_logit;
      };
      logits.for_each(score_, mask, wants_scale_ || huge_, weigh_pair);
    }
  }

  JAXKNN_DEVICE void start_sums(const StagedTile& tile) {
    if constexpr (kSumsOnes) {
      d_logits_.start_adding(d_query_, tile.first, tile.ones);
    } else {
      d_logits_.start_adding(d_query_, tile.first);
    }
    if constexpr (kSumsMeanKey) weights_.start_adding(mean_key_, tile.first);
  }
  JAXKNN_DEVICE void pin_sums() {
    pin(d_query_.sum), pin(d_logits_.words);
    if constexpr (kSumsOnes) pin(d_query_.totals);
    if constexpr (kSumsMeanKey) pin(mean_key_.sum), pin(weights_.words);
  }

  JAXKNN_DEVICE void store(const Task& task) {
    const Problem& p = task.p;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float rounded = rounded_sum(h);
      if (!Shape::kIsBare) rounded += sum_in_quad(flattened_[h]);
      const float logsumexp = terms_[h].logsumexp;
      LogitSums<float> sums = {rounded};
      if (p.d_scale) sums = sum_in_quad(row_sums_[h]);
      if (task.token[h] < 0) continue;
      float rest = 0;
      complete_excess(p, task.entry, task.token[h], task.head, logsumexp, rest);
      correct(h, rounded + rest);
      sums.excess += rest;
      if (threadIdx.x % 4 != 0) continue;
      task.number<TileTerms>(p.row_terms, task.token[h]) = {
          {logsumexp, lse_lo(h)}, {folded(logsumexp), terms_[h].delta + sums.excess}};
      save_sums<float>(p, task.entry, task.token[h], task.head, sums);
    }
    d_query_.scale(0, scale_), d_query_.scale(1, scale_);
    task.store(d_query_, p.d_query, p.dim);
  }

 private:
  JAXKNN_DEVICE void weigh_bare(const Mask& mask) {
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
    seldom(huge_, [&] {
      const float low[2] = {lse_lo(0), lse_lo(1)};
#pragma unroll
      for (int i = 0; i < score_.kSize; ++i)
        score_[i] = exponent(scale_, score_[i], terms_[Tile::row(i)].logsumexp, low[Tile::row(i)]);
      factor = 1;
    });
    const auto weigh_step = [&](int step, bool hides) {
#pragma unroll
      for (int i = 8 * step; i < 8 * step + 8; ++i) {
        const int h = Tile::row(i);
        score_[i] = BareHooks::folded_weight(score_[i], factor, shift[h]);
        d_logit_[i] = BareHooks::d_logit(score_[i], d_logit_[i], terms_[h].delta);
      }
      take(step, hides ? &mask : nullptr);
    };
    mask.for_each_masked_step(weigh_step, weights_, d_logits_);
  }

  // With the mask, if the numbers have not been through it.
  JAXKNN_DEVICE void take(int step, const Mask* mask = nullptr) {
    if constexpr (kSumsMeanKey) weights_.take(score_, step);
    d_logits_.take(d_logit_, step);
    if (mask) mask->hide(step, weights_, d_logits_);
    if constexpr (!kSumsOnes) d_logits_.add_rows(rounded_sums_, step);
  }

  JAXKNN_DEVICE float rounded_sum(int h) const {
    if constexpr (kSumsOnes) return d_query_.totals[2 * h];
    return sum_in_quad(rounded_sums_[h]);
  }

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
  uint32_t huge_;  // votes that a row has a huge log-sum-exp
  RowTerms<float> terms_[2];
  LogitSums<float> row_sums_[2];  // only for d_scale
  float lse_lo_[2];               // only with extras
  float flattened_[2] = {};       // what the slopes have taken from the rows' d_logits
  float rounded_sums_[2] = {};
  PairNumbers<Shape::kWidth> score_, d_logit_;
  PairWeights<T, Shape::kWidth> weights_, d_logits_;
  std::conditional_t<kSumsOnes, SumsAndTotals<T>, PatchSums<T, Shape::kDim>> d_query_;
  PatchSums<T, Shape::kDim> mean_key_;
};

}  // namespace jaxknn::gpu
