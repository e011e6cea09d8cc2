// The tokens that a patch meets, and their rows.
#pragma once

#include <vector>

#include "cpu/columns.h"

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
  typename M::Ints entry[kBlock];  // in a window's position bias, or 0; a table's slot
};

// The rows of some met tokens, and their products with a patch's columns.
template <class M>
class MetRows {
 public:
  using T = typename M::Element;
  using Real = typename M::Real;
  using V = typename M::V;
  using U = Unit<M>;

  explicit MetRows(const Features<T>& array)
      : array_(array),
        units_(ceil_div(array.dim, U::kColumns)),
        is_in_place_(std::is_same_v<T, Real> && array.dim % U::kColumns == 0),
        copies_(is_in_place_ ? 0 : int64_t{kBlock} * units_ * U::kColumns) {}

  void point(const Met<M>& met, int head) {
    const int count = count_ = met.count;
    const T* const first = array_.row(0, head);
    const int64_t stride = array_.stride;
    bias_ = met.bias;
    for (int i = 0; i < count; ++i) {
      const T* const row = first + met.token[i] * stride;
      rows_[i] = is_in_place_ ? reinterpret_cast<const Real*>(row) : copy(row, i);
    }
    for (int i = count; i % kAtOnce != 0; ++i) rows_[i] = rows_[0];
  }

  void dots(const Columns<M>& columns, V* result) const {
    const auto some = [&](auto count, int first) {
      constexpr int kCount = count;
      U sums[kCount] = {};
      // Wide rows come from far away, and the processor does not follow so many short streams.
      const Real* const* const next = rows_ + (first + kAtOnce < count_ ? first + kAtOnce : first);
      for (int u = 0; u < units_; ++u) {
        const U& own = columns.units()[u];
        __builtin_prefetch(next[u & (kAtOnce - 1)] + (u & -kAtOnce) * U::kColumns);
        JAXKNN_UNROLL_ALL
        for (int i = 0; i < kCount; ++i) sums[i].add(own, rows_[first + i] + u * U::kColumns);
      }
      JAXKNN_UNROLL_ALL
      for (int i = 0; i < kCount; ++i) result[first + i] = sums[i].total();
    };
    int first = 0;
    for (; count_ - first > kAtOnce / 2; first += kAtOnce) some(Constant<kAtOnce>(), first);
    if (first < count_) some(Constant<kAtOnce / 2>(), first);
  }

  // columns = decay * columns + the weighted sum of the rows.
  void accumulate(Columns<M>& columns, V decay, const V* weights) const {
    U factors[kBlock];
    for (int i = 0; i < count_; ++i) factors[i] = U::of(weights[i]);
    const U decays = U::of(decay);
    const auto finish = [&](int u, U sum) {
      sum.add(decays, columns.units()[u]), columns.units()[u] = sum;
    };
    int first = 0;
    const auto some = [&](auto count) {
      constexpr int kCount = count;
      for (; first + kCount <= units_; first += kCount) {
        U sums[kCount] = {};
        for (int i = 0; i < count_; ++i) {
          const Real* const row = rows_[i] + first * U::kColumns;
          __builtin_prefetch(row + 128 / sizeof(Real), 0, 2);
          JAXKNN_UNROLL_ALL
          for (int u = 0; u < kCount; ++u) sums[u].add(factors[i], row + u * U::kColumns);
        }
        // A NaN or infinity in a row shows for every token, also for those that do not meet it.
        V probe = {};
        JAXKNN_UNROLL_ALL
        for (int u = 0; u < kCount; ++u) probe += sums[u].parts[0];
        if (__builtin_expect(std::isfinite(probe[0] + probe[1]), true)) {
          JAXKNN_UNROLL_ALL
          for (int u = 0; u < kCount; ++u) finish(first + u, sums[u]);
        } else {
          for (int u = first; u < first + kCount; ++u) finish(u, sum_where_met(weights, u));
        }
      }
    };
    some(Constant<kAtOnce>()), some(Constant<kAtOnce / 2>()), some(Constant<1>());
  }

 private:
  // So many units' sums take half the registers.
  static constexpr int kAtOnce = sizeof(V) == 64 ? 8 : 8 / U::kColumns;

  // Widens a row, and pads it to whole units.
  const Real* copy(const T* row, int i) {
    Real* const wide = copies_.data() + int64_t{i} * units_ * U::kColumns;
    for_each_columns<M>(array_.dim, [&](auto count, int at) {
      constexpr int kCount = count;
      store<kCount>(wide + at, load<kCount>(row + at));
    });
    return wide;
  }

  U sum_where_met(const V* weights, int unit) const {
    V sums[U::kColumns] = {};
    for (int i = 0; i < count_; ++i) {
      for (int c = 0; c < U::kColumns; ++c) {
        const V number = V{} + rows_[i][unit * U::kColumns + c];
        sums[c] += weights[i] * (bias_[i] == kMinusInfinity<Real> ? V{} : number);
      }
    }
    return U::of(sums[0], sums[U::kColumns - 1]);
  }

  const Features<T> array_;
  const int units_;
  const bool is_in_place_;
  std::vector<Real> copies_;
  const Real* rows_[kBlock];
  const V* bias_ = nullptr;
  int count_ = 0;
};

}  // namespace jaxknn::cpu
