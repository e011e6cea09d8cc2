// The products over one block of links, for a token on `kSide`: plain ones, or if pairs have rows
// of their own or the score is additive, those of cuda/gather/pair_terms.cuh.
//
// A query's sums are followed by those of any further columns.
#pragma once

#include "cpu/column_terms.h"

namespace jaxknn::cpu {

template <class M, Side kSide, bool kBare>
class PairTerms {
 public:
  using T = typename M::Element;
  using Real = typename M::Real;
  static constexpr bool kMayHaveColumns = !kBare && sizeof(T) <= 4;

  PairTerms(const Problem& p, const AllFeatures<T>& all, int entry, const Links<M>& links,
            int token, int head)
      : p_(p), links_(links), entry_(entry), token_(token), head_(head) {
    const int key_head = p.group.quotient(head);
    const int own = kByQuery ? head : key_head, other = kByQuery ? key_head : head;
    first_.own = (kByQuery ? all.query : all.key).row(token, own);
    const Features<T>& second = kByQuery ? all.d_output : all.value;  // none in a forward pass
    second_.own = second.data ? second.row(token, own) : nullptr;
    links.point(kByQuery ? all.key : all.query, other, first_.others);
    links.point(kByQuery ? all.value : all.d_output, other, second_.others);
    if (kBare || !p.has_pair_terms()) return;
    for (int i = 0; i < links.count; ++i) {
      first_.pairs[i] = pair_row(p.pair_key, p.dim, i);
      second_.pairs[i] = pair_row(p.pair_value, p.value_dim, i);
    }
    if (p.vector) vector_ = p.vector.at<const Real>(p.batch, entry) + head * p.dim;
  }

  void scores(Real* found) const {
    if (reads_dots()) return read_dots(&PairDots::of_key, found);
    if (!kBare && (p_.pair_key || p_.vector))
      return p_.with_score<Real>([&](auto term) { sum(term, first_, p_.dim, found); });
    M::dots(first_.own, first_.others, links_.count, p_.dim, found);
    if constexpr (kAddsColumns)
      columns(p_.key_columns).add_dots(p_.key_columns.rows, links_, found);
  }

  void d_weights(Real* found) const {
    if (reads_dots()) return read_dots(&PairDots::of_value, found);
    if (!kBare && p_.pair_value) return sum(DotScore{}, second_, p_.value_dim, found);
    M::dots(second_.own, second_.others, links_.count, p_.value_dim, found);
    if constexpr (kAddsColumns)
      columns(p_.value_columns).add_dots(p_.value_columns.d_rows, links_, found);
  }

  void leave_dots(const Real* of_keys, const Real* of_values, Real key_factor = 1) const {
    for (int i = 0; kMayHaveColumns && p_.pair_dots && i < links_.count; ++i)
      dots(i) = {static_cast<float>(key_factor * of_keys[i]), static_cast<float>(of_values[i])};
  }

  // By query the values, and by key the outputs' cotangents.
  void add_values(Real* sums, Real decay, const Real* weights) const {
    M::accumulate(sums, decay, weights, second_.others, links_.count, p_.value_dim);
    if (!kBare && kByQuery && p_.pair_value)
      M::accumulate(sums, 1, weights, second_.pairs, links_.count, p_.value_dim);
    if constexpr (kAddsColumns)
      columns(p_.value_columns).accumulate(sums + p_.value_dim, decay, weights, links_);
  }

  // Adds the scores' derivatives in the own row, times each link's weight.
  void add_slopes(Real* sums, const Real* weights) const {
    if (!kBare && p_.vector) return add(sums, weights, [](const auto& x) { return x.by_key; });
    M::accumulate(sums, 1, weights, first_.others, links_.count, p_.dim);
    if (!kBare && kByQuery && p_.pair_key)
      M::accumulate(sums, 1, weights, first_.pairs, links_.count, p_.dim);
    if constexpr (kAddsColumns)
      columns(p_.key_columns).accumulate(sums + p_.dim, 1, weights, links_);
  }
  void add_vector_slopes(Real* sums, const Real* weights) const {
    if (!kBare && p_.d_vector) add(sums, weights, [](const auto& x) { return x.by_vector; });
  }

