// Attention at a match, as gather kernels of the form described in gather/attention.cuh.
//
// A query goes over its slots twice: first for the four softmaxes' sums, and then for what they
// weigh. The backward pass starts from the inputs alone.
#pragma once

#include "cuda/gather/pieces.cuh"
#include "cuda/gather/place.cuh"
#include "cuda/match/metric.cuh"

namespace jaxknn::gpu {

// A thread's numbers for its first links, kept from one sweep for the next, which redoes the rest.
template <class L, class Numbers>
struct Recall {
  static constexpr int kSteps = 128 / sizeof(Numbers);

  static int bytes(int slots) { return smaller(slots / L::kInFlight, kSteps) * sizeof(Numbers); }

  // Every window has a multiple of four slots, so all lanes of a warp agree.
  __device__ __forceinline__ static bool has(int slot) { return slot < kSteps * L::kInFlight; }
  __device__ __forceinline__ static Numbers& at(int slot) {
    return shared_memory<Numbers>()[static_cast<uint32_t>(slot) / L::kInFlight * blockDim.x +
                                    threadIdx.x];
  }
};

// Four online softmaxes, each with a peak of its own, and the mean of a number under each.
template <class L>
struct Corners {
  using Real = typename L::Real;
  Real peak[kCorners] = {kLowest<Real>, kLowest<Real>, kLowest<Real>, kLowest<Real>};
  Real total[kCorners] = {}, mean[kCorners] = {};

  __device__ __forceinline__ void add(int corners, Real logit, Real number = 0) {
#pragma unroll
    for (int c = 0; c < kCorners; ++c) {
      const Real own = corners >> c & 1 ? logit : kMinusInfinity<Real>;
      const Real ratio = exponential(-fabs(own - peak[c]));
      const bool rises = own > peak[c];
      total[c] = rises ? fma(total[c], ratio, Real{1}) : total[c] + ratio;
      mean[c] = rises ? fma(mean[c], ratio, number) : fma(ratio, number, mean[c]);
      peak[c] = fmax(peak[c], own);
    }
  }

  // Joins the lanes' sums, and gives what turns a corner's exponentials into weights.
  template <bool kMeans>
  __device__ __forceinline__ void finish(const Spot<Real>& spot, Real (&factor)[kCorners]) {
#pragma unroll
    for (int c = 0; c < kCorners; ++c) {
      const Real top = over_links<L>(peak[c], [](Real a, Real b) { return fmax(a, b); });
      const Real decay = exponential(peak[c] - top), sum = sum_over_links<L>(decay * total[c]);
      const Real inverse = sum == 0 ? 0 : reciprocal(sum);
      if (kMeans) mean[c] = inverse * sum_over_links<L>(decay * mean[c]);
      peak[c] = top, factor[c] = spot.share(c) * inverse;
    }
  }
};

// One query's weights, or their cotangents.
template <class L, bool kPlain>
__device__ __forceinline__ auto weights_of(const Place<L, kPlain>& at, const Match& match,
                                           int& query) {
  const int head = match.heads.divide(query);
  return at.bias(at.p.pairs, head);
}

template <class L>
struct MatchForward {
  using Real = typename L::Real;
  using Kept = Recall<L, Real>;
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kLeanRegisters = 0;

  static RowSums results(const Problem& p) { return {{p.output}, {p.value_dim}}; }

