// Fused attention over any neighborhood, a pair at a time. With p = softmax(logit(q . k)):
//
//   forward    o = sum of p v, by an online softmax
//   by query   ds = p (do . v - delta),  dq = scale * sum of ds k,  delta = do . o - d_logsumexp
//   by key     dk = scale * sum of ds q,  dv = sum of p do
//
// Dropout multiplies p in o and dv, and do . v.
// In 16 bits the pass by query also sums p k, and corrects dq and delta: see row_statistics.h.
//
//   warp:  | token 0, head 0 | token 0, head 1 | ...    a few lanes for each (token, head)
//   lane:  | chunks of its own row | of 2 to 4 gathered rows | of the sums |    in registers
//
// Lanes exchange only by shuffles and `mma`: there is no shared memory, barrier or atomic.
//
// A kernel's `run` sets up its thread and hands `for_each_job` the work for one (token, head).
// `results` names what it sums over a row, for the rows that are done in splits.
// `kLeanRegisters` is what served best on an H100, for plain problems with 16 bytes in each lane.
#pragma once

#include "cuda/gather/column_terms.cuh"
#include "cuda/gather/pair_terms.cuh"
#include "cuda/gather/slot_terms.cuh"

namespace jaxknn::gpu {

template <class L, Side kSide, bool kPlain>
using TermsOf = std::conditional_t<
    L::kTerms == TermKind::kNone, DotTerms<L, kSide, kPlain>,
    std::conditional_t<L::kTerms == TermKind::kColumns, ColumnTerms<L, kSide, kPlain>,
                       PairTerms<L, kSide, kPlain>>>;

template <class L>
struct Forward {
  using Real = typename L::Real;
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kLeanRegisters =
      kStaysPacked<L> && L::kMaxLanes == 4 && L::kOption != Options::kBias ? 72 : 80;
  // Logits may pass the maximum by this much before it moves, so that rescaling is rare.
  static constexpr Real kSlack = 5;

  static RowSums results(const Problem& p) {
    const FeatureColumns& more = p.value_columns;
    return {{p.output, more.rows}, {p.value_dim, more.count}, RowSums::Numbers::kSoftmax, true};
  }

  template <bool kPlain, class ForEachJob>
  JAXKNN_DEVICE static void run(const Place<L, kPlain>& at, ForEachJob for_each_job) {
    const Problem& p = at.p;
    const int key_head = p.group.quotient(at.head);
    const auto queries = at.rows(p.query, p.dim, at.head);
    const auto outputs = at.rows(p.output, p.value_dim, at.head);
    const auto keys = at.rows(p.key, p.dim, key_head).hot();
    const auto values = at.rows(p.value, p.value_dim, key_head).hot();
    const auto all_biases = at.bias(p.bias, at.head);
    const auto logsumexps = at.column(p.logsumexp, at.head);
    const auto seeds = at.seeds(at.head);
    const auto hooks = at.hooks();
    TermsOf<L, kSide, kPlain> pairs(at, Pass::kForward);

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const OwnRow<L> query(queries, token);
      const auto biases = all_biases.of(token);
      if (L::kOption == Options::kBias) biases.prefetch(links.size);
      const uint32_t seed = seeds(token);
      pairs.start(token, at.head);
      Real row_max = kLowest<Real>, row_sum = 0;
      typename decltype(pairs)::Sums output;
      const auto read = [&](const Link& link) { return biases.fetch(link); };
      links.template for_each<L>(read, [&](Link link, Real fetched) {
        const Real bias = biases.number(fetched, link, kMinusInfinity<Real>);
        Gathered<L> key(keys), value(values);
        gather<L>(link.token, at.lanes, key, value);
        pairs.take(link);
        const Real score = pairs.score(query, key);
        const Real logit = hooks.masked(link.token >= 0, hooks.logit(score, bias));
        if (warp_any(logit - row_max > kSlack)) {
          const Real top = max_over_links<L>(logit);
          const Real new_max = top - row_max > kSlack ? top : row_max;
          const Real decay = exponential(row_max - new_max);
          row_sum *= decay;
          output.scale(decay);
          row_max = new_max;
        }
        const Real weight = hooks.weight(logit, row_max);
        row_sum += weight;
        const Real kept = weight * at.dropout(seed, link);
        value.add_to(output, kept), pairs.add_values(output, kept);
      });

      row_sum = sum_over_links<L>(row_sum);
      if (!job.active) return;
      if (job.record) {
        pairs.record(job, output, p.value_dim, p.value_columns);
        return job.write(output, p.value_dim, {row_sum, row_max});
      }
      const RowSoftmax<Math, Real> softmax = {row_max, row_sum};
      output.scale(softmax.normalizer());
      outputs.store(token, output), pairs.store(output, p.value_columns.rows, p.value_columns);
      if (!at.lanes.leads() || at.redoes) return;
      logsumexps[token] = softmax.logsumexp();
      if (p.lse_lo) at.column(p.lse_lo, at.head)[token] = softmax.lse_lo();
    });
  }
};

