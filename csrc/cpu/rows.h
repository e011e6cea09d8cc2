// Arithmetic on rows of features, a vector at a time.
#pragma once

#include "cpu/simd.h"

namespace jaxknn::cpu {

// What a dot product sums. A distance has other terms.
struct Product {
  template <class V>
  static V of(V own, V other) {
    return own * other;
  }
};

template <class T, int kBytes>
struct RowMath {
  using Element = T;
  using Real = RealOf<T>;
  static constexpr int kWidth = kBytes / sizeof(Real);
  using V = Vector<Real, kWidth>;
  using Words = Vector<uint32_t, kWidth>;
  using Ints = decltype(V{} < V{});  // as wide as V

  // result[i] = own . rows[i]. Both `rows` and `result` are padded to whole vectors.
  template <class Term = Product>
  static void dots(const T* own, const T* const* rows, int count, int dim, Real* result) {
    for (int first = 0; first < count; first += kWidth) {
      V sums[kWidth] = {};
      int column = 0;
      for (; column + kWidth <= dim; column += kWidth) {
        const V x = load<kWidth>(own + column);
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i)
          sums[i] += Term::of(x, load<kWidth>(rows[first + i] + column));
      }
      V total = sum_each(sums);
      for (; column < dim; ++column) {
        T elements[kWidth];
        for (int i = 0; i < kWidth; ++i) elements[i] = rows[first + i][column];
        total += Term::of(V{} + widen(own[column]), load<kWidth>(elements));
      }
      store<kWidth>(result + first, total);
    }
  }

  // The same bits as `dots` gives.
  static Real dot(const T* own, const T* row, int dim) {
    const T* rows[kWidth];
    for (const T*& repeat : rows) repeat = row;
    Real result[kWidth];
    dots(own, rows, 1, dim, result);
    return result[0];
  }

  // sum = decay * sum + the weighted sum of the rows.
  static void accumulate(Real* sum, Real decay, const Real* weights, const T* const* rows,
                         int count, int dim) {
    accumulate(sum, decay, weights, rows, count, dim, [](auto values, int) { return values; });
  }

  // The same for `map(values, column)` of the rows' vectors.
  template <class Map>
  static void accumulate(Real* sum, Real decay, const Real* weights, const T* const* rows,
                         int count, int dim, Map map) {
    int column = 0;
    const auto columns = [&](auto width, auto vectors) {
      constexpr int kLanes = width, kVectors = vectors;
      for (; column + kLanes * kVectors <= dim; column += kLanes * kVectors) {
        Vector<Real, kLanes> part[kVectors] = {};
        for (int i = 0; i < count; ++i) {
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) {
            const int at = column + v * kLanes;
            part[v] += weights[i] * map(load<kLanes>(rows[i] + at), at);
          }
        }
        for (int v = 0; v < kVectors; ++v) {
          Real* const at = sum + column + v * kLanes;
          store<kLanes>(at, decay * load<kLanes>(at) + part[v]);
        }
      }
    };
    columns(Constant<kWidth>(), Constant<4>());
    columns(Constant<kWidth>(), Constant<2>());
    columns(Constant<kWidth>(), Constant<1>());
    columns(Constant<1>(), Constant<1>());
  }

  // Writes factor * sum, and clears the sum for the next row.
  static void flush(T* row, Real factor, Real* sum, int dim) {
    int column = 0;
    for (; column + kWidth <= dim; column += kWidth) {
      store<kWidth>(row + column, factor * load<kWidth>(sum + column));
      store<kWidth>(sum + column, V{});
    }
    for (; column < dim; ++column) row[column] = narrow<T>(factor * std::exchange(sum[column], 0));
  }

  // sum -= factor * other, and clears the other.
  static void take_away(Real* sum, Real factor, Real* other, int dim) {
    int column = 0;
    for (; column + kWidth <= dim; column += kWidth) {
      store<kWidth>(sum + column,
                    load<kWidth>(sum + column) - factor * load<kWidth>(other + column));
      store<kWidth>(other + column, V{});
    }
    for (; column < dim; ++column) sum[column] -= factor * std::exchange(other[column], 0);
  }
};

}  // namespace jaxknn::cpu
