// Fused attention: the forward pass, and the backward pass as a gather by query and one by key.
//
// A kernel's `run` sets up its thread and hands `for_each_token` the work for one (token, head).
// Lanes past the end of a tile repeat a real token for the warp's shuffles, and are not `active`.
#pragma once

#include "cuda/gather/dots.cuh"
#include "cuda/gather/links.cuh"

namespace jaxknn::gpu {

template <class L, bool kBiased>
struct Forward {
  using Real = typename L::Real;
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kCount = L::kInFlight;
  static constexpr int kSums = 1;

  template <class ForEachToken>
  __device__ __forceinline__ static void run(const Place<L>& at, ForEachToken for_each_token) {
    const Problem& p = at.p;
    const int key_head = p.group.quotient(at.head);
    const auto queries = at.query_rows(p.query, p.dim, at.head);
    const auto outputs = at.query_rows(p.output, p.value_dim, at.head);
    const auto keys = at.key_rows(p.key, p.dim, key_head);
    const auto values = at.key_rows(p.value, p.value_dim, key_head);
    const auto biases = at.pairs(p.bias, at.head);
    const auto logsumexps = at.column(p.logsumexp, at.head);
    const auto residues = at.column(p.residue, at.head);
    const Real scale = at.scale();

    for_each_token([&](int token) { prefetch(queries.address(token)); }, [&](int token, const auto& row, bool active) {
      const OwnRow<L> query(queries, {token});
      Real peak = kLowest<Real>, total = 0;
      Sum<L> output;
      for_each_links<kCount>(row, [&](Links<kCount> links) {
        Real bias[kCount] = {}, logit[kCount];
        if constexpr (kBiased) {
          biases.template gather<kSide>(token, kMinusInfinity<Real>, links, bias);
        }
        const GatheredRows<L> key(keys, links.token, links.dense), value(values, links.token, links.dense);
        dots(query, key, at.lanes, logit);
        const Real old_peak = peak;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          logit[i] = links.token[i] < 0 ? kMinusInfinity<Real> : fma(scale, logit[i], bias[i]);
          peak = fmax(peak, logit[i]);
        }
        const Real decay = exponential(old_peak - peak);
        total *= decay;
        output.scale(decay);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const Real weight = exponential(logit[i] - peak);
          total += weight;
          output.add(weight, value.fragment[i]);
        }
      }, !kBiased && keys.whole() && values.whole());

      if (!active) return;
      output.scale(total == 0 ? 0 : reciprocal(total));
      outputs.store(token, output);
      if (!at.lanes.leads()) return;
      const Real log_total = logarithm(total), logsumexp = peak + log_total;
      logsumexps[token] = logsumexp;
      if (kBiased) residues[token] = total == 0 ? 0 : (peak - logsumexp) + log_total;
    });
  }
};

// One pair's softmax weight, and the gradient of its logit. Both are 0 in an empty slot.
template <class Real>
struct PairGradient {
  Real weight, d_logit;

  __device__ __forceinline__ PairGradient(bool empty, Real logit, Real d_weight,
                                          const RowTerms<Real>& terms, Real residue) {
    const Real softmax = exponential(logit - terms.logsumexp - residue);
    weight = empty ? 0 : softmax;
    d_logit = empty ? 0 : softmax * (d_weight - terms.delta);
  }
};

template <class L, bool kBiased>
struct BackwardByQuery {
  using Real = typename L::Real;
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kCount = L::kInFlight;
  static constexpr int kSums = 1;

