// Fused attention with `mma`. With P = softmax(logit(Q K^T)):
//
//   forward    O = P V
//   by query   dS = P (dO V^T - delta),  dQ = scale dS K,  delta = dO . O - d_logsumexp
//   by key     dK = scale dS^T Q,  dV = P^T dO
//
// Dropout multiplies P in O and dV, and dO V^T.
// In 16 bits the pass by query also forms P K and the row sums of the rounded dS, and corrects dQ
// and delta: see row_statistics.h.
//
// A warp owns a *patch* of 16 rows on one side, and holds them and their sums in registers. It
// meets the other side 16 rows at a time, in *steps* that lie in shared memory. window_sm80/ and
// table_sm80/ each bring three classes:
//
//   Site   names the patch's rows
//   Halo   brings the other side's rows, and has the block barriers
//   At     an Assignment, with where the rows come from and go to
//
// Head-dim splits exchange their dot products between two phases of an mbarrier.
#pragma once

#include "cuda/mma/assignment.cuh"
#include "cuda/mma/softmax.cuh"
#include "geometry/link.h"

namespace jaxknn::gpu {

// Turns scores into logits, whose scale is 1. A backward pass can then fold as a bare one does.
JAXKNN_DEVICE void add_bias(Tile& scores, const BareHooks& hooks, const Tile& bias) {
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i) scores[i] = hooks.logit(scores[i], bias[i]);
}

template <class T, int kDim, Build kBuild>
struct PatchForward {
  static constexpr Side kSide = Side::kQueries;
  static constexpr bool kPlain = kBuild <= Build::kLabels;
  static constexpr bool kSumsBias = false;
  static constexpr int kRowBytes = kDim * sizeof(T);
  static constexpr int kRegisters = kBuild == Build::kMods ? 168
                                    : kRowBytes <= 64      ? (kPlain                   ? 80
                                                              : kBuild == Build::kBias ? 96
                                                                                       : 128)
                                    : kRowBytes <= 128     ? 128
                                    : kRowBytes <= 256     ? 168
                                                           : 255;

  template <class At, class Site, class Halo>
  JAXKNN_DEVICE static void run(const At& at, const Site& site, Halo& halo) {
    const Problem& p = at.p;
    const auto source = at.keys_and_values(false);
    halo.start(source);
    const auto hooks = at.hooks();
    OwnRows<T, kDim> queries;
    queries.take({at.rows(p.query, p.dim, at.head), site.token});
    PatchSums<T, kDim> output;
    RowSoftmaxes softmaxes(kPlain ? magnitude_of(hooks.scale) : 1);
    if constexpr (kPlain)
      seldom(warp_ballot(hooks.scale <= 0), [&] { queries.multiply(sign_of(hooks.scale)); });

    halo.finish(source, {true, true}, [&](const auto& step) {
      Tile x = queries.template times<false>(step.rows, at.columns(p.dim));
      at.complete_dots(x);
      hooks.specialized([&](const auto& hooks) {
#pragma unroll
        for (int i = 0; i < Tile::kSize; ++i)
          x[i] = hooks.masked(step.sees(i), kPlain ? x[i] : hooks.logit(x[i], step.bias[i]));
      });
      softmaxes.follow(x, output);
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) softmaxes.weigh(x, i);
      at.drop(x, site, halo, step);
      output.add(x, step.rows.shifted(kRowBytes));
    });

    softmaxes.normalize(output);
    at.store(output, p.output, p.value_dim, site);
    if (at.dim_split.index > 0) return;
    softmaxes.for_own_row(site.token, [&](int query, const auto& softmax) {
      at.result(p.logsumexp, query) = softmax.logsumexp();
      if (p.lse_lo) at.result(p.lse_lo, query) = softmax.lse_lo();
    });
  }
};

template <class T, int kDim, Build kBuild>
struct PatchBackwardByQuery {
  static constexpr Side kSide = Side::kQueries;
  static constexpr bool kPlain = kBuild <= Build::kLabels;
  static constexpr bool kSumsBias = !kPlain;
  static constexpr int kRowBytes = kDim * sizeof(T);
  static constexpr int kRegisters = kRowBytes > 128                       ? 255
                                    : kRowBytes > 64 && kCorrectsDelta<T> ? (kPlain ? 168 : 255)
                                                                          : (kPlain ? 128 : 168);