  template <class ForEachJob>
  __device__ __forceinline__ static void run(const Place<L, false>& at, ForEachJob for_each_job) {
    const Problem& p = at.p;
    const auto queries = at.rows(p.query, p.dim, 0), outputs = at.rows(p.output, p.value_dim, 0);
    const auto keys = at.rows(p.key, p.dim, 0).hot();
    const auto values = at.rows(p.value, p.value_dim, 0).hot();
    const Real scale = at.scale();

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const Match& match = *links.row.match;
      const OwnRow<L> query(queries, token);
      const auto logit_of = [&](const Link& link) {
        Gathered<L> key(keys);
        gather<L>(link.token, at.lanes, key);
        return product(scale, score_of(match.metric, query, key, at.lanes));
      };

      Corners<L> corners;
#pragma unroll 1
      for (int slot = own_link<L>(); slot < match.slots; slot += L::kInFlight) {
        const Real logit = logit_of(link_at(links.row, slot));
        if (Kept::has(slot)) Kept::at(slot) = logit;
        corners.add(match.corners_of(slot), logit);
      }
      Real factor[kCorners];
      corners.template finish<false>(links.row.spot, factor);

      int true_query = token;
      const auto weights = weights_of(at, match, true_query);
      Sum<L> output;
#pragma unroll 1
      for (int slot = own_link<L>(); slot < match.slots; slot += L::kInFlight) {
        const Link link = link_at(links.row, slot);
        const Real logit = Kept::has(slot) ? Kept::at(slot) : logit_of(link);
        Gathered<L> value(values);
        gather<L>(link.token, at.lanes, value);
        const int members = match.corners_of(slot);
        Real weight = 0;
#pragma unroll
        for (int c = 0; c < kCorners; ++c) {
          if (members >> c & 1) weight += factor[c] * exponential(logit - corners.peak[c]);
        }
        if (job.writes_pairs()) weights.write(true_query, link, weight);
        value.add_to(output, weight);
      }
      if (job.active) outputs.store(token, output);
    });
  }
};

template <class L>
struct MatchBackwardByQuery {
  using Real = typename L::Real;
  struct alignas(2 * sizeof(Real)) Numbers {
    Real score, d_weight;
  };
  using Kept = Recall<L, Numbers>;
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kLeanRegisters = 0;

  static RowSums results(const Problem& p) { return {{p.d_query}, {p.dim}}; }

  template <class ForEachJob>
  __device__ __forceinline__ static void run(const Place<L, false>& at, ForEachJob for_each_job) {
    const Problem& p = at.p;
    const auto queries = at.rows(p.query, p.dim, 0), d_queries = at.rows(p.d_query, p.dim, 0);
    const auto d_outputs = at.rows(p.d_output, p.value_dim, 0);
    const auto keys = at.rows(p.key, p.dim, 0).hot();
    const auto values = at.rows(p.value, p.value_dim, 0).hot();
    const Real scale = at.scale();

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const Match& match = *links.row.match;
      const OwnRow<L> query(queries, token), d_output(d_outputs, token);
      int true_query = token;
      const auto d_weights = weights_of(at, match, true_query);
      const auto numbers_of = [&](Link link) {
        const Real fetched = d_weights.template fetch<kSide>(true_query, link);
        Gathered<L> key(keys), value(values);
        gather<L>(link.token, at.lanes, key, value);
        return Numbers{score_of(match.metric, query, key, at.lanes),
                       dot(d_output, value, at.lanes) + d_weights.number(fetched)};
      };

      Corners<L> corners;
#pragma unroll 1
      for (int slot = own_link<L>(); slot < match.slots; slot += L::kInFlight) {
        const Numbers numbers = numbers_of(link_at(links.row, slot));
        if (Kept::has(slot)) Kept::at(slot) = numbers;
        corners.add(match.corners_of(slot), product(scale, numbers.score), numbers.d_weight);
      }
      Real factor[kCorners];
      corners.template finish<true>(links.row.spot, factor);

      Sum<L> d_query;
      ScaleShare<Real> d_scale;
#pragma unroll 1
      for (int slot = own_link<L>(); slot < match.slots; slot += L::kInFlight) {
        const Link link = link_at(links.row, slot);
        const Numbers numbers = Kept::has(slot) ? Kept::at(slot) : numbers_of(link);
        Gathered<L> key(keys);
        gather<L>(link.token, at.lanes, key);
        const int members = match.corners_of(slot);
        Real weight = 0, d_logit = 0;
#pragma unroll
        for (int c = 0; c < kCorners; ++c) {
          const Real term =
              factor[c] * exponential(product(scale, numbers.score) - corners.peak[c]);
          if (members >> c & 1)
            weight += term, d_logit += term * (numbers.d_weight - corners.mean[c]);
        }
        d_scale.add(weight, d_logit, numbers.score);
        add_slopes(match.metric, query, key, numbers.score, d_logit, d_query);
      }
      if (p.d_scale) d_scale = sum_over_links<L>(d_scale);
      if (!job.active) return;
      d_query.scale(scale);
      d_queries.store(token, d_query);
      if (!at.lanes.leads()) return;

      CornerTerms<Real> terms;
#pragma unroll
      for (int c = 0; c < kCorners; ++c) {
        terms.offset[c] = corners.peak[c] - logarithm(factor[c]), terms.delta[c] = corners.mean[c];
      }
      p.row_terms.at<CornerTerms<Real>>(at.entry)[token] = terms;
      match.cells.at<int>(at.entry)[token] = links.row.cell();
      links.row.spot.write_gradient(corners.mean,
                                    match.d_centers.at<Real>(at.entry) + 2 * int64_t{token});
      if (p.d_scale) p.d_scale.at<Real>(at.entry)[token] = d_scale.total();
    });
  }
};

