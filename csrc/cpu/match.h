// Attention at a match, as kernels of the form described in attention.h. The four corners'
// numbers are the lanes of one vector.
#pragma once

#include <vector>

#include "cpu/links.h"
#include "cpu/rows.h"
#include "geometry/match.h"

namespace jaxknn::cpu {

struct AbsoluteDifference {
  template <class V>
  static V of(V own, V other) {
    return own > other ? own - other : other - own;
  }
};

struct SquaredDifference {
  template <class V>
  static V of(V own, V other) {
    return (own - other) * (own - other);
  }
};

template <class M>
struct MatchKernel : AllFeatures<typename M::Element> {
  using T = typename M::Element;
  using Real = typename M::Real;
  using Four = Vector<Real, kCorners>;

  MatchKernel(const Problem& p, int entry)
      : AllFeatures<T>(p, entry),
        p(p),
        entry(entry),
        weights(p, p.pairs, entry),
        hooks{p.mods, *p.scale.at<const Real>(p.batch, entry)} {}

  template <Side kSide, class Row, class Body>
  void for_each_block(const Row& row, Body body) const {
    for_each_links<M, kSide>(row, 0, 0, Pairs<T>(p, {}, 0), 0, body);
  }

  void scores(const T* own, const T* const* rows, int count, Real* result) const {
    if (p.metric == Metric::kDot) return M::dots(own, rows, count, p.dim, result);
    if (p.metric == Metric::kL1) {
      M::template dots<AbsoluteDifference>(own, rows, count, p.dim, result);
      for (int i = 0; i < count; ++i) result[i] = -result[i];
    } else {
      M::template dots<SquaredDifference>(own, rows, count, p.dim, result);
      for (int i = 0; i < count; ++i) result[i] = -std::sqrt(result[i]);
    }
  }

  // Adds the scores' gradients in the own row. It may change `d_score`.
  void add_slopes(const T* own, const T* const* rows, int count, const Real* score, Real* d_score,
                  Real* sums) const {
    if (p.metric == Metric::kDot) return M::accumulate(sums, 1, d_score, rows, count, p.dim);
    const auto less_own = [&](auto other, int column) {
      return other - load<sizeof other / sizeof(Real)>(own + column);
    };
    if (p.metric == Metric::kL1) {
      M::accumulate(sums, 1, d_score, rows, count, p.dim, [&](auto other, int column) {
        const auto step = less_own(other, column), zero = decltype(other){};
        return (step > 0 ? zero + 1 : zero) - (step < 0 ? zero + 1 : zero);
      });
    } else {
      for (int i = 0; i < count; ++i) d_score[i] = score[i] == 0 ? 0 : d_score[i] / -score[i];
      M::accumulate(sums, 1, d_score, rows, count, p.dim, less_own);
    }
  }

  // A slot's logit in each corner, or -inf in those that lack the slot.
  Four logits(const Match& match, int slot, Real score) const {
    using Ints = decltype(Four{} < Four{});
    const Ints bits = Ints{1, 2, 4, 8} & match.corners_of(slot);
    return hooks.masked(bits != 0, Four{} + hooks.logit(score));
  }

  Real d_weight(const Match& match, int token, int slot) const {
    const int head = match.heads.divide(token);
    return weights ? weights.load(token, slot, head) : 0;
  }

  static Real sum(Four x) { return (x[0] + x[1]) + (x[2] + x[3]); }

  const Problem& p;
  const int entry;
  const Pairs<T> weights;
  const Hooks<Math, Real, true> hooks;
};

// One query's four softmaxes.
template <class M>
struct MatchByQuery : MatchKernel<M> {
  using T = typename M::Element;
  using Real = typename M::Real;
  using Four = Vector<Real, kCorners>;
  using MatchKernel<M>::MatchKernel;
  static constexpr Side kSide = Side::kQueries;

  struct Slot {
    Real terms[kCorners], score, d_weight;
  };
  struct Softmaxes {
    Four row_max, inverse, factor;  // of the sum; and that times the share
  };

  // Fills the slots' scores and exponentials.
  template <class Row>
  Softmaxes softmaxes(const Row& row, int token) const {
    const Match& match = *row.match;
    slots.resize(match.slots);
    Four row_max = Four{} + kLowest<Real>, row_sum = {};
    this->template for_each_block<kSide>(row, [&](const auto& links) {
      const T* rows[kBlock];
      Real score[kBlock];
      links.point(this->key, 0, rows);
      this->scores(this->query.row(token, 0), rows, links.count, score);
      for (int i = 0; i < links.count; ++i) {
        const Four logits = this->logits(match, links.slot[i], score[i]);
        Slot& slot = slots[links.slot[i]];
        store<kCorners>(slot.terms, logits), slot.score = score[i];
        row_max = logits > row_max ? logits : row_max;
      }
    });
    for (Slot& slot : slots) {
      const Four terms = this->hooks.weight(load<kCorners>(slot.terms), row_max);
      store<kCorners>(slot.terms, terms), row_sum += terms;
    }
    const Four inverse = RowSoftmax<Math, Four>{row_max, row_sum}.normalizer();
    const auto& spot = row.spot;
    return {row_max, inverse,
            inverse * Four{spot.share(0), spot.share(1), spot.share(2), spot.share(3)}};
  }

  mutable std::vector<Slot> slots;
};

template <class M>
struct MatchForward : MatchByQuery<M> {
  using T = typename M::Element;
  using Real = typename M::Real;
  using MatchByQuery<M>::MatchByQuery;

