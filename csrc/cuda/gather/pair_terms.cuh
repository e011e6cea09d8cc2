// The terms of dot_terms.cuh, if pairs have rows of their own or the score is additive:
//
//   score = sum of term(q, k + pair_key)      the value is v + pair_value
//   by key     d_pair_key = scale * ds * the term's derivative in k,  d_pair_value = p do
//              d_vector = scale * sum of ds * the term's derivative in the vector
//
// The pairs' gradients wait for the pass by key, because only that has the corrected delta.
// A pair's rows are gathered like a token's, with the same lanes. Both sides add the same terms in
// the same order, so they get the same bits. If there is room for PairDots, the pass by key takes
// those and reads no pair's rows.
#pragma once

#include "cuda/gather/dot_terms.cuh"

namespace jaxknn::gpu {

template <class L, Side kSide, bool kPlain>
class PairTerms : public PlacedTerms<L, kSide, kPlain> {
  using Base = PlacedTerms<L, kSide, kPlain>;
  using Base::at_, Base::is_empty_, Base::kByQuery, Base::left_, Base::place_;
  static constexpr bool kHasRows = L::kTerms != TermKind::kAdditive;

 public:
  using Real = typename L::Real;
  static constexpr bool kHasVector = L::kTerms != TermKind::kRows;

  JAXKNN_DEVICE PairTerms(const Place<L, kPlain>& at, Pass pass)
      : Base(at, pass, at.head),
        is_backward_(pass == Pass::kBackward),
        vector_(vector(0)),
        rows_(pass, {at.p.pair_key, at.rows(at.p.pair_key, at.p.dim, at.head)},
              {at.p.pair_value, at.rows(at.p.pair_value, at.p.value_dim, at.head)}),
        d_keys_(at.rows(at.p.d_pair_key, at.p.dim, at.head)),
        d_values_(at.rows(at.p.d_pair_value, at.p.value_dim, at.head)) {}

  JAXKNN_DEVICE void take(const Link& link) {
    this->find(link);
    if (reads_dots()) {
      this->read_dots();
    } else if (kHasRows) {
      rows_.take_first(this->filled_place(), at_.lanes);
    }
  }

  JAXKNN_DEVICE Real score(const OwnRow<L>& own, const Gathered<L>& others) {
    if (reads_dots()) return left_.of_key;
    if (kHasRows && is_backward_) rows_.take_second(at_.lanes);
    Real found;
    with_score([&](auto term) { found = sum(term, own, others); });
    return found;
  }
  JAXKNN_DEVICE Real d_weight(const OwnRow<L>& own, const Gathered<L>& others) const {
    return reads_dots() ? left_.of_value : sum(DotScore{}, own, others);
  }

  JAXKNN_DEVICE void add_values(Sum<L>& output, Real weight) {
    if (kHasRows) rows_.take_second(at_.lanes), rows_.add_to(output, weight);
  }
  JAXKNN_DEVICE void add_slopes(Sum<L>& sum, Real weight, const OwnRow<L>& own,
                                const Gathered<L>& others) const {
    add(sum, weight, own, others,
        [](const ScoreTerm<Real>& x) { return kByQuery ? x.by_query : x.by_key; });
  }
  JAXKNN_DEVICE void add_vector_slopes(Sum<L>& sum, Real weight, const OwnRow<L>& own,
                                       const Gathered<L>& others) const {
    if (kHasVector && at_.p.d_vector)
      add(sum, weight, own, others, [](const ScoreTerm<Real>& x) { return x.by_vector; });
  }

  JAXKNN_DEVICE void leave(const Job<L>& job, Real score, Real d_weight) const {
    if (has_dots())
      this->write_dots(job, {static_cast<float>(score), static_cast<float>(d_weight)});
    // Zeros for the empty slots, which no key has.
    if (!has_gradients() || !warp_any(place_ >= 0 && is_empty_)) return;
#pragma unroll
    for (int i = 0; i < L::kInFlight; ++i)
      store_gradients(job, shuffle_within<L::kInFlight>(is_empty_ ? place_ : -1, i), {}, {});
  }

  JAXKNN_DEVICE void write_gradients(const Job<L>& job, Real d_score, Real weight,
                                     const OwnRow<L>& key, const Gathered<L>& queries,
                                     const Gathered<L>& d_outputs) const {
    if (!has_gradients()) return;
#pragma unroll
    for (int i = 0; i < L::kInFlight; ++i) {
      Sum<L> d_key, d_value;
      add_link(d_key, shuffle_within<L::kInFlight>(d_score, i), i, key, queries,
               [](const ScoreTerm<Real>& x) { return x.by_key; });
      d_value.add(shuffle_within<L::kInFlight>(weight, i), d_outputs.fragment[i]);
      store_gradients(job, shuffle_within<L::kInFlight>(place_, i), d_key, d_value);
    }
  }

