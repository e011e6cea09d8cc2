// Fused attention over windows with `mma`. With P = softmax(logit(Q K^T)):
//
//   forward    O = P V
//   by query   dS = P (dO V^T - delta),  dQ = scale dS K,  delta = dO . O - d_logsumexp
//   by key     dK = scale dS^T Q,  dV = P^T dO
//
// Dropout multiplies P in O and dV, and dO V^T.
// In 16 bits the pass by query also forms P K and the row sums of the rounded dS, and corrects dQ
// and delta: see row_statistics.h.
//
//   +-------------------------+
//   | halo  +-------+-------+ |   the box, in registers: own rows and sums
//   |       |warp 0 |warp 1 | |   the halo, in shared memory: K and V, or by key Q and dO
//   |       +-------+-------+ |
//   +-------------------------+
//
// A block owns a box of tokens on one side, and each warp a *patch* of 16. The *halo* is all that
// the box meets on the other side, and comes in *KV tiles*. A warp lists the part of a KV tile that
// its patch meets, and works through that list 16 tokens at a time.
//
// Listing costs as much as a small window's arithmetic, so a block does the same box for several
// *problems*: pairs of batch entry and head.
//
// Each KV tile has two block barriers: one before `cp.async` overwrites the last, and one after the
// copies land. Clearing hidden rows adds one, and so does summing a bias's gradient. Head-dim
// splits exchange their dot products between two phases of an mbarrier.
#pragma once

#include "cuda/device/column.cuh"
#include "cuda/mma/softmax.cuh"
#include "cuda/window_sm80/kv_tiles.cuh"

namespace jaxknn::gpu {

// What a build of a kernel provides for. The first two are for plain problems without a mask, and
// each later one adds to the one before. The mods would cost the others registers.
enum class Build { kNone, kBias, kAll, kMods, kDimSplits };

// The problem that a block is at.
template <class T, Build kBuild>
struct Assignment {
  static constexpr bool kPlain = kBuild < Build::kAll, kDimSplits = kBuild == Build::kDimSplits;

  const Problem& p;
  const Window& window;
  const PatchPlan& plan;
  const DimSplit& dim_split;
  int entry, head, part;

  JAXKNN_DEVICE bool has(const Operand& option) const { return !kPlain && option; }
  JAXKNN_DEVICE bool biased() const { return kBuild == Build::kBias || has(p.bias); }
  JAXKNN_DEVICE HeadRows<T> rows(const Operand& array, int dim, int at) const {
    HeadRows<T> found(array.at<T, kPlain>(p.batch, entry), at, array.token_bytes, dim);
    if (!kDimSplits) return found;
    const int most = plan.split_columns * sizeof(T), before = dim_split.index * most;
    found.first += before, found.bytes = smaller(found.bytes - before, most);
    return found;
  }
  // No row of this head-dim split is wider.
  JAXKNN_DEVICE int columns(int dim) const { return kDimSplits ? plan.split_columns : dim; }
  template <class... Tiles>
  JAXKNN_DEVICE void complete_dots(Tiles&... tiles) const {
    if constexpr (kDimSplits) dim_split.add_up(plan, tiles...);
  }
  template <class Number = float>
  JAXKNN_DEVICE Number& number(const Operand& array, int query, int at) const {
    return Column(array.at<Number, kPlain>(p.batch, entry), at, array.token_bytes)[query];
  }
  JAXKNN_DEVICE Hooks<Math, float, (kBuild < Build::kMods)> hooks() const {
    return {p.mods, *p.scale.at<const float, kPlain>(p.batch, entry)};
  }
  JAXKNN_DEVICE uint32_t dropout_seed(int query) const {
    return hooks().drops() && query >= 0 ? number<uint32_t>(p.dropout_seeds, query, head) : 0;
  }
  // For a pass by query: applies dropout to a step's numbers.
  template <class Halo>
  JAXKNN_DEVICE void drop(Tile& x, const Site<Side::kQueries>& site, const Halo& halo,
                          const Step& step) const {
    if (!hooks().drops()) return;
    const uint32_t seeds[2] = {dropout_seed(site.token[0]), dropout_seed(site.token[1])};
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i)
      x[i] *= hooks().dropout(seeds[Tile::row(i)], halo.slot(step, i));
  }
  JAXKNN_DEVICE const float* bias(int at) const {
    return biased() ? p.bias.at<const float, kPlain>(p.batch, entry) + int64_t{at} * window.offsets
                    : nullptr;
  }
  JAXKNN_DEVICE bool key_is_visible(int key) const {
    return !has(window.key_mask) ||
           MaskMod{window.key_mask.at<const uint8_t>(p.batch, entry)}.shows(key);
  }

