// The tokens that a patch meets, and their rows.
//
// With the patch's rows transposed, each number of a met row is loaded once for all its lanes.
#pragma once

#include <vector>

#include "cpu/links.h"

namespace jaxknn::cpu {

// Some of the tokens that a patch meets.
template <class M>
struct Met {
  using V = typename M::V;

  int count;
  int next[kAxes] = {};  // where the search for more goes on
  int token[kBlock];
  int place[kBlock][kAxes];        // what the geometry needs to tell the slot
  V bias[kBlock];                  // -inf for the lanes that do not meet the token
  typename M::Ints entry[kBlock];  // in the position bias, if there is one; 0 for those lanes
};

// The rows of some met tokens, and their products with a patch's transposed rows.
template <class M>
class MetRows {
 public:
  using T = typename M::Element;
  using Real = typename M::Real;
  using V = typename M::V;

  explicit MetRows(const Features<T>& array)
      : array_(array), widened_(std::is_same_v<T, Real> ? 0 : kBlock * array.dim) {}

  void point(const Met<M>& met, int head) {
    count_ = met.count, bias_ = met.bias;
    for (int i = 0; i < count_; ++i) {
      const T* row = array_.row(met.token[i], head);
      if constexpr (std::is_same_v<T, Real>) {
        rows_[i] = row;
      } else {
        Real* const wide = widened_.data() + i * array_.dim;
        int c = 0;
        for (; c + kLanes <= array_.dim; c += kLanes)
          store<kLanes>(wide + c, load<kLanes>(row + c));
        for (; c < array_.dim; ++c) wide[c] = widen(row[c]);
        rows_[i] = wide;
      }
    }
    for (int i = count_; i % kAtOnce != 0; ++i) rows_[i] = rows_[0];
  }

  void dots(const Real* columns, V* result) const {
    for (int first = 0; first < count_; first += kAtOnce) {
      V sums[kAtOnce] = {};
      for (int c = 0; c < array_.dim; ++c) {
        const V own = load<kLanes>(columns + c * kLanes);
        JAXKNN_UNROLL_ALL
        for (int i = 0; i < kAtOnce; ++i) sums[i] += own * rows_[first + i][c];
      }
      JAXKNN_UNROLL_ALL
      for (int i = 0; i < kAtOnce; ++i) result[first + i] = sums[i];
    }
  }

  // columns = decay * columns + the weighted sum of the rows.
  void accumulate(Real* columns, V decay, const V* weights) const {
    int first = 0;
    const auto some = [&](auto count) {
      constexpr int kCount = decltype(count)::value;
      for (; first + kCount <= array_.dim; first += kCount) {
        V sums[kCount] = {};
        for (int i = 0; i < count_; ++i) {
          JAXKNN_UNROLL_ALL
          for (int c = 0; c < kCount; ++c) sums[c] += weights[i] * rows_[i][first + c];
        }
        // A NaN or infinity in a row shows in every lane, also in those that do not meet it.
        V probe = {};
        JAXKNN_UNROLL_ALL
        for (int c = 0; c < kCount; ++c) probe += sums[c];
        if (__builtin_expect(!std::isfinite(probe[0]), false)) {
          JAXKNN_UNROLL_ALL
          for (int c = 0; c < kCount; ++c) sums[c] = sum_where_met(weights, first + c);
        }
        JAXKNN_UNROLL_ALL
        for (int c = 0; c < kCount; ++c) {
          Real* const column = columns + (first + c) * kLanes;
          store<kLanes>(column, decay * load<kLanes>(column) + sums[c]);
        }
      }
    };
    some(std::integral_constant<int, kAtOnce>());
    some(std::integral_constant<int, 1>());
  }

 private:
  static constexpr int kLanes = M::kWidth, kAtOnce = 8;

  V sum_where_met(const V* weights, int column) const {
    V sum = {};
    for (int i = 0; i < count_; ++i)
      sum += weights[i] * (bias_[i] == kMinusInfinity<Real> ? V{} : V{} + rows_[i][column]);
    return sum;
  }

  const Features<T> array_;
  std::vector<Real> widened_;
  const Real* rows_[kBlock];
  const V* bias_ = nullptr;
  int count_ = 0;
};

}  // namespace jaxknn::cpu
