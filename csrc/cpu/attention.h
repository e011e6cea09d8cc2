// Fused attention: the forward pass, and the backward pass as a gather by query and one by key.
//
// A kernel is built for one batch entry, and `run` does one (token, head). `sums` is scratch for
// dim + value_dim numbers, which each run finds and leaves zeroed.
#pragma once

#include <numeric>

#include "cpu/links.h"

namespace jaxknn::cpu {

template <class M>
struct Attention : AllFeatures<typename M::Element> {
  using T = typename M::Element;
  using Real = typename M::Real;

  Attention(const Problem& p, int entry)
      : AllFeatures<T>(p, entry),
        p(p),
        entry(entry),
        bias(p, p.bias, entry),
        hooks{p.score_mod, *p.scale.at<const Real>(p.batch, entry)},
        logsumexp(p.logsumexp.at<Real>(p.batch, entry)),
        lse_lo(p.lse_lo.at<Real>(p.batch, entry)) {}

  typename M::V logits(const Links<M>& links, const Real* scores, int first) const {
    return hooks.logit(load<M::kWidth>(scores + first), load<M::kWidth>(links.number + first));
  }

  int64_t row_of(int token, int head) const { return int64_t{token} * p.heads + head; }

  void save(int token, int head, const RowSoftmax<Math, Real>& row) const {
    logsumexp[row_of(token, head)] = row.logsumexp();
    if (p.lse_lo) lse_lo[row_of(token, head)] = row.lse_lo();
  }

  struct RowStart {
    RowTerms<Real> terms;
    Real lse_lo, d_logsumexp;
  };

  // Also saves the terms for the pass by key.
  RowStart start_backward(int token, int head) const {
    const int64_t at = row_of(token, head);
    const Real d_logsumexp = p.d_logsumexp ? p.d_logsumexp.at<const Real>(p.batch, entry)[at] : 0;
    const Real dot =
        M::dot(this->d_output.row(token, head), this->output.row(token, head), p.value_dim);
    const auto terms = RowTerms<Real>::of(logsumexp[at], dot, d_logsumexp);
    p.row_terms.at<RowTerms<Real>>(entry)[at] = terms;
    return {terms, p.lse_lo ? lse_lo[at] : 0, d_logsumexp};
  }

  const Problem& p;
  const int entry;
  const Pairs<T> bias;
  const Hooks<Math, Real> hooks;
  Real* const logsumexp;
  Real* const lse_lo;
};

template <class M>
struct Forward {
  using T = typename M::Element;
  using Real = typename M::Real;
  static constexpr Side kSide = Side::kQueries;

  const Attention<M> a;

  Forward(const Problem& p, int entry) : a(p, entry) {}

  template <class Row>
  void run(const Row& row, int token, int head, Real* sums) const {
    const int key_head = a.p.group.quotient(head);
    Real row_max = kLowest<Real>, row_sum = 0;
    for_each_links<M, kSide>(
        row, token, head, a.bias, kMinusInfinity<Real>, [&](const auto& links) {
          const T* rows[kBlock];
          Real weight[kBlock];
          links.point(a.key, key_head, rows);
          M::dots(a.query.row(token, head), rows, links.count, a.p.dim, weight);
          for (int i = 0; i < links.count; i += M::kWidth)
            store<M::kWidth>(weight + i, a.logits(links, weight, i));
          const Real old_max = row_max;
          for (int i = 0; i < links.count; ++i) row_max = larger(row_max, weight[i]);
          for (int i = 0; i < links.count; i += M::kWidth)
            store<M::kWidth>(weight + i, a.hooks.weight(load<M::kWidth>(weight + i), row_max));
          const Real decay = row_sum == 0 ? 0 : std::exp(old_max - row_max);
          row_sum = decay * row_sum + std::accumulate(weight, weight + links.count, Real{0});
          links.point(a.value, key_head, rows);
          M::accumulate(sums, decay, weight, rows, links.count, a.p.value_dim);
        });
    const RowSoftmax<Math, Real> softmax = {row_max, row_sum};
    M::flush(a.output.row(token, head), softmax.normalizer(), sums, a.p.value_dim);
    a.save(token, head, softmax);
  }
};

template <class M>
struct BackwardByQuery {
  using T = typename M::Element;
  using Real = typename M::Real;
  static constexpr Side kSide = Side::kQueries;

  const Attention<M> a;
  const Features<T> d_query;
  const Pairs<T> d_bias;

  BackwardByQuery(const Problem& p, int entry)
      : a(p, entry), d_query(p, p.d_query, entry, kSide, p.dim), d_bias(p, p.d_bias, entry) {}