  JAXKNN_DEVICE float* bias_part() const {
    return has(p.d_position_bias) ? plan.bias_parts.at<float>(entry, head, part) : nullptr;
  }
  JAXKNN_DEVICE void clear_bias_part() const {
    for (int i = threadIdx.x; i < window.offsets; i += blockDim.x) bias_part()[i] = 0;
  }

  JAXKNN_DEVICE auto keys_and_values(float* sums = nullptr) const {
    const int key_head = p.group.quotient(head);
    const auto fill_tail = [this](int key, Shared tail) {
      shared_at<RowTail>(tail).logsumexp = key_is_visible(key) ? 0 : kMinusInfinity<float>;
    };
    return HaloSource<T, decltype(fill_tail)>{rows(p.key, p.dim, key_head),
                                              rows(p.value, p.value_dim, key_head),
                                              biased(),
                                              bias(head),
                                              sums,
                                              has(window.key_mask),
                                              fill_tail};
  }

  JAXKNN_DEVICE auto queries_and_d_outputs(int at) const {
    const auto fill_tail = [this, at](int query, Shared tail) {
      copy_async<sizeof(RowTail)>(tail, &number<RowTail>(p.row_terms, query, at));
    };
    // Only a mask or a bias can leave a query with no keys, and such a query may hold anything.
    return HaloSource<T, decltype(fill_tail)>{rows(p.query, p.dim, at),
                                              rows(p.d_output, p.value_dim, at),
                                              biased(),
                                              bias(at),
                                              nullptr,
                                              biased() || has(window.key_mask),
                                              fill_tail};
  }
};

template <class T, int kDim, Build kBuild>
struct PatchForward {
  static constexpr Side kSide = Side::kQueries;
  static constexpr bool kPlain = kBuild == Build::kNone;
  using Halo = KvTiles<T, kDim, kSide>;
  static constexpr bool kSumsBias = false;
  static constexpr int kRowBytes = kDim * sizeof(T);
  static constexpr int kRegisters = kBuild == Build::kMods ? 168
                                    : kRowBytes <= 64      ? (kPlain                   ? 80
                                                              : kBuild == Build::kBias ? 96
                                                                                       : 128)
                                    : kRowBytes <= 128     ? 128
                                    : kRowBytes <= 256     ? 168
                                                           : 255;

  JAXKNN_DEVICE static void run(const Assignment<T, kBuild>& at, const Site<kSide>& site,
                                Halo& halo) {
    const Problem& p = at.p;
    const auto source = at.keys_and_values();
    halo.start(source);
    const auto hooks = at.hooks();
    OwnRows<T, kDim> queries;
    queries.take({at.rows(p.query, p.dim, at.head), site.token});
    PatchSums<T, kDim> output;
    RowSoftmaxes softmaxes(kLog2E);

    halo.finish(source, {true, true}, [&](const Step& step) {
      Tile x = queries.template times<false>(step.rows, at.columns(p.dim));
      at.complete_dots(x);
      hooks.specialized([&](const auto& hooks) {
#pragma unroll
        for (int i = 0; i < Tile::kSize; ++i)
          x[i] = hooks.masked(step.sees(i), hooks.logit(x[i], step.bias[i]));
      });
      softmaxes.follow(x, output);
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) softmaxes.weigh(x, i);
      at.drop(x, site, halo, step);
      output.add(x, step.rows.shifted(kRowBytes));
    });

