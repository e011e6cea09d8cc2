// Fused attention, a patch at a time. A kernel is built for one batch entry.
#pragma once

#include <algorithm>

#include "common/bias_parts.h"
#include "cpu/attention.h"
#include "cpu/patches.h"
#include "cpu/rows.h"
#include "cpu/workers.h"

namespace jaxknn::cpu {

template <class M, Side kOwnSide>
struct PatchKernel : Attention<M> {
  using Real = typename M::Real;
  using V = typename M::V;
  static constexpr Side kSide = kOwnSide;
  static constexpr bool kByQuery = kSide == Side::kQueries;

  PatchKernel(const Problem& p, int offsets, int entry)
      : Attention<M>(p, entry),
        offsets(offsets),
        first(kByQuery ? this->key : this->query),
        second(kByQuery ? this->value : this->d_output),
        own_first(p.dim),
        own_second(p.value_dim),
        first_sums(p.dim),
        second_sums(p.value_dim) {}

  const Real* bias_of(int head) const {
    const Problem& p = this->p;
    return p.bias ? p.bias.at<const Real>(p.batch, this->entry) + int64_t{head} * offsets : nullptr;
  }

  // GCC would take a 64-byte comparison lane by lane if it were passed on, or met another.
  V logits(V scores, V bias) const {
    return bias == kMinusInfinity<Real> ? bias : this->hooks.logit(scores, bias);
  }
  V weights(V scores, V bias, V logsumexp, V lse_lo) const {
    const V shifted = this->hooks.logit(scores, bias) - logsumexp - lse_lo;
    return this->hooks.weight(bias == kMinusInfinity<Real> ? bias : shifted, Real{0});
  }
  // A weight of 0 hides a NaN.
  V d_logits(V weights, V d_weights, V delta) const {
    return weights == 0 ? weights : this->hooks.d_logit(weights, d_weights, delta);
  }

  // Applies dropout to a vector for each met token.
  void drop(Patch<M, kSide>& patch, const Met<M>& met, int head, V* numbers) const {
    if (!this->hooks.drops()) return;
    const auto seed_of = [&](int query) { return this->seeds[this->row_of(query, head)]; };
    typename M::Words seeds = {}, slots = patch.own_slot_parts();
    for (int lane = 0; kByQuery && lane < M::kWidth; ++lane)
      seeds[lane] = seed_of(larger(patch.token[lane], 0));
    for (int i = 0; i < met.count; ++i) {
      numbers[i] *= this->hooks.template dropout<V>(
          kByQuery ? seeds : seeds + seed_of(met.token[i]), slots + patch.slot_parts(met, i));
    }
  }

  const int offsets;  // in a head's position bias
  // The first are as wide as the key, and the second as the value.
  MetRows<M> first, second;
  Columns<M> own_first, own_second, first_sums, second_sums;
  Real* bias_sums = nullptr;  // this task's part of the bias's gradient, [heads, offsets]
};

template <class M>
struct PatchForward : PatchKernel<M, Side::kQueries> {
  using Real = typename M::Real;
  using V = typename M::V;
  using PatchKernel<M, Side::kQueries>::PatchKernel;

  void run(Patch<M, Side::kQueries>& patch, int head) {
    auto& k = *this;
    k.own_first.read(k.query, patch.token, head);
    V row_max = kLowest<Real> + V{}, row_sum = {};
    patch.for_each_met(
        k.bias_of(head), [](int) { return true; },
        [&](const Met<M>& met) {
          V x[kBlock], top = row_max, sum = {};
          k.first.point(met, k.p.group.quotient(head));
          k.first.dots(k.own_first, x);
          for (int i = 0; i < met.count; ++i)
            x[i] = k.logits(x[i], met.bias[i]), top = x[i] > top ? x[i] : top;
          for (int i = 0; i < met.count; ++i) sum += x[i] = k.hooks.weight(x[i], top);
          const V decay = Math::exp(row_max - top);
          row_sum = decay * row_sum + sum, row_max = top;
          k.drop(patch, met, head, x);
          k.second.point(met, k.p.group.quotient(head));
          k.second.accumulate(k.second_sums, decay, x);
        });
    k.second_sums.flush(k.output, patch.token, head,
                        RowSoftmax<Math, V>{row_max, row_sum}.normalizer());
    for (int lane = 0; lane < M::kWidth; ++lane) {
      if (patch.token[lane] >= 0) k.save(patch.token[lane], head, {row_max[lane], row_sum[lane]});
    }
  }
};

template <class M>
struct PatchBackwardByQuery : PatchKernel<M, Side::kQueries> {
  using T = typename M::Element;
  using Real = typename M::Real;
  using V = typename M::V;

