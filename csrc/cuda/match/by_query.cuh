// Attention at a match, with the lanes of gather/attention.cuh. Each corner c has a bilinear share
// and a softmax p_c over its own sub-window:
//
//   forward    w = sum of share_c p_c,  o = sum of w v
//   backward   ds = sum of share_c p_c (dw - delta_c),  delta_c = sum of p_c dw = d_share_c
//
// A query goes over its slots twice: first for the four softmaxes' sums, and then for what they
// weigh. In between, each thread keeps its scores in shared memory of its own, so there is no
// barrier. The backward pass starts from the inputs alone.
//
// The kernels are bound by their instructions, with L1 half idle. So the keys are not staged.
#pragma once

#include "cuda/gather/splits.cuh"
#include "cuda/match/corners.cuh"
#include "cuda/match/metric.cuh"

namespace jaxknn::gpu {

// Such a kernel holds its code twice, once for the default metric alone, and has no leaner build.
template <class Kernel, class L>
struct MatchByQuery : OneBuild {
  static constexpr Side kSide = Side::kQueries;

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

template <class L>
struct MatchForward : MatchByQuery<MatchForward<L>, L> {
  using Real = typename L::Real;
  using Kept = Recall<L, Real>;
  static constexpr int kLeanRegisters = !L::kPacked || L::kLaneBytes > 24 ? 128
                                        : L::kLaneBytes > 16              ? 96
                                                                          : 72;

  static RowSums results(const Problem& p) { return {{p.output}, {p.value_dim}}; }

  template <class ForEachJob>
  JAXKNN_DEVICE static void with_metric(Metric metric, const Place<L, false>& at,
                                        ForEachJob for_each_job) {
    const Problem& p = at.p;
    const auto queries = at.rows(p.query, p.dim, 0), outputs = at.rows(p.output, p.value_dim, 0);
    const auto keys = at.rows(p.key, p.dim, 0).hot();
    const auto values = at.rows(p.value, p.value_dim, 0).hot();
    const auto all_weights = at.bias(p.pairs, 0);
    const auto hooks = at.template hooks<true>();
    const Kept recall;

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const OwnRow<L> query(queries, token);
      const auto logit_of = [&](const SlotBlock<L>& block, bool is_known) {
        return recall.of(block, is_known, [&] {
          return hooks.logit(score_of(metric, query, block.gather(keys, at.lanes), at.lanes));
        });
      };
      const Corners<L> corners(links.row, [&](const SlotBlock<L>& block, bool is_known) {
        return typename Corners<L>::Slot{logit_of(block, is_known)};
      });

      const auto weights = weights_of(all_weights, *links.row.match, token);
      const int writes = kept(int{job.writes_pairs()});
      Sum<L> output;
      sweep<L>(links.row, [&](const SlotBlock<L>& block) {
        const Real logit = logit_of(block, true);
        const Gathered<L> value = block.gather(values, at.lanes);
        Real weight = 0;
        corners.for_each(block, logit,
                         [&](int c, Real term) { weight = fma(corners.factor[c], term, weight); });
        if (writes) weights.write({0, block.slot}, weight);
        value.add_to(output, weight);
      });
      if (job.active) outputs.store(token, output);
    });
  }
};

template <class L>
struct MatchBackwardByQuery : MatchByQuery<MatchBackwardByQuery<L>, L> {
  using Real = typename L::Real;
  struct alignas(2 * sizeof(Real)) Numbers {
    Real score, d_weight;
  };
  using Kept = Recall<L, Numbers>;
  static constexpr int kLeanRegisters = L::kPacked ? L::registers(128, 168) : 168;

  static RowSums results(const Problem& p) { return {{p.d_query}, {p.dim}}; }

  template <class ForEachJob>
  JAXKNN_DEVICE static void with_metric(Metric metric, const Place<L, false>& at,
                                        ForEachJob for_each_job) {
    const Problem& p = at.p;
    const auto queries = at.rows(p.query, p.dim, 0), d_queries = at.rows(p.d_query, p.dim, 0);
    const auto d_outputs = at.rows(p.d_output, p.value_dim, 0);
    const auto keys = at.rows(p.key, p.dim, 0).hot();
    const auto values = at.rows(p.value, p.value_dim, 0).hot();
    const auto all_d_weights = at.bias(p.pairs, 0);
    const auto hooks = at.template hooks<true>();
    const Kept recall;

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const Match& match = *links.row.match;
      const OwnRow<L> query(queries, token), d_output(d_outputs, token);
      const auto d_weights = weights_of(all_d_weights, match, token);
      const auto numbers_of = [&](const SlotBlock<L>& block, bool is_known) {
        return recall.of(block, is_known, [&] {
          const Real fetched = d_weights.fetch({0, block.slot});
          const auto [key, value] = block.gather(keys, values, at.lanes);
          return Numbers{score_of(metric, query, key, at.lanes),
                         dot(d_output, value, at.lanes) + d_weights.number(fetched)};
        });
      };
      Corners<L> corners(links.row, [&](const SlotBlock<L>& block, bool is_known) {
        const Numbers numbers = numbers_of(block, is_known);
        return typename Corners<L>::Slot{hooks.logit(numbers.score), numbers.d_weight};
      });
      corners.join_means();
      if (job.active && at.lanes.leads()) {
        if (p.row_terms)
          CornerTerms<Real>::template save<Math>(p, at.entry, token, corners.shift, corners.factor,
                                                 corners.mean);
        match.cells.at<int>(at.entry)[token] = links.row.cell();
        links.row.spot.write_gradient(corners.mean,
                                      match.d_centers.at<Real>(at.entry) + 2 * int64_t{token});
      }
      if (!p.d_query && !p.d_scale && !p.slot_terms) return;

      auto* const terms = p.slot_terms.at<SlotTerms<Real>>(at.entry) + token * match.slots;
      const int writes = kept(int{p.slot_terms && job.writes_pairs()});
      Sum<L> d_query;
      LogitSums<Real> row_sums;
      sweep<L>(links.row, [&](const SlotBlock<L>& block) {
        const auto [score, d_weight] = numbers_of(block, true);
        Real weight = 0, d_logit = 0;
        corners.for_each(block, hooks.logit(score), [&, d_weight = d_weight](int c, Real term) {
          const Real own = product(corners.factor[c], term);
          weight += own, d_logit = fma(own, d_weight - corners.mean[c], d_logit);
        });
        row_sums.add(weight, d_logit, hooks.slope(score)(score));
        const Real step = step_of(metric, score, hooks.slope(score)(d_logit));
        if (writes) terms[block.slot] = {weight, step};
        if (p.d_query) add_slopes(metric, query, block.gather(keys, at.lanes), step, d_query);
      });
      if (p.d_scale) row_sums = sum_over_links<L>(row_sums);
      if (!job.active) return;
      d_query.scale(hooks.scale);
      if (p.d_query) d_queries.store(token, d_query);
      if (at.lanes.leads()) save_sums<Real>(p, at.entry, token, 0, row_sums);
    });
  }
};

}  // namespace jaxknn::gpu