// One pair's weight, and the gradients of its logit and scaled score. All are 0 in an empty slot.
template <class Real>
struct PairGradient {
  Real weight, d_logit, d_score;
  Real sloped_weight, sloped_score;  // times the logit's slope

  template <class H>
  JAXKNN_DEVICE PairGradient(const H& hooks, const Link& link, Real score, Real bias, Real d_weight,
                             const RowTerms<Real>& terms, Real lse_lo) {
    const Real softmax = hooks.weight(hooks.logit(score, bias), terms.logsumexp, lse_lo);
    weight = link.token < 0 ? 0 : softmax;
    d_logit = link.token < 0 ? 0 : hooks.d_logit(softmax, d_weight, terms.delta);
    const auto sloped = hooks.slope(score);
    d_score = sloped(d_logit), sloped_weight = sloped(weight), sloped_score = sloped(score);
  }
};

template <class L>
struct BackwardByQuery {
  using Real = typename L::Real;
  static constexpr Side kSide = Side::kQueries;
  static constexpr bool kCorrects = kCorrectsDelta<typename L::Element>;
  static constexpr int kLeanRegisters =
      kCorrects && (L::kMaxLanes > 4 || L::kOption == Options::kBias) ? 128 : 96;

  static RowSums results(const Problem& p) {
    const FeatureColumns& more = p.key_columns;
    return {{p.d_query, more.d_rows},
            {p.dim, more.count},
            RowSums::Numbers::kLogitSums,
            true,
            kCorrects};
  }

  template <bool kPlain, class ForEachJob>
  JAXKNN_DEVICE static void run(const Place<L, kPlain>& at, ForEachJob for_each_job) {
    const Problem& p = at.p;
    const int key_head = p.group.quotient(at.head);
    const auto queries = at.rows(p.query, p.dim, at.head);
    const auto d_queries = at.rows(p.d_query, p.dim, at.head);
    const auto outputs = at.rows(p.output, p.value_dim, at.head);
    const auto d_outputs = at.rows(p.d_output, p.value_dim, at.head);
    const auto keys = at.rows(p.key, p.dim, key_head).hot();
    const auto values = at.rows(p.value, p.value_dim, key_head).hot();
    const auto all_biases = at.bias(p.bias, at.head), all_d_biases = at.bias(p.d_bias, at.head);
    const auto logsumexps = at.column(p.logsumexp, at.head);
    const auto row_terms = at.template column<RowTerms<Real>>(p.row_terms, at.head);
    const auto seeds = at.seeds(at.head);
    const auto hooks = at.hooks();
    TermsOf<L, kSide, kPlain> pairs(at, Pass::kBackward);

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const OwnRow<L> query(queries, token), d_output(d_outputs, token), output(outputs, token);
      const auto biases = all_biases.of(token), d_biases = all_d_biases.of(token);
      if (L::kOption == Options::kBias) biases.prefetch(links.size);
      const uint32_t seed = seeds(token);
      pairs.start(token, at.head);
      const Real logsumexp = logsumexps[token], along = dot(d_output, output, at.lanes);
      const Real lse_lo = has_lse_lo(logsumexp) ? at.column(p.lse_lo, at.head)[token] : 0;
      const Real d_logsumexp = p.d_logsumexp ? at.column(p.d_logsumexp, at.head)[token] : 0;
      auto terms = RowTerms<Real>::of(logsumexp, along, d_logsumexp);

      typename decltype(pairs)::Sums d_query, mean_key;
      LogitSums<Real> sums;
      const SlotWords<L> words(at, job, token);
      const auto read = [&](const Link& link) { return biases.fetch(link); };
      links.template for_each<L>(read, [&](Link link, Real fetched) {
        const Real bias = biases.number(fetched, link, kMinusInfinity<Real>);
        Gathered<L> key(keys), value(values);
        gather<L>(link.token, at.lanes, key, value);
        pairs.take(link);
        const Real d_weight = pairs.d_weight(d_output, value), score = pairs.score(query, key);
        const Real kept = at.dropout(seed, link);
        const PairGradient<Real> pair(hooks, link, score, bias, kept * d_weight, terms, lse_lo);
        pairs.add_slopes(d_query, pair.d_score, query, key);
        if (kCorrects) pairs.add_slopes(mean_key, pair.sloped_weight, query, key);
        pairs.leave(job, score, d_weight);
        if (link.token >= 0) sums.add(pair.weight, pair.d_logit, pair.sloped_score);
        if (job.writes_pairs()) d_biases.write(link, pair.d_logit);
        words.write(link, pair.weight, kept != 0, pair.d_score);
      });

      const bool has_sums = kCorrects || at.has(p.d_scale);
      if (at.has(p.d_scale)) {
        sums = sum_over_links<L>(sums);
      } else if (kCorrects) {
        sums.excess = sum_over_links<L>(sums.excess);
      }
      if (!job.active) return;
      if (job.record) {
        d_query.scale(hooks.scale), mean_key.scale(hooks.scale);
        const int width = p.dim + p.key_columns.count;
        pairs.record(job, d_query, p.dim, p.key_columns);
        if (kCorrects) job.write_second(mean_key, width, p.dim);
        if (kCorrects) pairs.record(job, mean_key, width + p.dim, p.key_columns);
        return job.write(d_query, p.dim, {sums.excess, sums.by_score, sums.mean_score});
      }
      // A long row has no links here, and the merge completes it.
      if (has_sums && links.size > 0)
        complete_excess(p, at.entry, token, at.head, logsumexp, sums.excess);
      if (kMayLeaveTerms<L> && p.slot_terms) terms.delta = 0;
      if (kCorrects) d_query.take_away(sums.excess, mean_key), terms.delta += sums.excess;
      d_query.scale(hooks.scale);
      d_queries.store(token, d_query), pairs.store(d_query, p.key_columns.d_rows, p.key_columns);
      if (!at.lanes.leads() || at.redoes) return;
      row_terms[token] = terms;
      if (has_sums) save_sums<Real, kPlain>(p, at.entry, token, at.head, sums);
    });
  }
};

