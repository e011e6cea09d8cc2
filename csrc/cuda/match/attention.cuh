// Attention at a match, with the lanes of gather/attention.cuh. Each corner c has a bilinear share
// and a softmax p_c over its own sub-window:
//
//   forward    w = sum of share_c p_c,  o = sum of w v
//   backward   ds = sum of share_c p_c (dw - delta_c),  delta_c = sum of p_c dw = d_share_c
//
// A query goes over its slots twice: first for the four softmaxes' sums, and then for what they
// weigh. In between, each thread keeps its scores in shared memory of its own, so there is no
// barrier. The backward pass starts from the inputs alone.
#pragma once

#include "cuda/gather/place.cuh"
#include "cuda/gather/splits.cuh"
#include "cuda/match/metric.cuh"
#include "cuda/match/sweep.cuh"

namespace jaxknn::gpu {

// Each kernel holds its code twice, once for the default metric alone, and has no leaner build.
template <class Kernel, class L, int kRegisters, int kWideRegisters = 168>
struct MatchKernel : OneBuild {
  static constexpr int kLeanRegisters =
      L::kPacked ? L::registers(kRegisters, kWideRegisters) : kWideRegisters;

  template <class ForEachJob>
  JAXKNN_DEVICE static void run(const Place<L, false>& at, ForEachJob for_each_job) {
    // Only the common layouts gain enough for that.
    if constexpr (!L::kHasPlain)
      return Kernel::with_metric(at.p.metric, at, for_each_job);
    else if (at.p.metric == Metric::kL1)
      Kernel::with_metric(Metric::kL1, at, for_each_job);
    else
      Kernel::with_metric(at.p.metric == Metric::kL2 ? Metric::kL2 : Metric::kDot, at,
                          for_each_job);
  }
};

// Four online softmaxes, each with a maximum of its own, and the mean of a number under each.
template <class L>
struct Corners {
  using Real = typename L::Real;
  Real row_max[kCorners] = {kLowest<Real>, kLowest<Real>, kLowest<Real>, kLowest<Real>};
  Real row_sum[kCorners] = {}, mean[kCorners] = {};

  JAXKNN_DEVICE void add(int corners, Real logit, Real number = 0) {
#pragma unroll
    for (int c = 0; c < kCorners; ++c) {
      const Real own = Hooks<Math, Real>::masked(corners >> c & 1, logit);
      const Real ratio = exponential(-fabs(own - row_max[c]));
      const bool rises = own > row_max[c];
      row_sum[c] = rises ? fma(row_sum[c], ratio, Real{1}) : row_sum[c] + ratio;
      mean[c] = rises ? fma(mean[c], ratio, number) : fma(ratio, number, mean[c]);
      row_max[c] = fmax(row_max[c], own);
    }
  }

  // Joins the lanes' sums, and gives what turns a corner's exponentials into weights.
  template <bool kMeans>
  JAXKNN_DEVICE void finish(const Spot<Real>& spot, Real (&factor)[kCorners]) {
#pragma unroll
    for (int c = 0; c < kCorners; ++c) {
      const Real top = over_links<L>(row_max[c], [](Real a, Real b) { return fmax(a, b); });
      const Real decay = exponential(row_max[c] - top), sum = sum_over_links<L>(decay * row_sum[c]);
      const Real inverse = RowSoftmax<Math, Real>{top, sum}.normalizer();
      if (kMeans) mean[c] = inverse * sum_over_links<L>(decay * mean[c]);
      row_max[c] = top, factor[c] = spot.share(c) * inverse;
    }
  }
};

// One query's weights, or their cotangents.
template <class L, bool kPlain>
JAXKNN_DEVICE auto weights_of(const Place<L, kPlain>& at, const Match& match, int& query) {
  const int head = match.heads.divide(query);
  return at.bias(at.p.pairs, head);
}

template <class L>
struct MatchForward : MatchKernel<MatchForward<L>, L, 72, 128> {
  using Real = typename L::Real;
  using Kept = Recall<L, Real>;
  static constexpr Side kSide = Side::kQueries;

  static RowSums results(const Problem& p) { return {{p.output}, {p.value_dim}}; }

