// The three bilinear steps, as kernels of the form described in attention.cuh.
#pragma once

#include "cuda/gather/dots.cuh"
#include "cuda/gather/links.cuh"

namespace jaxknn::gpu {

template <class L>
struct Scores {
  using Real = typename L::Real;
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kCount = L::kInFlight;
  static constexpr int kSums = 0;

  template <class ForEachToken>
  __device__ __forceinline__ static void run(const Place<L>& at, ForEachToken for_each_token) {
    const Problem& p = at.p;
    const auto queries = at.query_rows(p.query, p.dim, at.head);
    const auto keys = at.key_rows(p.key, p.dim, p.group.quotient(at.head));
    const auto scores = at.template pairs<Real>(p.pairs, at.head);

    for_each_token([](int) {}, [&](int token, const auto& row, bool active) {
      const OwnRow<L> query(queries, {token});
      for_each_links<kCount>(row, [&](const Links<kCount>& links) {
        Real score[kCount];
        dots(query, GatheredRows<L>(keys, links.token), at.lanes, score);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (links.token[i] < 0) score[i] = 0;
        }
        if (active && at.lanes.leads()) scores.scatter(token, links, score);
      });
    });
  }
};

// The weighted sum, for each token on `kOwnSide`, of the rows on the other side.
template <class L, Side kOwnSide>
struct Aggregate {
  using Real = typename L::Real;
  static constexpr Side kSide = kOwnSide;
  static constexpr int kCount = L::kInFlight;
  static constexpr int kSums = 1;

  template <class ForEachToken>
  __device__ __forceinline__ static void run(const Place<L>& at, ForEachToken for_each_token) {
    constexpr bool kByQuery = kSide == Side::kQueries;
    const Problem& p = at.p;
    const int members = kByQuery ? 1 : p.group.value();
    const int first_head = at.head * members;
    const auto queries = at.query_rows(p.query, p.dim, first_head);
    const auto keys = at.key_rows(p.key, p.dim, kByQuery ? p.group.quotient(at.head) : at.head);

    for_each_token([](int) {}, [&](int token, const auto& row, bool active) {
      Sum<L> sum;
#pragma unroll 1
      for (int member = 0; member < members; ++member) {
        const auto weights = at.template pairs<Real>(p.pairs, first_head + member);
        const auto others = kByQuery ? keys : queries.shifted(member * p.dim);
        for_each_links<kCount>(row, [&](Links<kCount> links) {
          Real weight[kCount];
          weights.template gather<kSide>(token, 0, links, weight);
          const GatheredRows<L> rows(others, links.token);
#pragma unroll
          for (int i = 0; i < kCount; ++i) sum.add(weight[i], rows.fragment[i]);
        });
      }
      if (active) (kByQuery ? queries : keys).store(token, sum);
    });
  }
};

}  // namespace jaxknn::gpu