template <class L>
struct MatchBackwardByKey {
  using Real = typename L::Real;
  static constexpr Side kSide = Side::kKeys;
  static constexpr int kLeanRegisters = 0;

  static RowSums results(const Problem& p) { return {{p.d_key, p.d_value}, {p.dim, p.value_dim}}; }

  template <class ForEachJob>
  __device__ __forceinline__ static void run(const Place<L, false>& at, ForEachJob for_each_job) {
    const Problem& p = at.p;
    const auto keys = at.rows(p.key, p.dim, 0), values = at.rows(p.value, p.value_dim, 0);
    const auto d_keys = at.rows(p.d_key, p.dim, 0), d_values = at.rows(p.d_value, p.value_dim, 0);
    const auto queries = at.rows(p.query, p.dim, 0).hot();
    const auto d_outputs = at.rows(p.d_output, p.value_dim, 0).hot();
    const auto* all_terms = p.row_terms.at<const CornerTerms<Real>>(at.entry);
    const Real scale = at.scale();

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const Match& match = *links.row.match;
      // What a key that no query sees holds must not matter.
      const int own = links.size > 0 ? token : -1;
      const OwnRow<L> key(keys, own), value(values, own);
      Sum<L> d_key, d_value;
      links.template for_each<L>(
          [](const Link&) { return 0; },
          [&](const Link& link, int) {
            int true_query = larger(link.token, 0);
            const CornerTerms<Real> terms = all_terms[true_query];
            const auto d_weights = weights_of(at, match, true_query);
            const Real fetched = d_weights.template fetch<Side::kQueries>(true_query, link);
            Gathered<L> query(queries), d_output(d_outputs);
            gather<L>(link.token, at.lanes, query, d_output);
            const Real score = score_of(match.metric, key, query, at.lanes);
            const Real d_weight = dot(value, d_output, at.lanes) + d_weights.number(fetched);
            const int members = link.token < 0 ? 0 : match.corners_of(link.slot);
            Real weight = 0, d_logit = 0;
#pragma unroll
            for (int c = 0; c < kCorners; ++c) {
              const Real term = exponential(product(scale, score) - terms.offset[c]);
              if (members >> c & 1) weight += term, d_logit += term * (d_weight - terms.delta[c]);
            }
            add_slopes(match.metric, key, query, score, d_logit, d_key);
            d_output.add_to(d_value, weight);
          });

      if (!job.active) return;
      d_key.scale(scale);
      if (job.record) return job.write(d_key, p.dim, d_value, p.value_dim);
      d_keys.store(token, d_key);
      d_values.store(token, d_value);
    });
  }
};

}  // namespace jaxknn::gpu