    softmaxes.normalize(output);
    output.store(at.rows(p.output, p.value_dim, at.head), site.token, p.leak_flag);
    if (at.dim_split.index > 0) return;
    softmaxes.for_own_row(site.token, [&](int query, const auto& softmax) {
      at.number(p.logsumexp, query, at.head) = softmax.logsumexp();
      if (p.lse_lo) at.number(p.lse_lo, query, at.head) = softmax.lse_lo();
    });
  }
};

template <class T, int kDim, Build kBuild>
struct PatchBackwardByQuery {
  static constexpr Side kSide = Side::kQueries;
  static constexpr bool kPlain = kBuild == Build::kNone;
  using Halo = KvTiles<T, kDim, kSide>;
  static constexpr bool kSumsBias = !kPlain;
  static constexpr int kRowBytes = kDim * sizeof(T);
  static constexpr int kRegisters = kRowBytes > 128                       ? 255
                                    : kRowBytes > 64 && kCorrectsDelta<T> ? (kPlain ? 168 : 255)
                                                                          : (kPlain ? 128 : 168);

  JAXKNN_DEVICE static void run(const Assignment<T, kBuild>& at, const Site<kSide>& site,
                                Halo& halo) {
    const Problem& p = at.p;
    const auto source = at.keys_and_values(at.bias_part());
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
      lse_lo[h] = at.number(p.lse_lo, site.token[h], at.head);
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
    }
    PatchSums<T, kDim> d_query, mean_key;
    LogitSums<float> row_sums[2];
    float rounded_sums[4] = {};

    const Shared sums = StagedBias<kSide>::sums_start(at.plan, at.dim_split, at.dim_split.warp()) +
                        threadIdx.x % 4 * 4;
    halo.finish(source, has_keys, [&](const Step& step) {
      Tile score = queries.template times<false>(step.rows, at.columns(p.dim));
      Tile weight, sloped, d_score,
          d_logit = d_outputs.template times<false>(step.rows.shifted(kRowBytes),
                                                    at.columns(p.value_dim));
      at.complete_dots(score, d_logit);
      at.drop(d_logit, site, halo, step);
      hooks.specialized([&](const auto& hooks) {
#pragma unroll
        for (int i = 0; i < Tile::kSize; ++i) {
          const int h = Tile::row(i);
          const float softmax =
              hooks.weight(hooks.logit(score[i], step.bias[i]), terms[h].logsumexp, lse_lo[h]);
          weight[i] = step.sees(i) ? softmax : 0;
          d_logit[i] = step.sees(i) ? hooks.d_logit(softmax, d_logit[i], terms[h].delta) : 0;
          const auto slope = hooks.slope(score[i]);
          d_score[i] = slope(d_logit[i]), sloped[i] = slope(weight[i]), score[i] = slope(score[i]);
        }
      });
      if constexpr (kCorrectsDelta<T>) {
        const RoundedTile<T> d_scores = d_score, weights = sloped;
        d_query.for_each_columns(step.rows, [&](int n, const Words& keys) {
          d_query.add(n, d_scores, keys), mean_key.add(n, weights, keys);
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
      if (source.bias_part && at.dim_split.index == 0) {
        // The lanes that share a copy have one key and different queries, so different cells.
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const int upper = c / 2 * 4 + c % 2, lower = upper + 2;
          const auto sum = [&](int i) -> float& {
            return shared_at<float>(sums + kBiasCopies * step.cell(i));
          };
          const float first = step.sees(upper) ? sum(upper) : 0,
                      second = step.sees(lower) ? sum(lower) : 0;
          if (step.sees(upper)) sum(upper) = first + d_logit[upper];
          if (step.sees(lower)) sum(lower) = second + d_logit[lower];
          sync_warp();
        }
      }
    });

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
          terms[h].logsumexp, lse_lo[h], bit_cast<float>(at.dropout_seed(site.token[h])),
          terms[h].delta};
      save_sums < float, kBuild<Build::kAll>(p, at.entry, site.token[h], at.head, row_sums[h]);
    }
    d_query.scale(0, hooks.scale), d_query.scale(1, hooks.scale);
    d_query.store(at.rows(p.d_query, p.dim, at.head), site.token, p.leak_flag);
  }
};