template <class L>
struct BackwardByKey {
  using Real = typename L::Real;
  static constexpr Side kSide = Side::kKeys;
  static constexpr int kLeanRegisters =
      kStaysPacked<L> && L::kMaxLanes == 4 && L::kOption == Options::kNone ? 96 : 128;

  struct Numbers {
    RowTerms<Real> terms;
    Real bias;
    uint32_t seed;
  };

  static RowSums results(const Problem& p) {
    return {{p.d_key, p.d_value, p.d_vector}, {p.dim, p.value_dim, p.d_vector ? p.dim : 0}};
  }

  template <bool kPlain, class ForEachJob>
  JAXKNN_DEVICE static void run(const Place<L, kPlain>& at, ForEachJob for_each_job) {
    const Problem& p = at.p;
    const int first_head = at.head * at.group();
    const auto keys = at.rows(p.key, p.dim, at.head);
    const auto d_keys = at.rows(p.d_key, p.dim, at.head);
    const auto values = at.rows(p.value, p.value_dim, at.head);
    const auto d_values = at.rows(p.d_value, p.value_dim, at.head);
    const auto first_queries = at.rows(p.query, p.dim, first_head);
    const auto first_d_outputs = at.rows(p.d_output, p.value_dim, first_head);
    const auto first_terms = at.template column<RowTerms<Real>>(p.row_terms, first_head);
    const auto hooks = at.hooks();
    const auto first_biases = at.bias(p.bias, first_head);
    const auto first_seeds = at.seeds(first_head);
    TermsOf<L, kSide, kPlain> pairs(at, Pass::kBackward);

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const OwnRow<L> key(keys, token), value(values, token);
      Sum<L> d_key, d_value, d_vector;
#pragma unroll 1
      for (int member = 0; member < at.group(); ++member) {
        const auto queries = first_queries.hot(member * p.dim);
        const auto d_outputs = first_d_outputs.hot(member * p.value_dim);
        const auto row_terms = first_terms.shifted(member);
        const int head = first_head + member;
        const auto biases = first_biases.shifted(member);
        pairs.start(token, head);

        const auto read = [&](const Link& link) {
          Numbers numbers = {
              {}, biases.template fetch<kSide>(link), first_seeds(link.token, member)};
          if (link.token >= 0 && !at.redoes) numbers.terms = row_terms[link.token];
          if (link.token >= 0 && at.redoes) {
            const auto& left = at.template column<TileTerms>(p.row_terms, head)[link.token];
            numbers.terms = {left.exact.logsumexp, left.usual.delta};
          }
          return numbers;
        };
        links.template for_each<L>(read, [&](Link link, const Numbers& numbers) {
          const Real bias = biases.number(numbers.bias, link, kMinusInfinity<Real>);
          Gathered<L> query(queries), d_output(d_outputs);
          gather<L>(link.token, at.lanes, query, d_output);
          pairs.take(link);
          const Real d_weight = pairs.d_weight(value, d_output), score = pairs.score(key, query);
          const bool has_low = has_lse_lo(numbers.terms.logsumexp) && link.token >= 0;
          const Real lse_lo = has_low ? at.column(p.lse_lo, head)[link.token] : 0;
          const Real kept = at.dropout(numbers.seed, link);
          const PairGradient<Real> pair(hooks, link, score, bias, kept * d_weight, numbers.terms,
                                        lse_lo);
          pairs.add_slopes(d_key, pair.d_score, key, query);
          pairs.add_vector_slopes(d_vector, pair.d_score, key, query);
          d_output.add_to(d_value, kept * pair.weight);
          pairs.write_gradients(job, hooks.scale * pair.d_score, kept * pair.weight, key, query,
                                d_output);
        });
      }

      d_key.scale(hooks.scale);
      job.finish_key(p, token, d_keys, d_key, d_values, d_value);
      if (!pairs.kHasVector || !p.d_vector || !job.active) return;
      d_vector.scale(hooks.scale);
      if (job.record) return job.write_second(d_vector, p.dim + p.value_dim, p.dim);
      at.rows(p.d_vector, p.dim, at.head).store(token, d_vector);
    });
  }
};

}  // namespace jaxknn::gpu