  template <class ForEachToken>
  __device__ __forceinline__ static void run(const Place<L>& at, ForEachToken for_each_token) {
    const Problem& p = at.p;
    const int key_head = p.group.quotient(at.head);
    const auto queries = at.query_rows(p.query, p.dim, at.head);
    const auto d_queries = at.query_rows(p.d_query, p.dim, at.head);
    const auto outputs = at.query_rows(p.output, p.value_dim, at.head);
    const auto d_outputs = at.query_rows(p.d_output, p.value_dim, at.head);
    const auto keys = at.key_rows(p.key, p.dim, key_head);
    const auto values = at.key_rows(p.value, p.value_dim, key_head);
    const auto biases = at.pairs(p.bias, at.head), d_biases = at.pairs(p.d_bias, at.head);
    const auto logsumexps = at.column(p.logsumexp, at.head);
    const auto row_terms = at.template column<RowTerms<Real>>(p.row_terms, at.head);
    const Real scale = at.scale();

    for_each_token([&](int token) { prefetch(queries.address(token)); prefetch(outputs.address(token)); prefetch(d_outputs.address(token)); }, [&](int token, const auto& row, bool active) {
      const OwnRow<L> query(queries, {token}), d_output(d_outputs, {token});
      const Real logsumexp = logsumexps[token];
      const Real residue = kBiased ? at.column(p.residue, at.head)[token] : 0;
      Real delta[1];
      dots(d_output, OwnRow<L>(outputs, {token}), at.lanes, delta);
      if (p.d_logsumexp) delta[0] -= at.column(p.d_logsumexp, at.head)[token];
      const RowTerms<Real> terms = {logsumexp, delta[0]};
      const bool writes = active && at.lanes.leads();

      Sum<L> d_query;
      Real d_scale = 0;
      for_each_links<kCount>(row, [&](Links<kCount> links) {
        Real bias[kCount] = {}, score[kCount], d_weight[kCount], d_logit[kCount];
        if constexpr (kBiased) {
          biases.template gather<kSide>(token, kMinusInfinity<Real>, links, bias);
        }
        const GatheredRows<L> key(keys, links.token, links.dense), value(values, links.token, links.dense);
        dots(query, key, at.lanes, score);
        dots(d_output, value, at.lanes, d_weight);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const bool empty = links.token[i] < 0;
          const Real logit = fma(scale, score[i], bias[i]);
          d_logit[i] = PairGradient<Real>(empty, logit, d_weight[i], terms, residue).d_logit;
          d_query.add(d_logit[i], key.fragment[i]);
          if (!empty) d_scale += d_logit[i] * score[i];
        }
        if (kBiased && p.d_bias && writes) d_biases.scatter(token, links, d_logit);
      }, !kBiased && keys.whole() && values.whole());

      d_query.scale(scale);
      if (active) d_queries.store(token, d_query);
      if (writes) row_terms[token] = terms;
      if (p.d_scale && writes) at.column(p.d_scale, at.head)[token] = d_scale;
    });
  }
};

template <class L, bool kBiased>
struct BackwardByKey {
  using Real = typename L::Real;
  static constexpr Side kSide = Side::kKeys;
  static constexpr int kCount = L::kInFlight;
  static constexpr int kSums = 2;

  template <class ForEachToken>
  __device__ __forceinline__ static void run(const Place<L>& at, ForEachToken for_each_token) {
    const Problem& p = at.p;
    const int first_head = at.head * p.group.value();
    const auto keys = at.key_rows(p.key, p.dim, at.head);
    const auto d_keys = at.key_rows(p.d_key, p.dim, at.head);
    const auto values = at.key_rows(p.value, p.value_dim, at.head);
    const auto d_values = at.key_rows(p.d_value, p.value_dim, at.head);
    const auto first_queries = at.query_rows(p.query, p.dim, first_head);
    const auto first_d_outputs = at.query_rows(p.d_output, p.value_dim, first_head);
    const auto first_terms = at.template column<RowTerms<Real>>(p.row_terms, first_head);
    const Real scale = at.scale();

    for_each_token([&](int token) { prefetch(keys.address(token)); prefetch(values.address(token)); }, [&](int token, const auto& row, bool active) {
      const OwnRow<L> key(keys, {token}), value(values, {token});
      Sum<L> d_key, d_value;
#pragma unroll 1
      for (int member = 0; member < p.group.value(); ++member) {
        const auto queries = first_queries.shifted(member * p.dim);
        const auto d_outputs = first_d_outputs.shifted(member * p.value_dim);
        const auto row_terms = first_terms.shifted(member);
        const auto biases = at.pairs(p.bias, first_head + member);
        const auto residues = at.column(p.residue, first_head + member);

        for_each_links<kCount>(row, [&](Links<kCount> links) {
          Real bias[kCount] = {}, residue[kCount] = {}, score[kCount], d_weight[kCount];
          if constexpr (kBiased) {
            biases.template gather<kSide>(token, kMinusInfinity<Real>, links, bias);
          }
          const GatheredRows<L> query(queries, links.token, links.dense), d_output(d_outputs, links.token, links.dense);
          RowTerms<Real> terms[kCount];
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            // A row that is not empty shows that query 0 exists.
            terms[i] = row_terms[larger(links.token[i], 0)];
            if constexpr (kBiased) residue[i] = residues[larger(links.token[i], 0)];
          }
          dots(key, query, at.lanes, score);
          dots(value, d_output, at.lanes, d_weight);
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            const PairGradient<Real> pair(links.token[i] < 0, fma(scale, score[i], bias[i]),
                                          d_weight[i], terms[i], residue[i]);
            d_key.add(pair.d_logit, query.fragment[i]);
            d_value.add(pair.weight, d_output.fragment[i]);
          }
        }, !kBiased && keys.whole() && values.whole());
      }

      if (!active) return;
      d_key.scale(scale);
      d_keys.store(token, d_key);
      d_values.store(token, d_value);
    });
  }
};

}  // namespace jaxknn::gpu
