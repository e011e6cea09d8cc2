// Fused attention: the forward pass, and the backward pass as a gather by query and one by key.
//
// A kernel is built for one batch entry, and `run` does one (token, head). `sums` is scratch for
// three rows of numbers, which each run finds and leaves zeroed. A bare one has no mods or pair
// terms.
#pragma once

#include <numeric>

#include "cpu/pair_terms.h"

namespace jaxknn::cpu {

template <class M, bool kBare = false>
struct Attention : AllFeatures<typename M::Element> {
  using T = typename M::Element;
  using Real = typename M::Real;

  Attention(const Problem& p, int entry)
      : AllFeatures<T>(p, entry),
        p(p),
        entry(entry),
        bias(p, p.bias, entry),
        hooks{p.mods, *p.scale.at<const Real>(p.batch, entry)},
        seeds(p.dropout_seeds.at<const uint32_t>(p.batch, entry)),
        logsumexp(p.logsumexp.at<Real>(p.batch, entry)),
        lse_lo(p.lse_lo.at<Real>(p.batch, entry)) {}

  typename M::V logits(const Links<M>& links, const Real* scores, int first) const {
    return hooks.logit(load<M::kWidth>(scores + first), load<M::kWidth>(links.number + first));
  }

  // Applies dropout to a number for each link of a token on `kSide`.
  template <Side kSide>
  void drop(const Links<M>& links, int token, int head, Real* numbers) const {
    for (int first = 0; hooks.drops() && first < links.count; first += M::kWidth) {
      typename M::Words own = {};
      for (int i = 0; i < M::kWidth; ++i)
        own[i] = seeds[row_of(kSide == Side::kQueries ? token : links.token[first + i], head)];
      const auto slots = load_bytes<typename M::Words>(links.slot + first);
      const auto kept = hooks.template dropout<typename M::V>(own, slots);
      store<M::kWidth>(numbers + first, kept * load<M::kWidth>(numbers + first));
    }
  }

  int64_t row_of(int token, int head) const { return int64_t{token} * p.heads + head; }

  void save(int token, int head, const RowSoftmax<Math, Real>& row) const {
    logsumexp[row_of(token, head)] = row.logsumexp();
    if (p.lse_lo) lse_lo[row_of(token, head)] = row.lse_lo();
  }

  // `along` is d_output . output.
  RowTerms<Real> start_backward(int token, int head, Real along) const {
    const int64_t at = row_of(token, head);
    const Real d_logsumexp = p.d_logsumexp ? p.d_logsumexp.at<const Real>(p.batch, entry)[at] : 0;
    return RowTerms<Real>::of(logsumexp[at], along, d_logsumexp);
  }

  // Ends a row of the pass by query, and gives its excess.
  template <class Sum>
  Real finish_backward(int token, int head, RowTerms<Real> terms, LogitSums<Sum> sums) const {
    complete_excess(p, entry, token, head, terms.logsumexp, sums.excess);
    save_sums<Real>(p, entry, token, head, sums);
    if (kCorrectsDelta<T>) terms.delta += sums.excess;
    p.row_terms.at<RowTerms<Real>>(entry)[row_of(token, head)] = terms;
    return sums.excess;
  }

  const Problem& p;
  const int entry;
  const Pairs<T> bias;
  const Hooks<Math, Real, kBare> hooks;
  const uint32_t* const seeds;
  Real* const logsumexp;
  Real* const lse_lo;
};

template <class M, bool kBare>
struct Forward {
  using T = typename M::Element;
  using Real = typename M::Real;
  static constexpr Side kSide = Side::kQueries;

  const Attention<M, kBare> a;

  Forward(const Problem& p, int entry) : a(p, entry) {}

