// A pool's maximum, and the two linear maps of its derivatives, as kernels of the form described in
// attention.h. A token has one head.
#pragma once

#include "common/pooling.h"
#include "cpu/steps.h"

namespace jaxknn::cpu {

template <class M>
struct Pool {
  using T = typename M::Element;
  using Real = typename M::Real;
  static constexpr Side kSide = Side::kQueries;

  const Step<M> s;
  const Features<int> winners;

  Pool(const Problem& p, int entry) : s(p, entry), winners(p, p.winners, entry, kSide, p.dim) {}

  template <class Row>
  void run(const Row& row, int token, int, Real* best) const {
    int* const slots = winners.data ? winners.row(token, 0) : nullptr;
    bool is_empty = true;
    for_each_links<M, kSide>(row, token, 0, s.pairs, 0, [&](const auto& links) {
      add(links, is_empty, best, slots);
      is_empty = false;
    });
    if (is_empty && slots) std::fill_n(slots, s.p.dim, -1);
    M::flush(s.query.row(token, 0), is_empty ? 1 : s.p.sign, best, s.p.dim);
  }

  void add(const Links<M>& links, bool is_empty, Real* best, int* slots) const {
    const Real sign = s.p.sign;
    const T* rows[kBlock];
    links.point(s.key, 0, rows);
    for_each_columns<M>(s.p.dim, [&](auto count, int at) {
      constexpr int kCount = count;
      using Slots = Vector<int, kCount>;
      auto top = is_empty ? sign * load<kCount>(rows[0] + at) : load<kCount>(best + at);
      Slots winner = is_empty || !slots ? Slots{} + links.slot[0] : load_bytes<Slots>(slots + at);
      for (int i = 0; i < links.count; ++i) {
        const auto x = sign * load<kCount>(rows[i] + at);
        const auto wins = beats(x, top);
        top = wins ? x : top;
        winner = __builtin_convertvector(wins, Slots) ? Slots{} + links.slot[i] : winner;
      }
      store<kCount>(best + at, top);
      if (slots) std::memcpy(slots + at, &winner, sizeof winner);
    });
  }
};

// The sum, for each token on `kOwnSide`, of the other side's numbers whose slot won.
template <class M, Side kOwnSide>
struct Pick {
  using T = typename M::Element;
  using Real = typename M::Real;
  static constexpr Side kSide = kOwnSide;
  static constexpr bool kByQuery = kSide == Side::kQueries;

  const Step<M> s;
  const Features<const int> winners;

  Pick(const Problem& p, int entry)
      : s(p, entry), winners(p, p.winners, entry, Side::kQueries, p.dim) {}

  template <class Row>
  void run(const Row& row, int token, int, Real* sums) const {
    for_each_links<M, kSide>(row, token, 0, s.pairs, 0,
                             [&](const auto& links) { add(links, token, sums); });
    M::flush((kByQuery ? s.query : s.key).row(token, 0), 1, sums, s.p.dim);
  }

  void add(const Links<M>& links, int token, Real* sums) const {
    const T* rows[kBlock];
    const int* slots[kBlock];
    links.point(kByQuery ? s.key : s.query, 0, rows);
    for (int i = 0; i < links.count; ++i)
      slots[i] = winners.row(kByQuery ? token : links.token[i], 0);
    for_each_columns<M>(s.p.dim, [&](auto count, int at) {
      constexpr int kCount = count;
      Vector<Real, kCount> sum = {}, none = {};
      for (int i = 0; i < links.count; ++i) {
        const auto won = load_bytes<Vector<int, kCount>>(slots[i] + at) == links.slot[i];
        const auto x = load<kCount>(rows[i] + at);
        sum += __builtin_convertvector(won, decltype(x < x)) ? x : none;
      }
      store<kCount>(sums + at, load<kCount>(sums + at) + sum);
    });
  }
};

}  // namespace jaxknn::cpu