  template <class Row>
  void run(const Row& row, int token, int, Real* sums) const {
    const auto& k = *this;
    const auto factor = k.softmaxes(row, token).factor;
    int true_query = token;
    const int head = row.match->heads.divide(true_query);
    k.template for_each_block<Side::kQueries>(row, [&](const auto& links) {
      const T* rows[kBlock];
      Real weight[kBlock];
      for (int i = 0; i < links.count; ++i) {
        weight[i] = k.sum(factor * load<kCorners>(k.slots[links.slot[i]].terms));
        if (k.weights) k.weights.store(true_query, links.slot[i], head, weight[i]);
      }
      links.point(k.value, 0, rows);
      M::accumulate(sums, 1, weight, rows, links.count, k.p.value_dim);
    });
    M::flush(k.output.row(token, 0), 1, sums, k.p.value_dim);
  }
};

template <class M>
struct MatchBackwardByQuery : MatchByQuery<M> {
  using T = typename M::Element;
  using Real = typename M::Real;
  using Four = Vector<Real, kCorners>;
  using MatchByQuery<M>::MatchByQuery;

  template <class Row>
  void run(const Row& row, int token, int, Real* sums) const {
    const auto& k = *this;
    const Problem& p = k.p;
    const Match& match = *row.match;
    const auto softmaxes = k.softmaxes(row, token);
    const T* rows[kBlock];
    Four delta = {};
    k.template for_each_block<Side::kQueries>(row, [&](const auto& links) {
      Real products[kBlock];
      links.point(k.value, 0, rows);
      M::dots(k.d_output.row(token, 0), rows, links.count, p.value_dim, products);
      for (int i = 0; i < links.count; ++i) {
        auto& slot = k.slots[links.slot[i]];
        slot.d_weight = products[i] + k.d_weight(match, token, links.slot[i]);
        delta += load<kCorners>(slot.terms) * slot.d_weight;
      }
    });
    delta *= softmaxes.inverse;

    LogitSums<double> row_sums;
    k.template for_each_block<Side::kQueries>(row, [&](const auto& links) {
      Real score[kBlock], d_score[kBlock];
      for (int i = 0; i < links.count; ++i) {
        const auto& slot = k.slots[links.slot[i]];
        const Four weights = softmaxes.factor * load<kCorners>(slot.terms);
        const Real d_logit = k.sum(k.hooks.d_logit(weights, slot.d_weight, delta));
        score[i] = slot.score, d_score[i] = k.hooks.slope(score[i])(d_logit);
        if (p.d_scale) row_sums.add(k.sum(weights), d_logit, k.hooks.slope(score[i])(score[i]));
      }
      if (!p.d_query) return;
      links.point(k.key, 0, rows);
      k.add_slopes(k.query.row(token, 0), rows, links.count, score, d_score, sums);
    });
    const Features<T> d_query(p, p.d_query, k.entry, Side::kQueries, p.dim);
    if (p.d_query) M::flush(d_query.row(token, 0), k.hooks.scale, sums, p.dim);

    if (p.row_terms)
      CornerTerms<Real>::template save<Math>(p, k.entry, token, softmaxes.row_max, softmaxes.factor,
                                             delta);
    match.cells.at<int>(k.entry)[token] = row.cell();
    row.spot.write_gradient(delta, match.d_centers.at<Real>(k.entry) + 2 * int64_t{token});
    save_sums<Real>(p, k.entry, token, 0, row_sums);
  }
};

template <class M>
struct MatchBackwardByKey : MatchKernel<M> {
  using T = typename M::Element;
  using Real = typename M::Real;
  using MatchKernel<M>::MatchKernel;
  static constexpr Side kSide = Side::kKeys;

  template <class Row>
  void run(const Row& row, int token, int, Real* sums) const {
    const auto& k = *this;
    const Problem& p = k.p;
    const Match& match = *row.match;
    const auto* all_terms = p.row_terms.at<const CornerTerms<Real>>(k.entry);
    k.template for_each_block<kSide>(row, [&](const auto& links) {
      const T *queries[kBlock], *d_outputs[kBlock];
      Real score[kBlock], weight[kBlock], d_logit[kBlock];
      links.point(k.query, 0, queries);
      links.point(k.d_output, 0, d_outputs);
      k.scores(k.key.row(token, 0), queries, links.count, score);
      M::dots(k.value.row(token, 0), d_outputs, links.count, p.value_dim, d_logit);
      for (int i = 0; i < links.count; ++i) {
        const CornerTerms<Real>& terms = all_terms[links.token[i]];
        const CornerLows<Real> lows = terms.lows(p, k.entry, links.token[i]);
        const auto weights = k.hooks.weight(k.logits(match, links.slot[i], score[i]),
                                            load<kCorners>(terms.offset), load<kCorners>(lows.at));
        const Real d_weight = d_logit[i] + k.d_weight(match, links.token[i], links.slot[i]);
        weight[i] = k.sum(weights);
        d_logit[i] = k.hooks.slope(score[i])(
            k.sum(k.hooks.d_logit(weights, d_weight, load<kCorners>(terms.delta))));
      }
      k.add_slopes(k.key.row(token, 0), queries, links.count, score, d_logit, sums);
      M::accumulate(sums + p.dim, 1, weight, d_outputs, links.count, p.value_dim);
    });
    const Features<T> d_key(p, p.d_key, k.entry, kSide, p.dim);
    const Features<T> d_value(p, p.d_value, k.entry, kSide, p.value_dim);
    M::flush(d_key.row(token, 0), k.hooks.scale, sums, p.dim);
    M::flush(d_value.row(token, 0), 1, sums + p.dim, p.value_dim);
  }
};

}  // namespace jaxknn::cpu