  // By key.
  void write_gradients(Real scale, const Real* d_scores, const Real* weights) const {
    leave_dots(d_scores, weights, scale);
    if (kBare || (!p_.d_pair_key && !p_.d_pair_value)) return;
    const bool are_one = p_.d_pair_key.data == p_.d_pair_value.data;
    for (int i = 0; i < links_.count; ++i) {
      T* const d_key = pair_row(p_.d_pair_key, p_.dim, i);
      T* const d_value = pair_row(p_.d_pair_value, p_.value_dim, i);
      p_.with_score<Real>([&](auto term) {
        for_each_columns<M>(d_key ? p_.dim : 0, [&](auto count, int at) {
          constexpr int kCount = count;
          auto x = scale * d_scores[i] * column<kCount>(term, first_, i, at).by_key;
          if (are_one) x += weights[i] * load<kCount>(second_.others[i] + at);
          store<kCount>(d_key + at, x);
        });
      });
      for_each_columns<M>(d_value && !are_one ? p_.value_dim : 0, [&](auto count, int at) {
        constexpr int kCount = count;
        store<kCount>(d_value + at, weights[i] * load<kCount>(second_.others[i] + at));
      });
    }
  }

  // By query, for the empty slots, which no key has. A bias may empty any slot.
  template <class Row>
  static void clear_gradients(const Problem& p, int entry, const Row& row, int query, int head) {
    if (kBare || (!p.d_pair_key && !p.d_pair_value && !p.pair_dots)) return;
    for (int position = 0; position < row.size; ++position) {
      const Link link = link_at(row, position);
      if (link.slot < 0 || (link.token >= 0 && !p.bias)) continue;
      const int64_t pair = int64_t{query} * p.pair_stride + link.slot;
      for (const Operand* array : {&p.d_pair_key, &p.d_pair_value, &p.pair_dots}) {
        const int bytes = array->token_bytes / p.heads;
        if (*array) std::memset(array->at<char>(entry) + (pair * p.heads + head) * bytes, 0, bytes);
      }
    }
  }

 private:
  static constexpr bool kByQuery = kSide == Side::kQueries;
  static constexpr bool kAddsColumns = kMayHaveColumns && kByQuery;

  // The rows of a score, or of a weight's cotangent.
  struct Rows {
    const T *own, *others[kBlock], *pairs[kBlock];
  };

  // Link i's, among all pairs and heads.
  int64_t place(int i) const {
    const int64_t query = kByQuery ? token_ : links_.token[i];
    return (query * p_.pair_stride + links_.slot[i]) * p_.heads + head_;
  }
  T* pair_row(const Operand& array, int dim, int i) const {
    return array ? array.at<T>(p_.batch, entry_) + place(i) * dim : nullptr;
  }

  QueryColumns<T> columns(const FeatureColumns& side) const {
    return {p_, side, entry_, token_, head_};
  }
  PairDots& dots(int i) const { return p_.pair_dots.at<PairDots>(entry_)[place(i)]; }
  bool reads_dots() const { return kMayHaveColumns && !kByQuery && p_.pair_dots; }
  void read_dots(float PairDots::* which, Real* found) const {
    for (int i = 0; i < ceil_div(links_.count, M::kWidth) * M::kWidth; ++i)
      found[i] = i < links_.count ? dots(i).*which : 0;
  }

  template <int kCount, class Term>
  auto column(Term term, const Rows& rows, int i, int at) const {
    auto key = load<kCount>((kByQuery ? rows.others[i] : rows.own) + at);
    if (rows.pairs[i]) key += load<kCount>(rows.pairs[i] + at);
    const auto vector = std::is_same_v<Term, DotScore> ? key : load<kCount>(vector_ + at);
    return term(load<kCount>((kByQuery ? rows.own : rows.others[i]) + at), key, vector);
  }

  template <class Term>
  void sum(Term term, const Rows& rows, int dim, Real* found) const {
    for (int first = 0; first < links_.count; first += M::kWidth) {
      typename M::V sums[M::kWidth] = {};
      for (int i = 0; i < smaller(M::kWidth, links_.count - first); ++i) {
        typename M::V own = {};
        for_each_columns<M>(dim, [&](auto count, int at) {
          constexpr int kCount = count;
          const auto x = column<kCount>(term, rows, first + i, at).value;
          if constexpr (kCount == 1) {
            own[0] += x[0];
          } else {
            own += x;
          }
        });
        sums[i] = own;
      }
      store<M::kWidth>(found + first, sum_each(sums));
    }
  }

  // For an additive score.
  template <class Pick>
  void add(Real* sums, const Real* weights, Pick pick) const {
    const AdditiveScore<Real> term = {p_.negative_slope.as<Real>()};
    for_each_columns<M>(p_.dim, [&](auto count, int at) {
      constexpr int kCount = count;
      Vector<Real, kCount> sum = {};
      for (int i = 0; i < links_.count; ++i)
        sum += weights[i] * pick(column<kCount>(term, first_, i, at));
      store<kCount>(sums + at, load<kCount>(sums + at) + sum);
    });
  }

  const Problem& p_;
  const Links<M>& links_;
  const int entry_, token_, head_;
  Rows first_, second_;
  const Real* vector_ = nullptr;
};

}  // namespace jaxknn::cpu
