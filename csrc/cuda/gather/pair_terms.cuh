// What attention.cuh does differently if pairs have rows of their own, or the score is additive:
//
//   score = sum of term(q, k + pair_key)      the value is v + pair_value
//   by key     d_pair_key = scale * ds * the term's derivative in k,  d_pair_value = p do
//              d_vector = scale * sum of ds * the term's derivative in the vector
//
// The pairs' gradients wait for the pass by key, because only that has the corrected delta.
// A pair's rows are gathered like a token's, with the same lanes. Both sides add the same terms in
// the same order, so they get the same bits.
#pragma once

#include "cuda/gather/dots.cuh"
#include "cuda/gather/place.cuh"

namespace jaxknn::gpu {

// One step's links in flight, for a token on `kSide`. `own` and `others` are queries and keys.
template <class L, Side kSide, bool kPlain, bool kApplies = L::kHasPairTerms>
class PairTerms {
 public:
  using Real = typename L::Real;

  JAXKNN_DEVICE PairTerms(const Place<L, kPlain>& at, const Sum<L>& vector, const OwnRow<L>& own,
                          const Gathered<L>& others, const Link& link)
      : at_(at),
        vector_(vector),
        own_(own),
        others_(others),
        keys_(at.rows(at.p.pair_key, at.p.dim, at.head)),
        values_(at.rows(at.p.pair_value, at.p.value_dim, at.head)) {
    const uint32_t query = kByQuery ? own.token : link.token;
    place_ = link.slot < 0 ? -1 : static_cast<int>(query * at.p.pair_stride + link.slot);
    const int seen = link.token < 0 ? -1 : place_;
    gather<L>(at.p.pair_key ? seen : -1, at.lanes, keys_);
    gather<L>(at.p.pair_value ? seen : -1, at.lanes, values_);  // from L1, if they are the same
  }

  // This lane's part of an additive score's vector, or of a head-dim split `shift` columns on.
  JAXKNN_DEVICE static Sum<L> vector(const Place<L, kPlain>& at, int shift = 0) {
    Sum<L> found;
    const Real* const all = at.template data<const Real>(at.p.vector);
    if (all) found.load(all + at.head * at.p.dim, at.p.dim, L::first_column(at.lanes) + shift);
    return found;
  }

  JAXKNN_DEVICE Real score() const {
    Real found;
    at_.p.template with_score<Real>([&](auto term) { found = sum(term, own_, others_, keys_); });
    return found;
  }

  // From the outputs' cotangents and the values.
  JAXKNN_DEVICE Real d_weight(const OwnRow<L>& own, const Gathered<L>& others) const {
    return sum(DotScore{}, own, others, values_);
  }

  JAXKNN_DEVICE void add_values(Sum<L>& output, Real weight) const {
    if (at_.p.pair_value) values_.add_to(output, weight);
  }

  // Adds the scores' derivatives in the own row, times each link's weight.
  JAXKNN_DEVICE void add_slopes(Sum<L>& sum, Real weight) const {
    add(sum, weight, [](const ScoreTerm<Real>& x) { return kByQuery ? x.by_query : x.by_key; });
  }
  JAXKNN_DEVICE void add_vector_slopes(Sum<L>& sum, Real weight) const {
    if (at_.p.d_vector) add(sum, weight, [](const ScoreTerm<Real>& x) { return x.by_vector; });
  }

  // By query, for the empty slots, which no key has.
  JAXKNN_DEVICE void clear_gradients(bool active) const {
    if (!at_.p.d_pair_key && !at_.p.d_pair_value) return;
#pragma unroll
    for (int i = 0; i < L::kInFlight; ++i) {
      const int place = shuffle_within<L::kInFlight>(place_, i);
      if (active && place >= 0 && others_.token[i] < 0) store_gradients(place, {}, {});
    }
  }

  // By key.
  JAXKNN_DEVICE void write_gradients(bool active, Real d_score, Real weight,
                                     const Gathered<L>& d_outputs) const {
    const Problem& p = at_.p;
    if (!p.d_pair_key && !p.d_pair_value) return;
#pragma unroll
    for (int i = 0; i < L::kInFlight; ++i) {
      const int place = shuffle_within<L::kInFlight>(place_, i);
      Sum<L> d_key, d_value;
      add_link(d_key, d_score, i, [](const ScoreTerm<Real>& x) { return x.by_key; });
      const Real own_weight = shuffle_within<L::kInFlight>(weight, i);
      if (!active || others_.token[i] < 0) continue;
      d_value.add(own_weight, d_outputs.fragment[i]);
      store_gradients(place, d_key, d_value);
    }
  }

 private:
  static constexpr bool kByQuery = kSide == Side::kQueries;