 private:
  JAXKNN_DEVICE bool has_dots() const { return kHasRows && at_.p.pair_dots; }
  JAXKNN_DEVICE bool reads_dots() const { return !kByQuery && has_dots(); }
  JAXKNN_DEVICE bool has_gradients() const {
    return kHasRows && (at_.p.d_pair_key || at_.p.d_pair_value);
  }

  JAXKNN_DEVICE void store_gradients(const Job<L>& job, int place, Sum<L> d_key,
                                     const Sum<L>& d_value) const {
    const Problem& p = at_.p;
    if (!job.active || place < 0) return;
    if (p.d_pair_key.data == p.d_pair_value.data)
      return d_key.take_away(-1, d_value), d_keys_.store(place, d_key);
    if (p.d_pair_key) d_keys_.store(place, d_key);
    if (p.d_pair_value) d_values_.store(place, d_value);
  }

  template <class Body>
  JAXKNN_DEVICE void with_score(Body body) const {
    if (!kHasVector || (kHasRows && !at_.p.vector)) return body(DotScore{});
    body(AdditiveScore<Real>{at_.p.negative_slope.template as<Real>()});
  }

  // This lane's part of an additive score's vector, or of a head-dim split `shift` columns on.
  JAXKNN_DEVICE Sum<L> vector(int shift) const {
    Sum<L> found;
    const Real* const all = at_.template data<const Real>(at_.p.vector);
    if (all) found.load(all + at_.head * at_.p.dim, at_.p.dim, L::first_column(at_.lanes) + shift);
    return found;
  }

  template <class Term>
  JAXKNN_DEVICE static ScoreTerm<Real> column(Term term, const Fragment<L>& own,
                                              const Fragment<L>& other, const Fragment<L>& pair,
                                              const Sum<L>& vector, int c) {
    const Real key = (kByQuery ? other : own)[c];
    return term((kByQuery ? own : other)[c], kHasRows ? key + pair[c] : key, vector.element[c]);
  }

  // Each lane gets the sum for its own link.
  template <class Term>
  JAXKNN_DEVICE Real sum(Term term, const OwnRow<L>& own, const Gathered<L>& others) const {
    const Lanes& lanes = at_.lanes;
    Real part[L::kInFlight] = {};
    const auto add_row = [&](int i, const auto&... rows) {
#pragma unroll
      for (int c = 0; c < L::kSize; ++c) part[i] += column(term, rows..., c).value;
    };
    if (is_whole<L>(lanes)) {
#pragma unroll
      for (int i = 0; i < L::kInFlight; ++i)
        add_row(i, own.fragment, others.fragment[i], rows_.fragment[i], vector_);
      return sum_for_own_link<L>(part, lanes);
    }
#pragma unroll 1
    for (int dim_split = 0; dim_split < lanes.dim_splits; ++dim_split) {
      const int shift = (dim_split - lanes.dim_split) * lanes.count * L::kSize;
      const Fragment<L> row = own.rows.load(own.token, shift);
      const Sum<L> its_vector = vector(shift);
#pragma unroll
      for (int i = 0; i < L::kInFlight; ++i)
        add_row(i, row, others.rows.load(others.token[i], shift),
                rows_.rows.load(rows_.token[i], shift), its_vector);
    }
    return sum_for_own_link<L>(part, lanes);
  }

  // An empty slot adds nothing, since the own row may hold NaN.
  template <class Pick>
  JAXKNN_DEVICE void add_link(Sum<L>& sum, Real weight, int i, const OwnRow<L>& own,
                              const Gathered<L>& others, Pick pick) const {
    if (others.token[i] < 0) return;
    with_score([&](auto term) {
#pragma unroll
      for (int c = 0; c < L::kSize; ++c)
        sum.element[c] += weight * pick(column(term, own.fragment, others.fragment[i],
                                               rows_.fragment[i], vector_, c));
    });
  }

  template <class Pick>
  JAXKNN_DEVICE void add(Sum<L>& sum, Real weight, const OwnRow<L>& own, const Gathered<L>& others,
                         Pick pick) const {
#pragma unroll
    for (int i = 0; i < L::kInFlight; ++i)
      add_link(sum, shuffle_within<L::kInFlight>(weight, i), i, own, others, pick);
  }

  const bool is_backward_;
  const Sum<L> vector_;
  PairRows<L> rows_;
  const Rows<L> d_keys_, d_values_;
};

}  // namespace jaxknn::gpu