  Columns<M> mean_key;

  PatchBackwardByQuery(const Problem& p, int offsets, int entry)
      : PatchKernel<M, Side::kQueries>(p, offsets, entry),
        mean_key(kCorrectsDelta<T> ? p.dim : 0) {}

  void run(Patch<M, Side::kQueries>& patch, int head) {
    auto& k = *this;
    const Problem& p = k.p;
    k.own_second.read(k.d_output, patch.token, head);
    k.second_sums.read(k.output, patch.token, head);
    const V along = k.own_second.dots(k.second_sums);
    k.own_first.read(k.query, patch.token, head);
    V logsumexp = {}, lse_lo = {}, delta = {}, excess = {};
    LogitSums<V> row_sums = {{}, {}, {}};
    for (int lane = 0; lane < M::kWidth; ++lane) {
      if (patch.token[lane] < 0) continue;
      const RowTerms<Real> terms = k.start_backward(patch.token[lane], head, along[lane]);
      logsumexp[lane] = terms.logsumexp, delta[lane] = terms.delta;
      lse_lo[lane] = k.lse_lo[k.row_of(patch.token[lane], head)];
    }
    patch.for_each_met(
        k.bias_of(head), [](int) { return true; },
        [&](const Met<M>& met) {
          V score[kBlock], d_score[kBlock], sloped[kBlock];
          k.second.point(met, p.group.quotient(head)), k.second.dots(k.own_second, d_score);
          k.first.point(met, p.group.quotient(head)), k.first.dots(k.own_first, score);
          k.drop(patch, met, head, d_score);
          for (int i = 0; i < met.count; ++i) {
            const V weight = k.weights(score[i], met.bias[i], logsumexp, lse_lo);
            const V d_logit = k.d_logits(weight, d_score[i], delta);
            const auto slope = k.hooks.slope(score[i]);
            d_score[i] = slope(d_logit), sloped[i] = slope(weight);
            if (kCorrectsDelta<T> || p.d_scale)
              row_sums.add(weight, d_logit, slope(weight > 0 ? score[i] : V{}));
            if (!k.bias_sums) continue;
            Real* const sums = k.bias_sums + int64_t{head} * k.offsets;
            JAXKNN_UNROLL_ALL
            for (int lane = 0; lane < M::kWidth; ++lane) {
              if (met.bias[i][lane] != kMinusInfinity<Real>)
                sums[met.entry[i][lane]] += d_logit[lane];
            }
          }
          k.first.accumulate(k.first_sums, 1 + V{}, d_score);
          if (kCorrectsDelta<T>) k.first.accumulate(mean_key, 1 + V{}, sloped);
        });
    for (int lane = 0; lane < M::kWidth; ++lane) {
      if (patch.token[lane] < 0) continue;
      excess[lane] =
          k.finish_backward(patch.token[lane], head, {logsumexp[lane], delta[lane]},
                            LogitSums<Real>{row_sums.excess[lane], row_sums.by_score[lane],
                                            row_sums.mean_score[lane]});
    }
    if (kCorrectsDelta<T>) k.first_sums.take_away(excess, mean_key);
    k.first_sums.flush({p, p.d_query, k.entry, Side::kQueries, p.dim}, patch.token, head,
                       k.hooks.scale + V{});
  }
};

template <class M>
struct PatchBackwardByKey : PatchKernel<M, Side::kKeys> {
  using Real = typename M::Real;
  using V = typename M::V;
  using PatchKernel<M, Side::kKeys>::PatchKernel;