  JAXKNN_DEVICE void store_gradients(int place, Sum<L> d_key, const Sum<L>& d_value) const {
    const Problem& p = at_.p;
    const bool are_one = p.d_pair_key.data == p.d_pair_value.data;
    if (are_one) d_key.take_away(-1, d_value);
    if (p.d_pair_key) at_.rows(p.d_pair_key, p.dim, at_.head).store(place, d_key);
    if (p.d_pair_value && !are_one)
      at_.rows(p.d_pair_value, p.value_dim, at_.head).store(place, d_value);
  }

  template <class Term>
  JAXKNN_DEVICE static ScoreTerm<Real> column(Term term, const Fragment<L>& own,
                                              const Fragment<L>& other, const Fragment<L>& pair,
                                              const Sum<L>& vector, int c) {
    return term((kByQuery ? own : other)[c], (kByQuery ? other : own)[c] + pair[c],
                vector.element[c]);
  }

  // Each lane gets the sum for its own link.
  template <class Term>
  JAXKNN_DEVICE Real sum(Term term, const OwnRow<L>& own, const Gathered<L>& others,
                         const Gathered<L>& pairs) const {
    const Lanes& lanes = at_.lanes;
    Real part[L::kInFlight] = {};
    const auto add_row = [&](int i, const auto&... rows) {
#pragma unroll
      for (int c = 0; c < L::kSize; ++c) part[i] += column(term, rows..., c).value;
    };
    if (is_whole<L>(lanes)) {
#pragma unroll
      for (int i = 0; i < L::kInFlight; ++i)
        add_row(i, own.fragment, others.fragment[i], pairs.fragment[i], vector_);
      return sum_for_own_link<L>(part, lanes);
    }
#pragma unroll 1
    for (int dim_split = 0; dim_split < lanes.dim_splits; ++dim_split) {
      const int shift = (dim_split - lanes.dim_split) * lanes.count * L::kSize;
      const Fragment<L> row = own.rows.load(own.token, shift);
      const Sum<L> its_vector = vector(at_, shift);
#pragma unroll
      for (int i = 0; i < L::kInFlight; ++i)
        add_row(i, row, others.rows.load(others.token[i], shift),
                pairs.rows.load(pairs.token[i], shift), its_vector);
    }
    return sum_for_own_link<L>(part, lanes);
  }

  // An empty slot adds nothing, since the own row may hold NaN.
  template <class Pick>
  JAXKNN_DEVICE void add_link(Sum<L>& sum, Real own_weight, int i, Pick pick) const {
    const Real weight = shuffle_within<L::kInFlight>(own_weight, i);
    if (others_.token[i] < 0) return;
    at_.p.template with_score<Real>([&](auto term) {
#pragma unroll
      for (int c = 0; c < L::kSize; ++c)
        sum.element[c] += weight * pick(column(term, own_.fragment, others_.fragment[i],
                                               keys_.fragment[i], vector_, c));
    });
  }

  template <class Pick>
  JAXKNN_DEVICE void add(Sum<L>& sum, Real weight, Pick pick) const {
#pragma unroll
    for (int i = 0; i < L::kInFlight; ++i) add_link(sum, weight, i, pick);
  }

  const Place<L, kPlain>& at_;
  const Sum<L>& vector_;
  const OwnRow<L>& own_;
  const Gathered<L>& others_;
  Gathered<L> keys_, values_;  // the pairs' own
  int place_;                  // of this lane's link among the pairs, even if a bias hides it
};

// The same for a plain dot product.
template <class L, Side kSide, bool kPlain>
class PairTerms<L, kSide, kPlain, false> {
 public:
  using Real = typename L::Real;

  JAXKNN_DEVICE PairTerms(const Place<L, kPlain>& at, const Sum<L>&, const OwnRow<L>& own,
                          const Gathered<L>& others, const Link&)
      : lanes_(at.lanes), own_(own), others_(others) {}

  JAXKNN_DEVICE static Sum<L> vector(const Place<L, kPlain>&) { return {}; }
  JAXKNN_DEVICE Real score() const { return dot(own_, others_, lanes_); }
  JAXKNN_DEVICE Real d_weight(const OwnRow<L>& own, const Gathered<L>& others) const {
    return dot(own, others, lanes_);
  }
  JAXKNN_DEVICE void add_values(Sum<L>&, Real) const {}
  JAXKNN_DEVICE void add_slopes(Sum<L>& sum, Real weight) const { others_.add_to(sum, weight); }
  JAXKNN_DEVICE void add_vector_slopes(Sum<L>&, Real) const {}
  JAXKNN_DEVICE void clear_gradients(bool) const {}
  JAXKNN_DEVICE void write_gradients(bool, Real, Real, const Gathered<L>&) const {}

 private:
  const Lanes& lanes_;
  const OwnRow<L>& own_;
  const Gathered<L>& others_;
};

}  // namespace jaxknn::gpu