  template <class At, class Site, class Halo>
  JAXKNN_DEVICE static void run(const At& at, const Site& site, Halo& halo) {
    const Problem& p = at.p;
    const auto source = at.keys_and_values(true);
    halo.start(source);
    const LoadedRows<T, kDim> query_rows(at.rows(p.query, p.dim, at.head), site.token);
    const LoadedRows<T, kDim> d_output_rows(at.rows(p.d_output, p.value_dim, at.head), site.token);
    const LoadedRows<T, kDim> output_rows(at.rows(p.output, p.value_dim, at.head), site.token);
    const auto hooks = at.hooks();
    RowTerms<float> terms[2] = {{kMinusInfinity<float>, 0}, {kMinusInfinity<float>, 0}};
    float lse_lo[2] = {}, d_logsumexp[2] = {};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (site.token[h] < 0) continue;
      terms[h].logsumexp = at.number(p.logsumexp, site.token[h], at.head);
      if (p.d_logsumexp) d_logsumexp[h] = at.number(p.d_logsumexp, site.token[h], at.head);
    }
    OwnRows<T, kDim> queries, d_outputs;
    queries.take(query_rows), d_outputs.take(d_output_rows);
    Tile dots = {{{d_output_rows.dot(output_rows, 0), d_output_rows.dot(output_rows, 1)}}};
    at.complete_dots(dots);
    bool has_keys[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      terms[h] = RowTerms<float>::of(terms[h].logsumexp, dots[h], d_logsumexp[h]);
      has_keys[h] = terms[h].logsumexp != kMinusInfinity<float>;
      if (has_keys[h] && has_lse_lo(terms[h].logsumexp))
        lse_lo[h] = at.number(p.lse_lo, site.token[h], at.head);
    }
    const float shift[2] = {folded(terms[0].logsumexp), folded(terms[1].logsumexp)};
    const uint32_t huge = !At::kPlain ? 0
                                      : warp_ballot((has_keys[0] && is_huge(terms[0].logsumexp)) ||
                                                    (has_keys[1] && is_huge(terms[1].logsumexp)));
    const float scale = kBuild == Build::kBias ? 1 : hooks.scale;
    const float factor = huge ? 1 : scale * kLog2E;
    PatchSums<T, kDim> d_query, mean_key;
    LogitSums<float> row_sums[2];
    float rounded_sums[4] = {};

    const auto add_to_bias = at.bias_adder(source);
    halo.finish(source, has_keys, [&](const auto& step) {
      Tile score = queries.template times<false>(step.rows, at.columns(p.dim));
      Tile weight, sloped, d_score,
          d_logit = d_outputs.template times<false>(step.rows.shifted(kRowBytes),
                                                    at.columns(p.value_dim));
      at.complete_dots(score, d_logit);
      at.drop(d_logit, site, halo, step);
      if constexpr (kBuild == Build::kBias) add_bias(score, hooks, step.bias);
      seldom(huge, [&] {
#pragma unroll
        for (int i = 0; i < Tile::kSize; ++i)
          score[i] = exponent(scale, score[i], terms[Tile::row(i)].logsumexp, lse_lo[Tile::row(i)]);
      });
      hooks.specialized([&](const auto& hooks) {
#pragma unroll
        for (int i = 0; i < Tile::kSize; ++i) {
          const int h = Tile::row(i);
          const float softmax = At::kPlain ? BareHooks::folded_weight(score[i], factor, shift[h])
                                           : hooks.weight(hooks.logit(score[i], step.bias[i]),
                                                          terms[h].logsumexp, lse_lo[h]);
          weight[i] = step.sees(i) ? softmax : 0;
          d_logit[i] = step.sees(i) ? hooks.d_logit(softmax, d_logit[i], terms[h].delta) : 0;
          const auto slope = hooks.slope(score[i]);
          d_score[i] = slope(d_logit[i]), sloped[i] = slope(weight[i]), score[i] = slope(score[i]);
        }
      });
      if constexpr (kCorrectsDelta<T>) {
        const RoundedTile<T> d_scores = d_score, weights = sloped;
        d_query.for_each_columns(step.rows, [&](int n, const Words& keys) {
          d_query.add(n, d_scores.words, keys), mean_key.add(n, weights.words, keys);
        });
        add_row_sums<T>((at.kPlain ? d_scores : RoundedTile<T>(d_logit)).words, rounded_sums);
      } else {
        d_query.add(d_score, step.rows);
      }
      if (at.has(p.d_scale)) {
#pragma unroll
        for (int i = 0; i < Tile::kSize; ++i) {
          if (step.sees(i)) row_sums[Tile::row(i)].add(weight[i], d_logit[i], score[i]);
        }
      }
      add_to_bias(step, d_logit);
    });
    if (!at.complete_sums(d_query, mean_key, row_sums, rounded_sums)) return;

#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (at.has(p.d_scale)) row_sums[h] = sum_in_quad(row_sums[h]);
      if (site.token[h] < 0) continue;
      float rest = 0;
      complete_excess(p, at.entry, site.token[h], at.head, terms[h].logsumexp, rest);
      if (kCorrectsDelta<T>) d_query.take_away(h, rounded_sums[2 * h] + rest, mean_key);
      row_sums[h].excess = (at.has(p.d_scale) ? row_sums[h].excess : rounded_sums[2 * h]) + rest;
      if (kCorrectsDelta<T>) terms[h].delta += row_sums[h].excess;
      if (threadIdx.x % 4 != 0 || at.dim_split.index > 0) continue;
      at.template number<TileTerms>(p.row_terms, site.token[h], at.head) = {
          {terms[h].logsumexp, lse_lo[h]},
          {hooks.drops() ? bit_cast<float>(at.dropout_seed(site.token[h])) : shift[h],
           terms[h].delta}};
      save_sums<float, At::kPlain>(p, at.entry, site.token[h], at.head, row_sums[h]);
    }
    d_query.scale(0, hooks.scale), d_query.scale(1, hooks.scale);
    at.store(d_query, p.d_query, p.dim, site);
  }
};

