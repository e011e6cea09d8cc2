// The three bilinear steps, as kernels of the form described in attention.h.
#pragma once

#include "cpu/links.h"

namespace jaxknn::cpu {

template <class M>
struct Step : AllFeatures<typename M::Element> {
  using T = typename M::Element;

  Step(const Problem& p, int entry) : AllFeatures<T>(p, entry), p(p), pairs(p, p.pairs, entry) {}

  const Problem& p;
  const Pairs<T> pairs;
};

template <class M>
struct Scores {
  using T = typename M::Element;
  using Real = typename M::Real;
  static constexpr Side kSide = Side::kQueries;

  const Step<M> s;

  Scores(const Problem& p, int entry) : s(p, entry) {}

  template <class Row>
  void run(const Row& row, int token, int head, Real*) const {
    s.pairs.clear(token, row, head);
    for_each_links<M, kSide>(row, token, head, Pairs<T>(s.p, {}, 0), 0, [&](const auto& links) {
      const T* rows[kBlock];
      Real score[kBlock];
      links.point(s.key, s.p.group.quotient(head), rows);
      M::dots(s.query.row(token, head), rows, links.count, s.p.dim, score);
      for (int i = 0; i < links.count; ++i) s.pairs.store(token, links.slot[i], head, score[i]);
    });
  }
};

// The weighted sum, for each token on `kOwnSide`, of the rows on the other side.
template <class M, Side kOwnSide>
struct Aggregate {
  using T = typename M::Element;
  using Real = typename M::Real;
  static constexpr Side kSide = kOwnSide;
  static constexpr bool kByQuery = kSide == Side::kQueries;

  const Step<M> s;

  Aggregate(const Problem& p, int entry) : s(p, entry) {}

  template <class Row>
  void run(const Row& row, int token, int own_head, Real* sums) const {
    if (kByQuery && row.size == 1 && copy(link_at(row, 0), token, own_head)) return;
    const int members = kByQuery ? 1 : s.p.group.value();
    for (int head = own_head * members; head < (own_head + 1) * members; ++head) {
      for_each_links<M, kSide>(row, token, head, s.pairs, 0, [&](const auto& links) {
        const T* rows[kBlock];
        links.point(kByQuery ? s.key : s.query, kByQuery ? s.p.group.quotient(head) : head, rows);
        M::accumulate(sums, 1, links.number, rows, links.count, s.p.dim);
      });
    }
    M::flush((kByQuery ? s.query : s.key).row(token, own_head), 1, sums, s.p.dim);
  }

  // A `gather` has one slot of weight 1, which needs no sum.
  bool copy(const Link& link, int query, int head) const {
    if (link.token < 0 || s.pairs.load(query, link.slot, head) != 1) return false;
    const T* from = s.key.row(link.token, s.p.group.quotient(head));
    T* const to = s.query.row(query, head);
    for_each_columns<M>(
        s.p.dim, [&](auto count, int at) { std::memcpy(to + at, from + at, count * sizeof(T)); });
    return true;
  }
};

}  // namespace jaxknn::cpu