  template <class ForEachJob>
  JAXKNN_DEVICE static void with_metric(Metric metric, const Place<L, false>& at,
                                        ForEachJob for_each_job) {
    const Problem& p = at.p;
    const auto queries = at.rows(p.query, p.dim, 0), outputs = at.rows(p.output, p.value_dim, 0);
    const auto keys = at.rows(p.key, p.dim, 0).hot();
    const auto values = at.rows(p.value, p.value_dim, 0).hot();
    const auto hooks = at.template hooks<true>();

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const Match& match = *links.row.match;
      const OwnRow<L> query(queries, token);
      const auto logit_of = [&](const SlotBlock<L>& block) {
        return hooks.logit(score_of(metric, query, block.gather(keys), at.lanes));
      };

      Corners<L> corners;
      sweep<L>(links.row, [&](const SlotBlock<L>& block) {
        const Real logit = logit_of(block);
        if (Kept::has(block.number)) Kept::at(block.number) = logit;
        corners.add(block.corners, logit);
      });
      Real factor[kCorners];
      corners.template finish<false>(links.row.spot, factor);

      int true_query = token;
      const auto weights = weights_of(at, match, true_query);
      Sum<L> output;
      sweep<L>(links.row, [&](const SlotBlock<L>& block) {
        const Real logit = Kept::has(block.number) ? Kept::at(block.number) : logit_of(block);
        const Gathered<L> value = block.gather(values);
        Real weight = 0;
#pragma unroll
        for (int c = 0; c < kCorners; ++c) {
          if (block.is_in(c)) weight += factor[c] * hooks.weight(logit, corners.row_max[c]);
        }
        if (job.writes_pairs()) weights.of(true_query).write({0, block.slot}, weight);
        value.add_to(output, weight);
      });
      if (job.active) outputs.store(token, output);
    });
  }
};

template <class L>
struct MatchBackwardByQuery : MatchKernel<MatchBackwardByQuery<L>, L, 128> {
  using Real = typename L::Real;
  struct alignas(2 * sizeof(Real)) Numbers {
    Real score, d_weight;
  };
  using Kept = Recall<L, Numbers>;
  static constexpr Side kSide = Side::kQueries;

  static RowSums results(const Problem& p) { return {{p.d_query}, {p.dim}}; }

  template <class ForEachJob>
  JAXKNN_DEVICE static void with_metric(Metric metric, const Place<L, false>& at,
                                        ForEachJob for_each_job) {
    const Problem& p = at.p;
    const auto queries = at.rows(p.query, p.dim, 0), d_queries = at.rows(p.d_query, p.dim, 0);
    const auto d_outputs = at.rows(p.d_output, p.value_dim, 0);
    const auto keys = at.rows(p.key, p.dim, 0).hot();
    const auto values = at.rows(p.value, p.value_dim, 0).hot();
    const auto hooks = at.template hooks<true>();

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const Match& match = *links.row.match;
      const OwnRow<L> query(queries, token), d_output(d_outputs, token);
      int true_query = token;
      const auto d_weights = weights_of(at, match, true_query);
      const auto numbers_of = [&](const SlotBlock<L>& block) {
        const Real fetched = d_weights.of(true_query).fetch({0, block.slot});
        const Gathered<L> key = block.gather(keys), value = block.gather(values);
        return Numbers{score_of(metric, query, key, at.lanes),
                       dot(d_output, value, at.lanes) + d_weights.number(fetched)};
      };

      Corners<L> corners;
      sweep<L>(links.row, [&](const SlotBlock<L>& block) {
        const Numbers numbers = numbers_of(block);
        if (Kept::has(block.number)) Kept::at(block.number) = numbers;
        corners.add(block.corners, hooks.logit(numbers.score), numbers.d_weight);
      });
      Real factor[kCorners];
      corners.template finish<true>(links.row.spot, factor);

      Sum<L> d_query;
      LogitSums<Real> row_sums;
      sweep<L>(links.row, [&](const SlotBlock<L>& block) {
        const Numbers numbers =
            Kept::has(block.number) ? Kept::at(block.number) : numbers_of(block);
        const Gathered<L> key = block.gather(keys);
        Real weight = 0, d_logit = 0;
#pragma unroll
        for (int c = 0; c < kCorners; ++c) {
          const Real term =
              factor[c] * hooks.weight(hooks.logit(numbers.score), corners.row_max[c]);
          if (block.is_in(c))
            weight += term, d_logit += hooks.d_logit(term, numbers.d_weight, corners.mean[c]);
        }
        row_sums.add(weight, d_logit, hooks.slope(numbers.score)(numbers.score));
        add_slopes(metric, query, key, numbers.score, hooks.slope(numbers.score)(d_logit), d_query);
      });
      if (p.d_scale) row_sums = sum_over_links<L>(row_sums);
      if (!job.active) return;
      d_query.scale(hooks.scale);
      d_queries.store(token, d_query);
      if (!at.lanes.leads()) return;

      CornerTerms<Real>::template save<Math>(p, at.entry, token, corners.row_max, factor,
                                             corners.mean);
      match.cells.at<int>(at.entry)[token] = links.row.cell();
      links.row.spot.write_gradient(corners.mean,
                                    match.d_centers.at<Real>(at.entry) + 2 * int64_t{token});
      save_sums<Real>(p, at.entry, token, 0, row_sums);
    });
  }
};

