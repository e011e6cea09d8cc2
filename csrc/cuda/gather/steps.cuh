// The three bilinear steps, as kernels of the form described in attention.cuh.
//
//   scores: s = q . k    aggregate: q = sum of w k    aggregate to keys: k = sum of w q
#pragma once

#include "cuda/gather/dots.cuh"
#include "cuda/gather/place.cuh"
#include "cuda/gather/splits.cuh"

namespace jaxknn::gpu {

template <class L>
struct Scores {
  using Real = typename L::Real;
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kLeanRegisters = 64;

  static RowSums results(const Problem&) { return {}; }

  template <bool kPlain, class ForEachJob>
  JAXKNN_DEVICE static void run(const Place<L, kPlain>& at, ForEachJob for_each_job) {
    const Problem& p = at.p;
    const auto queries = at.rows(p.query, p.dim, at.head);
    const auto keys = at.rows(p.key, p.dim, p.group.quotient(at.head)).hot();

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      const OwnRow<L> query(queries, token);
      const auto scores = at.template pairs_of<Real>(token);
      links.template for_each<L>([&](const Link& link) {
        Gathered<L> key(keys);
        gather<L>(link.token, at.lanes, key);
        const Real score = dot(query, key, at.lanes);
        if (job.writes_pairs() && link.slot >= 0) scores[link.slot] = link.token < 0 ? 0 : score;
      });
    });
  }
};

// The weighted sum, for each token on `kOwnSide`, of the rows on the other side.
template <class L, Side kOwnSide>
struct Aggregate {
  using Real = typename L::Real;
  static constexpr Side kSide = kOwnSide;
  static constexpr int kLeanRegisters = kSide == Side::kQueries ? 64 : 80;
  static constexpr bool kByQuery = kSide == Side::kQueries;

  static RowSums results(const Problem& p) { return {{kByQuery ? p.query : p.key}, {p.dim}}; }

  template <bool kPlain, class ForEachJob>
  JAXKNN_DEVICE static void run(const Place<L, kPlain>& at, ForEachJob for_each_job) {
    const Problem& p = at.p;
    const int members = kByQuery ? 1 : at.group();
    const int first_head = at.head * members;
    const auto queries = at.rows(p.query, p.dim, first_head);
    const auto keys = at.rows(p.key, p.dim, kByQuery ? p.group.quotient(at.head) : at.head);

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      Sum<L> sum;
#pragma unroll 1
      for (int member = 0; member < members; ++member) {
        const auto weights = at.pairs(first_head + member).template of<kSide>(token);
        const auto others = (kByQuery ? keys : queries).hot(member * p.dim);
        const auto read = [&](const Link& link) { return weights.template fetch<kSide>(link); };
        links.template for_each<L>(read, [&](Link link, Real fetched) {
          const Real weight = weights.number(fetched, link, 0);
          Gathered<L> rows(others);
          gather<L>(link.token, at.lanes, rows);
          rows.add_to(sum, weight);
        });
      }
      if (!job.active) return;
      if (job.record) return job.write(sum, p.dim);
      (kByQuery ? queries : keys).store(token, sum);
    });
  }
};

}  // namespace jaxknn::gpu