template <class T, int kDim, Build kBuild>
struct PatchBackwardByKey {
  static constexpr Side kSide = Side::kKeys;
  static constexpr bool kPlain = kBuild <= Build::kLabels;
  static constexpr bool kSumsBias = false;
  static constexpr int kRowBytes = kDim * sizeof(T);
  static constexpr int kRegisters = kRowBytes <= 64 ? 128 : kRowBytes <= 128 ? 168 : 255;

  template <class At, class Site, class Halo>
  JAXKNN_DEVICE static void run(const At& at, const Site& site, Halo& halo) {
    const Problem& p = at.p;
    OwnRows<T, kDim> keys, values;
    const auto hooks = at.hooks();
    const float scale = kBuild == Build::kBias ? 1 : hooks.scale;
    PatchSums<T, kDim> d_key, d_value;
    const int first_head = at.head * p.group.value();

#pragma unroll 1
    for (int head = first_head; head < first_head + p.group.value(); ++head) {
      const auto source = at.queries_and_d_outputs(head);
      halo.start(source);
      if (head == first_head) {
        keys.take({at.rows(p.key, p.dim, at.head), site.token});
        values.take({at.rows(p.value, p.value_dim, at.head), site.token});
      }
      halo.finish(source, {true, true}, [&](const auto& step) {
        Tile weight = keys.template times<true>(step.rows, at.columns(p.dim));
        Tile d_logit =
            values.template times<true>(step.rows.shifted(kRowBytes), at.columns(p.value_dim));
        at.complete_dots(weight, d_logit);
        // Shared memory bounds this pass. A plain build seldom needs more than half of a tail.
        const auto tail_of = [&](int c) -> const RowTail& {
          return shared_at<RowTail>(step.rows.columns[c] + 2 * kRowBytes);
        };
        RowTail tails[4];
        bool may_be_huge = false;
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const auto& words = reinterpret_cast<const Words&>(tail_of(c));  // for one load
          tails[c] = At::kPlain ? RowTail{{}, tail_of(c).usual} : bit_cast<RowTail>(Words(words));
          may_be_huge |= tails[c].usual.folded == 0;
        }
        if constexpr (kBuild == Build::kBias) add_bias(weight, hooks, step.bias);
        float factor = scale * kLog2E;
        seldom(At::kPlain ? warp_ballot(may_be_huge) : 0, [&] {
#pragma unroll
          for (int i = 0; i < Tile::kSize; ++i) {
            const auto tail = tail_of(Tile::column(i)).exact;
            weight[i] = exponent(scale, weight[i], tail.logsumexp, tail.lse_lo);
          }
          factor = 1;
        });
        hooks.specialized([&](const auto& hooks) {
#pragma unroll
          for (int i = 0; i < Tile::kSize; ++i) {
            const RowTail& tail = tails[Tile::column(i)];
            const float score = weight[i], logit = hooks.logit(score, step.bias[i]);
            const float softmax =
                At::kPlain ? BareHooks::folded_weight(score, factor, tail.usual.folded)
                           : hooks.weight(logit, tail.exact.logsumexp, tail.exact.lse_lo);
            // An unseen pair's bias is -inf. A NaN here is only a leak, which is mended later.
            weight[i] = kBuild == Build::kBias || step.sees(i) ? softmax : 0;
            const uint32_t seed = bit_cast<uint32_t>(tail.usual.folded);
            const float kept = hooks.drops() ? hooks.dropout(seed, at.slot(halo, step, i)) : 1;
            d_logit[i] =
                hooks.slope(score)(hooks.d_logit(weight[i], kept * d_logit[i], tail.usual.delta));
            weight[i] *= kept;
          }
        });
        d_key.add(d_logit, step.rows);
        d_value.add(weight, step.rows.shifted(kRowBytes));
      });
    }

    d_key.scale(0, hooks.scale), d_key.scale(1, hooks.scale);
    at.store(d_key, p.d_key, p.dim, site);
    at.store(d_value, p.d_value, p.value_dim, site);
  }
};

}  // namespace jaxknn::gpu
