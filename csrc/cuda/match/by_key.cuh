// The gradients of a match's keys and values: dk = scale * sum of ds * the score's slope, and
// dv = sum of w do. It has the lanes of gather/attention.cuh, and no shared memory.
//
// The pass by query has left each slot's w and ds. A window too large for that `kRecomputes` them.
#pragma once

#include "cuda/gather/splits.cuh"
#include "cuda/match/metric.cuh"
#include "cuda/match/sweep.cuh"

namespace jaxknn::gpu {

template <class L, bool kRecomputes>
struct MatchBackwardByKey : OneBuild {
  using Real = typename L::Real;
  static constexpr Side kSide = Side::kKeys;
  static constexpr int kLeanRegisters = L::kPacked ? L::registers(kRecomputes ? 128 : 96) : 168;

  static RowSums results(const Problem& p) { return {{p.d_key, p.d_value}, {p.dim, p.value_dim}}; }

  template <class ForEachJob>
  JAXKNN_DEVICE static void run(const Place<L, false>& at, ForEachJob for_each_job) {
    const Problem& p = at.p;
    const auto keys = at.rows(p.key, p.dim, 0), values = at.rows(p.value, p.value_dim, 0);
    const auto d_keys = at.rows(p.d_key, p.dim, 0), d_values = at.rows(p.d_value, p.value_dim, 0);
    const auto queries = at.rows(p.query, p.dim, 0).hot();
    const auto d_outputs = at.rows(p.d_output, p.value_dim, 0).hot();
    const auto all_d_weights = at.bias(p.pairs, 0);
    const auto hooks = at.template hooks<true>();

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const Match& match = *links.row.match;
      const auto* const left = p.slot_terms.at<const SlotTerms<Real>>(at.entry);
      // What a key that no query sees holds must not matter.
      const int own = links.size > 0 ? token : -1;
      const OwnRow<L> key(keys, own), value(values, own);
      Sum<L> d_key, d_value;
      const auto read = [&](const Link& link) {
        return kRecomputes || link.token < 0 ? SlotTerms<Real>{}
                                             : left[link.token * match.slots + link.slot];
      };
      links.template for_each<L>(read, [&](const Link& link, SlotTerms<Real> terms) {
        Gathered<L> query(queries), d_output(d_outputs);
        gather<L>(link.token, at.lanes, query, d_output);
        if constexpr (kRecomputes) {
          const int linked = larger(link.token, 0);
          const auto corners = p.row_terms.at<const CornerTerms<Real>>(at.entry)[linked];
          const auto d_weights = weights_of(all_d_weights, match, linked);
          const Real fetched = d_weights.fetch(link);
          const Real score = score_of(p.metric, key, query, at.lanes);
          const Real d_weight = dot(value, d_output, at.lanes) + d_weights.number(fetched);
          const int members = link.token < 0 ? 0 : match.corners_of(link.slot);
          const CornerLows<Real> lows = corners.lows(p, at.entry, linked);
          Real d_logit = 0;
#pragma unroll
          for (int c = 0; c < kCorners; ++c) {
            const Real term = hooks.weight(hooks.logit(score), corners.offset[c], lows.at[c]);
            if (members >> c & 1)
              terms.weight += term, d_logit += hooks.d_logit(term, d_weight, corners.delta[c]);
          }
          terms.step = step_of(p.metric, score, hooks.slope(score)(d_logit));
        }
        d_output.add_to(d_value, terms.weight);
        add_slopes(p.metric, key, query, terms.step, d_key);
      });

      d_key.scale(hooks.scale);
      job.finish_key(p, token, d_keys, d_key, d_values, d_value);
    });
  }
};

}  // namespace jaxknn::gpu