  template <class Row>
  void run(const Row& row, int token, int head, Real* sums) const {
    const Problem& p = a.p;
    const int key_head = p.group.quotient(head);
    const T* d_output = a.d_output.row(token, head);
    const auto start = a.start_backward(token, head);

    if (d_bias) d_bias.clear(token, row, head);
    ScaleShare<double> d_scale = {0, -start.d_logsumexp, 0};
    for_each_links<M, kSide>(
        row, token, head, a.bias, kMinusInfinity<Real>, [&](const auto& links) {
          const T* rows[kBlock];
          Real score[kBlock], weight[kBlock], d_logit[kBlock], d_score[kBlock];
          links.point(a.value, key_head, rows);
          M::dots(d_output, rows, links.count, p.value_dim, d_logit);
          links.point(a.key, key_head, rows);
          M::dots(a.query.row(token, head), rows, links.count, p.dim, score);
          for (int i = 0; i < links.count; i += M::kWidth) {
            const auto weights =
                a.hooks.weight(a.logits(links, score, i), start.terms.logsumexp, start.lse_lo);
            const auto d_logits =
                a.hooks.d_logit(weights, load<M::kWidth>(d_logit + i), start.terms.delta);
            store<M::kWidth>(weight + i, weights), store<M::kWidth>(d_logit + i, d_logits);
            store<M::kWidth>(d_score + i,
                             a.hooks.times_slope(load<M::kWidth>(score + i), d_logits));
          }
          M::accumulate(sums, 1, d_score, rows, links.count, p.dim);
          ScaleShare<Real> part;  // on its own first, which keeps a long row's rounding error small
          for (int i = 0; p.d_scale && i < links.count; ++i)
            part.add(weight[i], d_logit[i], a.hooks.times_slope(score[i], score[i]));
          d_scale.sum += part.sum, d_scale.excess += part.excess,
              d_scale.mean_score += part.mean_score;
          for (int i = 0; d_bias && i < links.count; ++i) {
            d_bias.store(token, links.slot[i], head, d_logit[i]);
          }
        });
    M::flush(d_query.row(token, head), a.hooks.scale, sums, p.dim);
    if (p.d_scale)
      p.d_scale.at<ScaleShare<Real>>(a.entry)[a.row_of(token, head)] = d_scale.as<Real>();
  }
};

template <class M>
struct BackwardByKey {
  using T = typename M::Element;
  using Real = typename M::Real;
  static constexpr Side kSide = Side::kKeys;

  const Attention<M> a;
  const Features<T> d_key, d_value;

  BackwardByKey(const Problem& p, int entry)
      : a(p, entry),
        d_key(p, p.d_key, entry, kSide, p.dim),
        d_value(p, p.d_value, entry, kSide, p.value_dim) {}

  template <class Row>
  void run(const Row& row, int token, int key_head, Real* sums) const {
    const Problem& p = a.p;
    const auto* row_terms = p.row_terms.at<const RowTerms<Real>>(a.entry);
    for (int head = key_head * p.group.value(); head < (key_head + 1) * p.group.value(); ++head) {
      for_each_links<M, kSide>(
          row, token, head, a.bias, kMinusInfinity<Real>, [&](const auto& links) {
            const T *queries[kBlock], *d_outputs[kBlock];
            Real weight[kBlock], d_logit[kBlock];
            links.point(a.query, head, queries);
            links.point(a.d_output, head, d_outputs);
            M::dots(a.key.row(token, key_head), queries, links.count, p.dim, weight);
            M::dots(a.value.row(token, key_head), d_outputs, links.count, p.value_dim, d_logit);
            for (int first = 0; first < links.count; first += M::kWidth) {
              typename M::V logsumexp, delta, lse_lo = {};
              for (int i = 0; i < M::kWidth; ++i) {
                const int64_t at = a.row_of(links.token[first + i], head);
                logsumexp[i] = row_terms[at].logsumexp;
                delta[i] = row_terms[at].delta;
                if (p.lse_lo) lse_lo[i] = a.lse_lo[at];
              }
              const auto scores = load<M::kWidth>(weight + first);
              const auto weights =
                  a.hooks.weight(a.logits(links, weight, first), logsumexp, lse_lo);
              const auto d_logits =
                  a.hooks.d_logit(weights, load<M::kWidth>(d_logit + first), delta);
              store<M::kWidth>(weight + first, weights);
              store<M::kWidth>(d_logit + first, a.hooks.times_slope(scores, d_logits));
            }
            M::accumulate(sums, 1, d_logit, queries, links.count, p.dim);
            M::accumulate(sums + p.dim, 1, weight, d_outputs, links.count, p.value_dim);
          });
    }
    M::flush(d_key.row(token, key_head), a.hooks.scale, sums, p.dim);
    M::flush(d_value.row(token, key_head), 1, sums + p.dim, p.value_dim);
  }
};

}  // namespace jaxknn::cpu