  template <class Row>
  void run(const Row& row, int token, int head, Real* sums) const {
    Real row_max = kLowest<Real>, row_sum = 0;
    for_each_links<M, kSide>(
        row, token, head, a.bias, kMinusInfinity<Real>, [&](const auto& links) {
          const PairTerms<M, kSide, kBare> pairs(a.p, a, a.entry, links, token, head);
          Real weight[kBlock];
          pairs.scores(weight);
          for (int i = 0; i < links.count; i += M::kWidth)
            store<M::kWidth>(weight + i, a.logits(links, weight, i));
          const Real old_max = row_max;
          for (int i = 0; i < links.count; ++i) row_max = larger(row_max, weight[i]);
          for (int i = 0; i < links.count; i += M::kWidth)
            store<M::kWidth>(weight + i, a.hooks.weight(load<M::kWidth>(weight + i), row_max));
          const Real decay = row_sum == 0 ? 0 : std::exp(old_max - row_max);
          row_sum = decay * row_sum + std::accumulate(weight, weight + links.count, Real{0});
          a.template drop<kSide>(links, token, head, weight);
          pairs.add_values(sums, decay, weight);
        });
    const RowSoftmax<Math, Real> softmax = {row_max, row_sum};
    if constexpr (PairTerms<M, kSide, kBare>::kMayHaveColumns) {
      QueryColumns<T>(a.p, a.p.value_columns, a.entry, token, head)
          .template flush<sizeof(typename M::V)>(a.p.value_columns.rows, softmax.normalizer(), sums,
                                                 a.p.value_dim);
    }
    M::flush(a.output.row(token, head), softmax.normalizer(), sums, a.p.value_dim);
    a.save(token, head, softmax);
  }
};

template <class M, bool kBare>
struct BackwardByQuery {
  using T = typename M::Element;
  using Real = typename M::Real;
  static constexpr Side kSide = Side::kQueries;

  const Attention<M, kBare> a;
  const Features<T> d_query;
  const Pairs<T> d_bias;

  BackwardByQuery(const Problem& p, int entry)
      : a(p, entry), d_query(p, p.d_query, entry, kSide, p.dim), d_bias(p, p.d_bias, entry) {}

  template <class Row>
  void run(const Row& row, int token, int head, Real* sums) const {
    const Problem& p = a.p;
    const Real along = M::dot(a.d_output.row(token, head), a.output.row(token, head), p.value_dim);
    const RowTerms<Real> terms = a.start_backward(token, head, along);
    const Real lse_lo = a.lse_lo[a.row_of(token, head)];
    const int width = p.dim + (kBare ? 0 : p.key_columns.count);
    Real* const mean_key = sums + width;

    if (d_bias) d_bias.clear(token, row, head);
    PairTerms<M, kSide, kBare>::clear_gradients(p, a.entry, row, token, head);
    LogitSums<double> whole;
    for_each_links<M, kSide>(
        row, token, head, a.bias, kMinusInfinity<Real>, [&](const auto& links) {
          const PairTerms<M, kSide, kBare> pairs(p, a, a.entry, links, token, head);
          Real score[kBlock], weight[kBlock], d_logit[kBlock], d_score[kBlock], sloped[kBlock];
          pairs.d_weights(d_logit), pairs.scores(score), pairs.leave_dots(score, d_logit);
          a.template drop<kSide>(links, token, head, d_logit);
          for (int i = 0; i < links.count; i += M::kWidth) {
            const auto weights = a.hooks.weight(a.logits(links, score, i), terms.logsumexp, lse_lo);
            const auto d_logits =
                a.hooks.d_logit(weights, load<M::kWidth>(d_logit + i), terms.delta);
            store<M::kWidth>(weight + i, weights), store<M::kWidth>(d_logit + i, d_logits);
            const auto scores = load<M::kWidth>(score + i);
            const auto slope = a.hooks.slope(scores);
            store<M::kWidth>(d_score + i, slope(d_logits));
            store<M::kWidth>(sloped + i, slope(weights)),
                store<M::kWidth>(score + i, slope(scores));
          }
          pairs.add_slopes(sums, d_score);
          if (kCorrectsDelta<T>) pairs.add_slopes(mean_key, sloped);
          LogitSums<Real> part;  // on its own first, which keeps a long row's rounding error small
          for (int i = 0; (kCorrectsDelta<T> || p.d_scale) && i < links.count; ++i)
            part.add(weight[i], d_logit[i], score[i]);
          whole.excess += part.excess, whole.by_score += part.by_score;
          whole.mean_score += part.mean_score;
          for (int i = 0; d_bias && i < links.count; ++i) {
            d_bias.store(token, links.slot[i], head, d_logit[i]);
          }
        });
    const Real excess = a.finish_backward(token, head, terms, whole);
    if (kCorrectsDelta<T>) M::take_away(sums, excess, mean_key, width);
    if constexpr (PairTerms<M, kSide, kBare>::kMayHaveColumns) {
      QueryColumns<T>(p, p.key_columns, a.entry, token, head)
          .template flush<sizeof(typename M::V)>(p.key_columns.d_rows, a.hooks.scale, sums, p.dim);
    }
    M::flush(d_query.row(token, head), a.hooks.scale, sums, p.dim);
  }
};

template <class M, bool kBare>
struct BackwardByKey {
  using T = typename M::Element;
  using Real = typename M::Real;
  static constexpr Side kSide = Side::kKeys;

