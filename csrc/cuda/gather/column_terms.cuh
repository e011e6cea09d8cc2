// The terms of dot_terms.cuh, with the further columns of common/feature_columns.h. Each of a row's
// lanes has two of those for each of its chunks.
#pragma once

#include "cuda/gather/dot_terms.cuh"

namespace jaxknn::gpu {

template <class L, Side kSide, bool kPlain>
class ColumnTerms;

template <class L, bool kPlain>
class ColumnTerms<L, Side::kQueries, kPlain> : public PlacedTerms<L, Side::kQueries, kPlain> {
  using Base = PlacedTerms<L, Side::kQueries, kPlain>;
  using Base::at_, Base::token_;
  template <class T>
  using TwoOf = Layout<T, sizeof(T), 2 * L::kChunks, L::kMinLanes, L::kMaxLanes, L::kInFlight>;
  using F = TwoOf<float>;
  using Stored = ColumnOf<typename L::Element>;

 public:
  struct Sums : Sum<L> {
    Sum<F> columns;

    JAXKNN_DEVICE void scale(float factor) { Sum<L>::scale(factor), columns.scale(factor); }
    JAXKNN_DEVICE void take_away(float factor, const Sums& other) {
      Sum<L>::take_away(factor, other), columns.take_away(factor, other.columns);
    }
  };

  JAXKNN_DEVICE ColumnTerms(const Place<L, kPlain>& at, Pass pass)
      : Base(at, pass, at.head),
        is_backward_(pass == Pass::kBackward),
        features_(pass, {keys().features, features_of(keys())},
                  {values().features, features_of(values())}) {}

  JAXKNN_DEVICE void start(int token, int head) {
    Base::start(token, head);
    query_ = load(keys().rows, keys());
    if (is_backward_) d_output_ = load(values().d_rows, values());
  }

  JAXKNN_DEVICE void take(const Link& link) {
    this->find(link), features_.take_first(this->filled_place(), at_.lanes);
  }

  JAXKNN_DEVICE float score(const OwnRow<L>& own, const Gathered<L>& others) {
    if (is_backward_) features_.take_second(at_.lanes);
    return Base::score(own, others) + times_features(query_);
  }
  JAXKNN_DEVICE float d_weight(const OwnRow<L>& own, const Gathered<L>& others) const {
    return Base::d_weight(own, others) + times_features(d_output_);
  }

  JAXKNN_DEVICE void add_values(Sums& output, float weight) {
    features_.take_second(at_.lanes);
    features_.add_to(output.columns, weight);
  }
  JAXKNN_DEVICE void add_slopes(Sums& sum, float weight, const OwnRow<L>&,
                                const Gathered<L>& others) const {
    others.add_to(sum, weight), features_.add_to(sum.columns, weight);
  }

  JAXKNN_DEVICE void leave(const Job<L>& job, float score, float d_weight) const {
    this->write_dots(job, this->is_empty_ ? PairDots{} : PairDots{score, d_weight});
  }

  JAXKNN_DEVICE void record(const Job<L>& job, const Sums& sums, int first,
                            const FeatureColumns& side) const {
    job.write_second(sums.columns, first, side.count);
  }
  JAXKNN_DEVICE void store(const Sums& sums, const Operand& array,
                           const FeatureColumns& side) const {
    rows_of(array.at<Stored>(at_.entry), side)
        .store(token_, bit_cast<Sum<TwoOf<Stored>>>(sums.columns));
  }

 private:
  JAXKNN_DEVICE const FeatureColumns& keys() const { return at_.p.key_columns; }
  JAXKNN_DEVICE const FeatureColumns& values() const { return at_.p.value_columns; }

  JAXKNN_DEVICE Rows<F> features_of(const FeatureColumns& side) const {
    return {at_.template data<float>(side.features), 0, side.features.token_bytes, side.count,
            at_.lanes};
  }
  JAXKNN_DEVICE Rows<TwoOf<Stored>> rows_of(Stored* array, const FeatureColumns& side) const {
    const int stride = side.count * sizeof(Stored);
    return {array + int64_t{at_.head} * at_.p.queries * side.count, 0, stride, side.count,
            at_.lanes};
  }
  JAXKNN_DEVICE Fragment<F> load(const Operand& array, const FeatureColumns& side) const {
    const auto stored = rows_of(at_.template data<Stored>(array), side).load(token_);
    Fragment<F> found;
#pragma unroll
    for (int c = 0; c < F::kSize; ++c) found.chunk[c] = stored[c];
    return found;
  }

  JAXKNN_DEVICE float times_features(const Fragment<F>& own) const {
    float part[L::kInFlight];
#pragma unroll
    for (int i = 0; i < L::kInFlight; ++i) part[i] = lane_dot<Product>(own, features_.fragment[i]);
    return sum_for_own_link<L>(part, at_.lanes);
  }

  const bool is_backward_;
  PairRows<F> features_;
  Fragment<F> query_, d_output_;
};

template <class L, bool kPlain>
class ColumnTerms<L, Side::kKeys, kPlain> : public PlacedTerms<L, Side::kKeys, kPlain> {
  using Base = PlacedTerms<L, Side::kKeys, kPlain>;
  using Base::dots_, Base::left_;

 public:
  JAXKNN_DEVICE ColumnTerms(const Place<L, kPlain>& at, Pass pass)
      : Base(at, pass, 0), all_(dots_) {}

  JAXKNN_DEVICE void start(int, int head) { dots_ = all_.shifted(head); }
  JAXKNN_DEVICE void take(const Link& link) { this->find(link), this->read_dots(); }

  JAXKNN_DEVICE float score(const OwnRow<L>&, const Gathered<L>&) const { return left_.of_key; }
  JAXKNN_DEVICE float d_weight(const OwnRow<L>&, const Gathered<L>&) const {
    return left_.of_value;
  }

  // The shuffles since `take` have waited for every lane's read. Lanes that repeat a real token may
  // read either, and write nothing.
  template <class... Rows>
  JAXKNN_DEVICE void write_gradients(const Job<L>& job, float d_score, float weight,
                                     const Rows&...) const {
    this->write_dots(job, {d_score, weight});
  }

 private:
  const Column<PairDots> all_;
};

}  // namespace jaxknn::gpu