template <class L>
struct MatchBackwardByKey : MatchKernel<MatchBackwardByKey<L>, L, 128> {
  using Real = typename L::Real;
  static constexpr Side kSide = Side::kKeys;

  static RowSums results(const Problem& p) { return {{p.d_key, p.d_value}, {p.dim, p.value_dim}}; }

  template <class ForEachJob>
  JAXKNN_DEVICE static void with_metric(Metric metric, const Place<L, false>& at,
                                        ForEachJob for_each_job) {
    const Problem& p = at.p;
    const auto keys = at.rows(p.key, p.dim, 0), values = at.rows(p.value, p.value_dim, 0);
    const auto d_keys = at.rows(p.d_key, p.dim, 0), d_values = at.rows(p.d_value, p.value_dim, 0);
    const auto queries = at.rows(p.query, p.dim, 0).hot();
    const auto d_outputs = at.rows(p.d_output, p.value_dim, 0).hot();
    const auto* all_terms = p.row_terms.at<const CornerTerms<Real>>(at.entry);
    const auto hooks = at.template hooks<true>();

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const Match& match = *links.row.match;
      // What a key that no query sees holds must not matter.
      const int own = links.size > 0 ? token : -1;
      const OwnRow<L> key(keys, own), value(values, own);
      Sum<L> d_key, d_value;
      links.template for_each<L>(
          [](const Link&) { return 0; },
          [&](const Link& link, int) {
            int true_query = larger(link.token, 0);
            const CornerTerms<Real> terms = all_terms[true_query];
            const int linked = true_query;
            const auto d_weights = weights_of(at, match, true_query);
            const Real fetched = d_weights.of(true_query).fetch(link);
            Gathered<L> query(queries), d_output(d_outputs);
            gather<L>(link.token, at.lanes, query, d_output);
            const Real score = score_of(metric, key, query, at.lanes);
            const Real d_weight = dot(value, d_output, at.lanes) + d_weights.number(fetched);
            const int members = link.token < 0 ? 0 : match.corners_of(link.slot);
            const CornerLows<Real> lows = terms.lows(p, at.entry, linked);
            Real weight = 0, d_logit = 0;
#pragma unroll
            for (int c = 0; c < kCorners; ++c) {
              const Real term = hooks.weight(hooks.logit(score), terms.offset[c], lows.at[c]);
              if (members >> c & 1)
                weight += term, d_logit += hooks.d_logit(term, d_weight, terms.delta[c]);
            }
            add_slopes(metric, key, query, score, hooks.slope(score)(d_logit), d_key);
            d_output.add_to(d_value, weight);
          });

      d_key.scale(hooks.scale);
      job.finish_key(p, token, d_keys, d_key, d_values, d_value);
    });
  }
};

}  // namespace jaxknn::gpu