  const Attention<M, kBare> a;
  const Features<T> d_key, d_value, d_vector;

  BackwardByKey(const Problem& p, int entry)
      : a(p, entry),
        d_key(p, p.d_key, entry, kSide, p.dim),
        d_value(p, p.d_value, entry, kSide, p.value_dim),
        d_vector(p, p.d_vector, entry, kSide, p.dim) {}

  template <class Row>
  void run(const Row& row, int token, int key_head, Real* sums) const {
    const Problem& p = a.p;
    const auto* row_terms = p.row_terms.at<const RowTerms<Real>>(a.entry);
    Real* const vector_sums = sums + p.dim + p.value_dim;
    for (int head = key_head * p.group.value(); head < (key_head + 1) * p.group.value(); ++head) {
      for_each_links<M, kSide>(
          row, token, head, a.bias, kMinusInfinity<Real>, [&](const auto& links) {
            const PairTerms<M, kSide, kBare> pairs(p, a, a.entry, links, token, head);
            Real weight[kBlock], d_logit[kBlock];
            pairs.scores(weight), pairs.d_weights(d_logit);
            a.template drop<kSide>(links, token, head, d_logit);
            for (int first = 0; first < links.count; first += M::kWidth) {
              typename M::V logsumexp, delta, lse_lo = {};
              for (int i = 0; i < M::kWidth; ++i) {
                const int64_t at = a.row_of(links.token[first + i], head);
                logsumexp[i] = row_terms[at].logsumexp;
                delta[i] = row_terms[at].delta;
                if (has_lse_lo(row_terms[at].logsumexp)) lse_lo[i] = a.lse_lo[at];
              }
              const auto scores = load<M::kWidth>(weight + first);
              const auto weights =
                  a.hooks.weight(a.logits(links, weight, first), logsumexp, lse_lo);
              const auto d_logits =
                  a.hooks.d_logit(weights, load<M::kWidth>(d_logit + first), delta);
              store<M::kWidth>(weight + first, weights);
              store<M::kWidth>(d_logit + first, a.hooks.slope(scores)(d_logits));
            }
            a.template drop<kSide>(links, token, head, weight);
            pairs.add_slopes(sums, d_logit), pairs.add_values(sums + p.dim, 1, weight);
            pairs.add_vector_slopes(vector_sums, d_logit);
            pairs.write_gradients(a.hooks.scale, d_logit, weight);
          });
    }
    M::flush(d_key.row(token, key_head), a.hooks.scale, sums, p.dim);
    M::flush(d_value.row(token, key_head), 1, sums + p.dim, p.value_dim);
    if (!kBare && p.d_vector)
      M::flush(d_vector.row(token, key_head), a.hooks.scale, vector_sums, p.dim);
  }
};

}  // namespace jaxknn::cpu
