// A pair's score and value in attention.cuh: here a plain dot product, and the key's value.
//
// A thread has one such object. It calls `start` for each of its tokens, which are on `kSide`, and
// `take` for each step's links in flight. `own` and `others` are the rows of that token and of
// those links. A backward pass asks for `d_weight` before the `score`.
#pragma once

#include "cuda/gather/dots.cuh"
#include "cuda/gather/place.cuh"
#include "cuda/gather/splits.cuh"

namespace jaxknn::gpu {

template <class L, Side kSide, bool kPlain>
class DotTerms {
 public:
  using Real = typename L::Real;
  using Sums = Sum<L>;  // of a query's row
  static constexpr bool kHasVector = false;

  JAXKNN_DEVICE DotTerms(const Place<L, kPlain>& at, Pass) : at_(at) {}

  JAXKNN_DEVICE void start(int token, int) { token_ = token; }
  JAXKNN_DEVICE void take(const Link&) {}

  JAXKNN_DEVICE Real score(const OwnRow<L>& own, const Gathered<L>& others) const {
    return dot(own, others, at_.lanes);
  }
  // From the outputs' cotangents and the values.
  JAXKNN_DEVICE Real d_weight(const OwnRow<L>& own, const Gathered<L>& others) const {
    return dot(own, others, at_.lanes);
  }

  // Adds the scores' derivatives in the own row, times each link's weight.
  JAXKNN_DEVICE void add_slopes(Sum<L>& sum, Real weight, const OwnRow<L>&,
                                const Gathered<L>& others) const {
    others.add_to(sum, weight);
  }

  // What only other terms have: a pair's own value, an additive score's vector, what the passes by
  // query and by key write for each pair, and further columns of a record or a result.
  // clang-format off
  template <class... Any> JAXKNN_DEVICE void add_values(const Any&...) const {}
  template <class... Any> JAXKNN_DEVICE void add_vector_slopes(const Any&...) const {}
  template <class... Any> JAXKNN_DEVICE void leave(const Any&...) const {}
  template <class... Any> JAXKNN_DEVICE void write_gradients(const Any&...) const {}
  template <class... Any> JAXKNN_DEVICE void record(const Any&...) const {}
  template <class... Any> JAXKNN_DEVICE void store(const Any&...) const {}
  // clang-format on

 protected:
  static constexpr bool kByQuery = kSide == Side::kQueries;

  const Place<L, kPlain>& at_;
  int token_;
};

// A base for terms that keep something for each pair, among it the PairDots that the pass by query
// leaves for the pass by key.
template <class L, Side kSide, bool kPlain>
class PlacedTerms : public DotTerms<L, kSide, kPlain> {
  using Base = DotTerms<L, kSide, kPlain>;

 protected:
  JAXKNN_DEVICE PlacedTerms(const Place<L, kPlain>& at, Pass pass, int head)
      : Base(at, pass), dots_(at.template column<PairDots>(at.p.pair_dots, head)) {}

  // A query's slot has a place among the pairs even if it is empty.
  JAXKNN_DEVICE void find(const Link& link) {
    const uint32_t query = Base::kByQuery ? this->token_ : link.token;
    const bool has_place = (Base::kByQuery ? link.slot : link.token) >= 0;
    place_ = has_place ? static_cast<int>(query * this->at_.p.pair_stride + link.slot) : -1;
    is_empty_ = link.token < 0;
  }
  JAXKNN_DEVICE int filled_place() const { return is_empty_ ? -1 : place_; }

  JAXKNN_DEVICE void read_dots() { left_ = place_ < 0 ? PairDots{} : dots_[place_]; }
  JAXKNN_DEVICE void write_dots(const Job<L>& job, PairDots dots) const {
    if (job.writes_pairs() && place_ >= 0) dots_[place_] = dots;
  }

  Column<PairDots> dots_;
  PairDots left_;  // what `read_dots` found
  int place_;
  bool is_empty_;
};

// The rows of the pairs in flight from two arrays, one after the other in the same registers. An
// absent array gives zeros, and one that is both is read once.
template <class L>
class PairRows : public Gathered<L> {
 public:
  struct Source {
    const Operand& array;
    Rows<L> rows;
  };

  JAXKNN_DEVICE PairRows(Pass pass, const Source& keys, const Source& values)
      : Gathered<L>(keys.rows),
        first_{pass == Pass::kForward ? keys : values},
        second_{pass == Pass::kForward ? values : keys} {}

  JAXKNN_DEVICE void take_first(int place, const Lanes& lanes) {
    place_ = place, take(first_, lanes);
  }
  JAXKNN_DEVICE void take_second(const Lanes& lanes) {
    if (first_.array.data != second_.array.data) take(second_, lanes);
  }

 private:
  JAXKNN_DEVICE void take(const Source& from, const Lanes& lanes) {
    this->rows = from.rows;
    gather<L>(from.array ? place_ : -1, lanes, *this);
  }

  const Source first_, second_;
  int place_;
};

}  // namespace jaxknn::gpu