template <class T, int kDim, Build kBuild>
struct PatchBackwardByKey {
  static constexpr Side kSide = Side::kKeys;
  static constexpr bool kPlain = kBuild == Build::kNone;
  using Halo = KvTiles<T, kDim, kSide>;
  static constexpr bool kSumsBias = false;
  static constexpr int kRowBytes = kDim * sizeof(T);
  static constexpr int kRegisters = kRowBytes <= 64 ? 128 : kRowBytes <= 128 ? 168 : 255;

  JAXKNN_DEVICE static void run(const Assignment<T, kBuild>& at, const Site<kSide>& site,
                                Halo& halo) {
    const Problem& p = at.p;
    int visible[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      visible[h] = site.token[h] >= 0 && at.key_is_visible(site.token[h]) ? site.token[h] : -1;
    }
    OwnRows<T, kDim> keys, values;
    const auto hooks = at.hooks();
    PatchSums<T, kDim> d_key, d_value;
    const int first_head = at.head * p.group.value();

#pragma unroll 1
    for (int head = first_head; head < first_head + p.group.value(); ++head) {
      const auto source = at.queries_and_d_outputs(head);
      halo.start(source);
      if (head == first_head) {
        keys.take({at.rows(p.key, p.dim, at.head), visible});
        values.take({at.rows(p.value, p.value_dim, at.head), visible});
      }
      halo.finish(source, {visible[0] >= 0, visible[1] >= 0}, [&](const Step& step) {
        Tile weight = keys.template times<true>(step.rows, at.columns(p.dim));
        Tile d_logit =
            values.template times<true>(step.rows.shifted(kRowBytes), at.columns(p.value_dim));
        at.complete_dots(weight, d_logit);
        RowTail tails[4];
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const Shared tail = step.rows.columns[c] + 2 * kRowBytes;
          tails[c] = bit_cast<RowTail>(Words(shared_at<Words>(tail)));
        }
        hooks.specialized([&](const auto& hooks) {
#pragma unroll
          for (int i = 0; i < Tile::kSize; ++i) {
            const RowTail& tail = tails[Tile::column(i)];
            const float score = weight[i], logit = hooks.logit(score, step.bias[i]);
            const float softmax = hooks.weight(logit, tail.logsumexp, tail.lse_lo);
            weight[i] = step.sees(i) ? softmax : 0;
            const uint32_t seed = bit_cast<uint32_t>(tail.folded);
            const float kept = hooks.drops() ? hooks.dropout(seed, halo.slot(step, i)) : 1;
            d_logit[i] =
                hooks.slope(score)(hooks.d_logit(weight[i], kept * d_logit[i], tail.delta));
            weight[i] *= kept;
          }
        });
        d_key.add(d_logit, step.rows);
        d_value.add(weight, step.rows.shifted(kRowBytes));
      });
    }

    d_key.scale(0, hooks.scale), d_key.scale(1, hooks.scale);
    d_key.store(at.rows(p.d_key, p.dim, at.head), site.token, p.leak_flag);
    d_value.store(at.rows(p.d_value, p.value_dim, at.head), site.token, p.leak_flag);
  }
};

}  // namespace jaxknn::gpu