  void run(Patch<M, Side::kKeys>& patch, int key_head) {
    auto& k = *this;
    const Problem& p = k.p;
    const auto* row_terms = p.row_terms.at<const RowTerms<Real>>(k.entry);
    k.own_first.read(k.key, patch.token, key_head);
    k.own_second.read(k.value, patch.token, key_head);
    for (int head = key_head * p.group.value(); head < (key_head + 1) * p.group.value(); ++head) {
      // A query that sees no key may hold anything.
      const auto has_keys = [&](int query) {
        return row_terms[k.row_of(query, head)].logsumexp != kMinusInfinity<Real>;
      };
      patch.for_each_met(k.bias_of(head), has_keys, [&](const Met<M>& met) {
        V weight[kBlock], d_logit[kBlock];
        k.second.point(met, head), k.second.dots(k.own_second, d_logit);
        k.first.point(met, head), k.first.dots(k.own_first, weight);
        k.drop(patch, met, head, d_logit);
        for (int i = 0; i < met.count; ++i) {
          const int64_t row = k.row_of(met.token[i], head);
          const V lse_lo = V{} + k.lse_lo[row];
          const V score = weight[i];
          weight[i] = k.weights(score, met.bias[i], V{} + row_terms[row].logsumexp, lse_lo);
          d_logit[i] =
              k.hooks.slope(score)(k.d_logits(weight[i], d_logit[i], V{} + row_terms[row].delta));
        }
        k.drop(patch, met, head, weight);
        k.first.accumulate(k.first_sums, 1 + V{}, d_logit);
        k.second.accumulate(k.second_sums, 1 + V{}, weight);
      });
    }
    k.first_sums.flush({p, p.d_key, k.entry, Side::kKeys, p.dim}, patch.token, key_head,
                       k.hooks.scale + V{});
    k.second_sums.flush({p, p.d_value, k.entry, Side::kKeys, p.value_dim}, patch.token, key_head,
                        1 + V{});
  }
};

// Each task takes a part of one batch entry's patches, and sums its own part of a bias's gradient.
template <class Target, template <class> class KernelOf, class M>
void run_patch_kernel(Problem p, const Geometry& geometry, bool sums_bias, const Workers& workers) {
  using Kernel = KernelOf<M>;
  using Real = typename M::Real;
  const Patching patching = cut_into_patches(geometry, p, Kernel::kSide, M::kWidth);
  const int patches = std::visit([](const auto& kind) { return kind.count; }, patching);
  const int slots = std::visit([](const auto& kind) { return kind.slots; }, patching);
  const int offsets = p.bias ? std::get<Window>(geometry).offsets : 0;
  const int heads = Kernel::kByQuery ? p.heads : p.key_heads;
  const double work = 1.0 * p.queries * slots * p.heads * p.dim / (1 << 19);
  int parts = static_cast<int>(clamp<double>(work, 1, patches));
  if (sums_bias) parts = BiasParts(p, offsets, smaller(parts, 256)).count;
  const int64_t size = sums_bias ? int64_t{p.heads} * offsets : 0;
  Real* const sums = reinterpret_cast<Real*>(p.workspace.data);

  workers.run(int64_t{p.batch.size} * parts, [&](int64_t task) {
    Target::run([&] {
      Kernel kernel(p, offsets, static_cast<int>(task / parts));
      if (sums_bias) std::fill_n(kernel.bias_sums = sums + task * size, size, 0);
      const auto bound = [&](int64_t part) { return static_cast<int>(part * patches / parts); };
      for (int i = bound(task % parts), end = bound(task % parts + 1); i < end; ++i) {
        Patch<M, Kernel::kSide> patch(patching, p.batch, kernel.entry, i);
        for (int head = 0; head < heads; ++head) kernel.run(patch, head);
      }
    });
  });
  if (!sums_bias) return;
  workers.run(p.batch.size, [&](int64_t entry) {
    std::vector<double> whole(size);
    for (int64_t task = entry * parts; task < (entry + 1) * parts; ++task) {
      for (int64_t i = 0; i < size; ++i) whole[i] += sums[task * size + i];
    }
    std::copy(whole.begin(), whole.end(), p.d_position_bias.at<Real>(static_cast<int>(entry)));
  });
}

template <class Target, class T>
void run_patch_pass(Pass pass, const Problem& p, const Geometry& geometry, const Workers& workers) {
  using M = RowMath<T, Target::kVectorBytes>;
  if (pass == Pass::kForward)
    return run_patch_kernel<Target, PatchForward, M>(p, geometry, false, workers);
  run_patch_kernel<Target, PatchBackwardByQuery, M>(p, geometry,
                                                    static_cast<bool>(p.d_position_bias), workers);
  if (p.d_key) run_patch_kernel<Target, PatchBackwardByKey, M>(p, geometry, false, workers);
}

}  // namespace jaxknn::cpu
